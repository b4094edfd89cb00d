"""One server: an address with its DNS name resolved and the router's defaults filled in."""

from base64 import b64encode
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from yarl import URL

from ..config.address import EngineAddress, default_name
from ..config.settings import RouterSettings
from ..upstream.pool import Endpoint

Source = Literal["admin", "flag", "config"]


class Found(NamedTuple):
    """A server behind an address that stands for many. Only Kubernetes tells the last two."""

    ip: str
    port: int | None = None
    name: str = ""


@dataclass(frozen=True, slots=True)
class Location:
    """All that is needed to call one server, and which source made it a member."""

    name: str
    source: Source
    url: URL  # with no password, so that it can be shown
    endpoint: Endpoint
    weight: float
    ranks: int | None
    # What every request to it carries, in place of a client's own.
    headers: dict[str, str] = field(repr=False)


def locate(
    address: EngineAddress, source: Source, settings: RouterSettings, found: Found | None = None
) -> Location:
    named = address.url.with_scheme(address.url.scheme.rpartition("+")[2]).with_user(None)
    url, name = named, address.name
    if found:
        url = named.with_host(found.ip).with_port(found.port or named.port)
        is_unnamed = name == default_name(named)
        name = found.name or default_name(url) if is_unnamed else f"{name}-{found.name or found.ip}"
    headers = {"Host": named.host_port_subcomponent or ""}
    if authorization := _authorization(address, settings):
        headers["Authorization"] = authorization
    tls_name = named.raw_host if url.scheme == "https" else None
    endpoint = Endpoint(url.raw_host or "", url.port or 0, tls_name)
    ranks = address.data_parallel_size or settings.data_parallel_size
    return Location(name, source, url, endpoint, address.weight, ranks, headers)


def _authorization(address: EngineAddress, settings: RouterSettings) -> str | None:
    url = address.url
    if (url.user or url.password) and not address.api_key:
        return "Basic " + b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
    key = address.api_key or settings.engine_api_key
    return f"Bearer {key.get_secret_value()}" if key else None
