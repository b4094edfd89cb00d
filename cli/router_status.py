"""Asks a running router for its `/status.json`."""

import json
import ssl
from dataclasses import dataclass
from typing import Annotated, Any

import aiohttp
import click
import uvloop
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter
from yarl import URL

from limpet.router.config.address import Key
from limpet.router.fleet.engine import State

_PATIENCE = 10
_LONGEST_REPLY = 64 * 2**20


def base_url(text: str) -> str:
    """Also takes what a user is likely to paste: a client's base URL, or the page's."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment:
        raise ValueError("give a URL such as http://127.0.0.1:8000")
    path = url.path.rstrip("/").removesuffix("/v1").removesuffix(".json").removesuffix("/status")
    return str(url.with_path(path))


class Target(BaseModel):
    """The router to ask, and the key to ask with."""

    router: Annotated[str, AfterValidator(base_url)] = Field(
        default="http://127.0.0.1:8000", description="The router's URL."
    )
    # A list, so that the variable that the router was started with serves here too.
    api_key: list[Key] = Field(default=[], description="One of its API keys, or its admin key.")

    @property
    def name(self) -> str:
        return str(URL(self.router).with_user(None))


@dataclass(frozen=True)
class HitRates:
    """The recent hit rate of each cache, or None if it had no lookups."""

    mm: float | None
    prefix: float | None


@dataclass(frozen=True)
class PromptTokens:
    """Recent prompt tokens, and the share that was not computed, or None if there were none."""

    total: int
    cached_share: float | None


@dataclass(frozen=True)
class CacheStatus:
    """One kind of cache across the fleet: its recent hit rate, and what a hit saves."""

    hit_rate: float | None
    meaning: str


@dataclass(frozen=True)
class Requests:
    """How recent requests ended, and how many attempts were given up for another."""

    served: int
    failed: int
    refused: int
    abandoned: int
    retried: int
    failed_share: float | None


@dataclass(frozen=True, eq=False)
class EngineStatus:
    """One engine in `/status.json`. It can be ranked like the router's own record of it."""

    name: str
    state: str
    trouble: str | None
    drained: bool
    weight: Annotated[float, Field(gt=0)]
    in_flight: int
    capacity: int | None
    models: list[str]
    hit_rate: HitRates
    prompt_tokens: PromptTokens | None
    mm_cache: str | None
    limit: int | None
    missed: bool
    outage: str | None
    requests: Requests

    @property
    def healthy(self) -> bool:
        return self.state == State.UP and not self.drained

    @property
    def is_withdrawn(self) -> bool:
        return self.drained

    @property
    def has_room(self) -> bool:
        return self.capacity is None or self.in_flight < self.capacity


@dataclass(frozen=True)
class ModelStatus:
    """How full one model's engines are, and the requests of each priority that wait for them."""

    name: str
    verdict: str
    engines_up: int
    saturation: float
    waiting: dict[str, int]


@dataclass(frozen=True)
class Waiting:
    """One client's requests of one priority that wait for an engine."""

    client: str
    priority: str
    requests: int
    oldest_wait_seconds: float


@dataclass(frozen=True)
class History:
    """A figure for each minute of the last hour, the oldest first."""

    step_seconds: int
    latest_since: int  # when the last of them began, in Unix seconds
    requests: list[int]
    failed: list[int]
    given_up: list[int]
    longest_wait_seconds: list[float]
    cached_share: list[float | None]


@dataclass(frozen=True)
class ClientUsage:
    """One client's finished requests for one model, since the router started."""

    client: str
    model: str
    requests: Annotated[int, Field(gt=0)]
    wait_seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    replies_without_usage: int


@dataclass(frozen=True)
class UncachedRequests:
    """One client's recent requests that did without a cache, and how to get it back."""

    client: str
    requests: int
    remedy: str


@dataclass(frozen=True)
class RouterStatus:
    """The fields of `/status.json` that the commands use."""

    ready: bool
    policy: str
    window_seconds: float
    queued_requests: int
    waiting: list[Waiting]
    history: History
    buffered_bytes: int
    hit_rate: HitRates
    decisions: dict[str, int]
    reasons: dict[str, str]
    engines: list[EngineStatus]
    prompt_tokens: PromptTokens
    caches: dict[str, CacheStatus]
    models: list[ModelStatus]
    usage: list[ClientUsage]
    verdict: str
    causes: list[str]
    requests: Requests
    uncached: list[UncachedRequests]
    cache_salt: str | None  # of the key that asked
    aliases: dict[str, str]

    @property
    def members(self) -> list[EngineStatus]:
        return [engine for engine in self.engines if engine.state != State.LEAVING]


def fetch_status(target: Target) -> tuple[RouterStatus, Any]:
    """The status, and the document as it came. Raises a ClickException of one line."""
    try:
        code, body = uvloop.run(_get(target))
    except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
        problem = explain_failure(error)
    else:
        try:
            document = json.loads(body)
            return TypeAdapter(RouterStatus).validate_python(document), document
        except (ValueError, RecursionError):
            problem = _explain(code, target)
    raise click.ClickException(f"{target.name} {problem}.")


def explain_failure(error: Exception) -> str:
    """Why a call to a router got no answer, in words that follow the router's name."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            cause = getattr(error.certificate_error, "verify_message", "it is invalid")
            advice = "To trust its authority, name that in SSL_CERT_FILE"
            return f"has an untrusted certificate ({cause}). {advice}"
        case aiohttp.ClientSSLError():
            return "does not speak TLS. Try http://"
        case TimeoutError():
            return f"did not answer within {_PATIENCE} s"
        case aiohttp.ClientConnectorError() | aiohttp.InvalidURL() | UnicodeError():
            return "cannot be reached. Start a router there, or name another with --router"
    return "gave no HTTP answer. It is not Limpet, or it wants https://"


def _explain(code: int, target: Target) -> str:
    if code == 401 and target.api_key:
        return "refused the key"
    if code == 401:
        return "wants a key. Set LIMPET_API_KEY, or give --api-key"
    if code == 200:
        return "is not a Limpet router of this version: /status.json holds something else"
    return f"does not answer as a Limpet router: /status.json gave HTTP {code}"


async def _get(target: Target) -> tuple[int, bytes]:
    headers = {"x-api-key": target.api_key[0].get_secret_value()} if target.api_key else {}
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_PATIENCE)) as session,
        session.get(
            URL(target.router) / "status.json",
            headers=headers,
            allow_redirects=False,  # the key is for this address alone
            ssl=ssl.create_default_context(),
        ) as reply,
    ):
        body = bytearray()
        while len(body) <= _LONGEST_REPLY and (piece := await reply.content.readany()):
            body += piece
        return reply.status, bytes(body)
