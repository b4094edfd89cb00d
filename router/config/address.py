"""Reads an engine's address as people write it."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from yarl import URL

from .key import PLACEHOLDER_ADVICE, Key, is_placeholder

_DEFAULT_PORTS = {
    prefix + scheme: port
    for prefix in ("", "dns+", "k8s+")
    for scheme, port in (("http", 80), ("https", 443))
}
_BEFORE_AN_OPTION = re.compile(r",(?=[a-z_-]+=)")
# A Service's port may be given by its name, which no URL parser takes.
_NAMED_PORT = re.compile(
    r"(?P<before>k8s\+https?://(?:[^/]*@)?[^/:@]+):(?P<name>[\d-]*[a-z][a-z\d-]*)(?P<path>/.*)?"
)

RankCount = Annotated[int, Field(ge=1, le=1024)]


class EngineAddress(BaseModel):
    """Where an engine listens, and the name that decides which images it is home to."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, hide_input_in_errors=True
    )

    url: URL = Field(repr=False)  # It may hold a password.
    port_name: str = ""  # If a `k8s+` address has this, the port in `url` means nothing.
    name: str = ""
    weight: float = Field(default=1, gt=0, le=1e6)
    api_key: Key | None = None
    data_parallel_size: RankCount | None = None

    @property
    def discovery(self) -> str:
        """`dns` or `k8s` for an address that stands for many servers, or "" for one server."""
        return self.url.scheme.rpartition("+")[0]

    @property
    def has_own_name(self) -> bool:
        """Whether the user has named it."""
        return self.name != default_name(self.url, self.port_name)

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        """Accepts `URL[,option=VALUE]...`."""
        if isinstance(given, str):
            first, *options = _BEFORE_AN_OPTION.split(given)
            given = {"url": first} | dict(option.partition("=")[::2] for option in options)
        if isinstance(given, dict) and "url" in given:
            given = {str(name).replace("-", "_"): value for name, value in given.items()}
            text = str(given["url"]).strip()
            if named := _NAMED_PORT.fullmatch(text):
                text = named["before"] + (named["path"] or "")
                given["port_name"] = named["name"]
            url = _base_url(text)
            port_name = given.get("port_name", "")
            if port_name and not url.scheme.startswith("k8s+"):
                raise ValueError("only a k8s+ address can name its port")
            given |= {"url": url, "name": given.get("name") or default_name(url, port_name)}
        return given

    @field_validator("name")
    @classmethod
    def _fits_in_a_header(cls, name: str) -> str:
        if not (name.isascii() and name.isprintable()) or name != name.strip():
            raise ValueError("a name must be printable ASCII, with no space at either end")
        return name


def default_name(url: URL, port_name: str = "") -> str:
    return f"{url.host_subcomponent}:{port_name or url.port}{url.raw_path.rstrip('/')}"


def _base_url(text: str) -> URL:
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        raise ValueError("expected a URL such as http://gpu1:8000") from None
    if url.scheme not in _DEFAULT_PORTS:
        raise ValueError(
            "an engine's URL must start with http:// or https://, after dns+ or k8s+ if any"
        )
    # A password with a slash in it parses as a port and a path. It would then show in the name.
    is_odd = url.query_string or url.fragment or "@" in url.path
    if is_odd or not re.fullmatch(r"[\w.:%-]+", url.raw_host or ""):
        raise ValueError("expected a URL such as http://gpu1:8000")
    if is_placeholder(url.password or ""):
        raise ValueError(f"the URL's password: {PLACEHOLDER_ADVICE}")
    url = url.with_port(url.port or _DEFAULT_PORTS[url.scheme])
    return url.with_path(url.path.rstrip("/").removesuffix("/v1"))


def from_this_machine(url: URL) -> URL:
    """Where a server listens on every address, returns its URL on loopback."""
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.host or "")
    return url.with_host(loopback) if loopback else url
