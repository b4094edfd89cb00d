"""The router's options. Each field but those in `FLAGLESS` is a flag and a `LIMPET_*` variable."""

import re
import ssl
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    field_validator,
    model_validator,
)
from pydantic.config import JsonDict

from ..http.browsers import check_origin
from ..http.headers import Priority
from ..http.routes import check_extra_path
from ..placement.sticky import PolicyName
from .address import EngineAddress, RankCount
from .errors import SettingsError
from .key import Key

MIB = 2**20
FLAGLESS = ("aliases", "clients", "config_ignores", "config_overrides")
KEYS = ("api_key", "admin_key", "metrics_key", "engine_api_key")
HIDDEN: JsonDict = {"hidden": True}  # marks a flag that `--help` leaves out


def _check_no_chain(aliases: dict[str, str]) -> dict[str, str]:
    for alias, model in aliases.items():
        if model in aliases:
            raise ValueError(f"{alias} must stand for a model's own name, and not for an alias")
    return aliases


def _check_names_differ(engines: list[EngineAddress]) -> list[EngineAddress]:
    for name, count in Counter(engine.name for engine in engines).items():
        if count > 1:
            raise ValueError(f"{name} is given {count} times")
    return engines


_Text = Annotated[str, Field(min_length=1)]
_Name = Annotated[str, Field(min_length=1, max_length=512)]
Aliases = Annotated[dict[_Name, _Name], AfterValidator(_check_no_chain)]


def _check_url_prefix(prefix: str) -> str:
    """Ends a bare host with a slash, or it would also match any host whose name it begins."""
    if not (found := re.fullmatch(r"(https?://[^/?#\s*]+|file://)(/[^\s*]*)?", prefix)):
        raise ValueError("expected the start of a URL, such as https://cdn.example.com/clips/")
    return prefix if found[2] else f"{prefix}/"


def _check_router_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^/?#@\s]+(/[\w.~/-]*)?", url, re.ASCII):
        raise ValueError("expected a router's URL, such as http://limpet-batches:8000")
    return url.rstrip("/").removesuffix("/v1")


Addresses = Annotated[list[EngineAddress], AfterValidator(_check_names_differ)]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    BeforeValidator(lambda level: str(level).lower()),
    Field(description="The least severe lines to log: debug, info, warning, error or critical."),
]


class ClientSettings(BaseModel):
    """A named client: its name, where its key is, and its limits. This does not read the key."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )

    name: str
    api_key: Key | None = None
    api_key_file: Annotated[_Text | None, BeforeValidator(lambda path: path and str(path))] = None
    api_key_env: _Text | None = None
    priority: Annotated[Priority, BeforeValidator(lambda text: str(text).lower())] = Priority.NORMAL
    weight: float = Field(default=1, ge=1e-6, le=1e6)
    models: frozenset[_Name] | None = None
    max_concurrent: int | None = Field(default=None, ge=1)
    tokens_per_minute: int | None = Field(default=None, ge=1, le=10**15)
    cache_group: str | None = None

    @field_validator("name", "cache_group")
    @classmethod
    def _fits_in_a_label(cls, name: str | None) -> str | None:
        if name is None:
            return None
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
            raise ValueError("expected up to 64 of A-Z a-z 0-9 _ . -, a letter or digit first")
        if name.lower() == "anonymous":
            raise ValueError("anonymous stands for everyone without a named key")
        return name

    @field_validator("models", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        if given is not None and not given:
            raise ValueError("none is listed; to allow all, leave it out")
        if isinstance(given, str) and "," in given:
            raise ValueError("write several as a list, such as [a, b]")
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _has_one_key(self) -> Self:
        if [self.api_key, self.api_key_file, self.api_key_env].count(None) != 2:
            raise ValueError("give exactly one of api_key, api_key_file and api_key_env")
        return self


class RouterSettings(BaseModel):
    """All that a router can be told. Making one reads no variable and no config file."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )

    engine: Addresses = Field(
        default=[], description="An engine's URL[,name=NAME][,weight=W]. Repeat for each engine."
    )
    data_parallel_size: RankCount | None = Field(
        default=None, description="Treat each engine as this many ranks of one vLLM server."
    )
    config: Path | None = Field(
        default=None,
        description="A YAML file of settings. Its engines, keys, clients and aliases reload.",
    )
    config_ignores: frozenset[str] = Field(
        default=frozenset(), description="Names in that file that are for the router's caller."
    )
    config_overrides: dict[str, str] | None = Field(
        default=None,
        description="Names in that file that something else overrides, each with what does.",
    )
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The port to listen on.")
    workers: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description="Processes that move the bytes. By default one for each spare core, up to 4.",
    )
    policy: PolicyName = Field(
        default="sticky", description="sticky, or to compare with it: round-robin, least-loaded."
    )
    extra_path: list[Annotated[str, AfterValidator(check_extra_path)]] = Field(
        default=[], description="A further path to forward. Repeat for each path."
    )
    in_order: bool = Field(
        default=False,
        description="Send a client's requests in order of arrival, even if that costs cache hits.",
    )
    send_whole: bool = Field(
        default=False, description="Send vLLM each file every time, and never by its name alone."
    )
    immutable_url: list[Annotated[str, AfterValidator(_check_url_prefix)]] = Field(
        default=[], description="The start of URLs whose files never change. Repeat for each."
    )
    max_body_mb: float = Field(
        default=256, gt=0, le=1e12, description="The largest request body, in MiB."
    )
    max_buffered_mb: float = Field(
        default=2048,
        gt=0,
        le=1e12,
        description="MiB of request bodies held at once. Past it, clients wait.",
    )
    max_in_flight: int | None = Field(
        default=None, ge=1, description="The most requests on one engine. Past it, they wait."
    )
    queue_timeout: float = Field(
        default=300,
        ge=0,
        description="Seconds to wait for engines that are down, refusing or at their limit.",
    )
    session_header: str = Field(
        default="x-session-id",
        pattern=r"^[A-Za-z0-9_-]+$",
        description="The header whose value keeps requests on one engine, or none.",
    )
    request_timeout: float = Field(
        default=1800, gt=0, description="Seconds that an engine may go without sending a byte."
    )
    client_timeout: float = Field(
        default=60, gt=0, description="Seconds that a client may stall its upload or its reading."
    )
    shutdown_grace: float = Field(
        default=60, ge=0, description="Seconds that requests get to finish after SIGTERM."
    )
    health_interval: float = Field(
        default=2, gt=0, description="Seconds between health checks of an engine."
    )
    timer_speed: float = Field(
        default=1,
        ge=0.001,
        description="Runs the router's own timers this many times as fast, for benchmarks.",
        json_schema_extra=HIDDEN,
    )
    log_level: LogLevel = "info"
    health_path: Annotated[str, AfterValidator(check_extra_path)] = Field(
        default="/health", description="The path on an engine that a health check asks for."
    )

    access_log: Path | None = Field(
        default=None,
        description="Append a line of JSON for each request to this file, or - for stdout.",
    )
    batch_dir: Path | None = Field(
        default=None, description="Turns on /v1/files and /v1/batches, and keeps them here."
    )
    batch_quota_mb: float = Field(
        default=102_400, gt=0, le=1e12, description="MiB of files that one client may keep there."
    )
    batch_router: Annotated[str, AfterValidator(_check_router_url)] | None = Field(
        default=None, description="Pass those routes on to this router, which has the folder."
    )
    api_key: list[Key] = Field(
        default=[], description="A key that clients must send. Repeat to accept several."
    )
    clients: list[ClientSettings] = Field(
        default=[], description="Named clients, beside those of the config file."
    )
    aliases: Aliases = Field(
        default={}, description="Further names for models, beside those of the config file."
    )
    engine_api_key: Key | None = Field(default=None, description="The key to send to engines.")
    admin_key: Key | None = Field(
        default=None, description="Turns on the admin API, with this key."
    )
    metrics_key: Key | None = Field(
        default=None, description="A key that shows every client's series in /metrics."
    )
    engine_ca_file: FilePath | None = Field(
        default=None, description="A further certificate authority to trust for HTTPS engines."
    )
    ssl_certfile: FilePath | None = Field(
        default=None, description="Serve HTTPS with this certificate chain."
    )
    ssl_keyfile: FilePath | None = Field(
        default=None, description="Its private key, unless that is in the same file."
    )
    allowed_origins: list[Annotated[str, AfterValidator(check_origin)]] = Field(
        default=[], description="A web origin that may call the router, or *. Repeat for each."
    )

    @property
    def overrides(self) -> dict[str, str]:
        """The settings that beat the config file's, each with its source. By default, all given."""
        if self.config_overrides is not None:
            return self.config_overrides
        given = self.model_fields_set.difference(FLAGLESS)
        return {name: f"RouterSettings.{name}" for name in given if getattr(self, name)}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        if self.batch_dir and self.batch_router:
            raise ValueError("give --batch-dir or --batch-router, and not both")
        if self.admin_key in self.api_key:
            raise ValueError("--admin-key must differ from --api-key, or every client is an admin")
        if self.metrics_key in self.api_key:
            raise ValueError("--metrics-key must differ from --api-key, or every client sees all")
        return self


def engine_tls_context(settings: RouterSettings) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if settings.engine_ca_file:
        try:
            context.load_verify_locations(settings.engine_ca_file)
        except OSError:
            raise SettingsError("--engine-ca-file: it holds no readable PEM certificate") from None
    return context


def listener_tls_context(settings: RouterSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would wait for one on the terminal.
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError:
        cause = "they are not a readable PEM certificate and its unencrypted key"
        raise SettingsError(f"--ssl-certfile and --ssl-keyfile: {cause}") from None
    return context
