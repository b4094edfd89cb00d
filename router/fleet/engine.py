"""What a router knows of one engine."""

import time
from base64 import b64encode
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from typing import Literal, NamedTuple

from yarl import URL

from ..config.address import EngineAddress, default_name
from ..config.settings import RouterSettings
from ..dialects.metrics import EngineKind
from ..http.headers import RANK
from ..upstream.pool import Endpoint
from .listing import Listing

# Part: One server: an address with its DNS name resolved and the router's defaults filled in.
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


_FIRST_PACE = 50.0
_TELLING_ANSWER = 32  # tokens; a shorter one's time is mostly its prompt's


class State(StrEnum):
    """Where an engine is in its life. Only `UP` and `ON_TRIAL` take requests."""

    STARTING = "starting"  # never yet seen up
    LISTING = "listing"  # it passes its health check, and has been asked for its models
    UP = "up"
    DOWN = "down"
    ASLEEP = "asleep"  # by a `/sleep` or its own gauge. It would queue requests, and run none.
    STALE = "stale"  # it lacks the weights or an adapter that its peers have
    EJECTED = "ejected"  # it passes its health check, but not requests
    ON_TRIAL = "on-trial"  # after an ejection: one request at a time, until one succeeds
    LEAVING = "leaving"  # no longer a member, but it still has requests


_ANSWERING = (State.UP, State.ON_TRIAL, State.ASLEEP, State.STALE)


class Engine:
    """A server, or one rank of a data-parallel server."""

    def __init__(self, location: Location, rank: int | None) -> None:
        self.rank = rank
        self.name = location.name if rank is None else f"{location.name}@{rank}"
        self.state = State.STARTING
        self.listing: Listing | None = None
        self.kind: EngineKind | None = None  # by its list of models, or else by its metrics
        self.pace = _FIRST_PACE  # tokens a second that one answer gains
        self.trouble = ""  # why it is not up
        self.since = time.monotonic()  # when it last stopped being up, or else joined
        self.is_drained = False  # by the operator
        self.holds = 0  # by those who are about to restart it, say. Requests wait for it meanwhile.
        self.lacks: dict[str, str] = {}  # what makes it stale, and why
        self.is_frozen = False  # Its server has taken a `/pause`, so its requests stand still.
        self.is_paused = False  # It is frozen, or the admin API has paused one of its models.
        self.is_asleep = False  # This outlasts its state, so that it is still asleep when back up.
        self.sleep_called_at = -inf  # A reading from before then cannot tell whether it sleeps.
        self.capacity: float = 0  # a hard limit, from its state and `--max-in-flight`
        self.in_flight = 0
        self.check_sent_at = inf  # When the health check that it has yet to answer was sent.
        self.ejections = 0
        self.relocate(location)

    def __repr__(self) -> str:
        return self.name

    def relocate(self, location: Location) -> None:
        self.location = location
        self.endpoint = location.endpoint
        self.weight = location.weight
        self.base_path = location.url.raw_path.rstrip("/")
        pin = {} if self.rank is None else {RANK: str(self.rank)}
        self.headers = location.headers | pin

    def learn_pace(self, tokens: float, seconds: float) -> None:
        if tokens >= _TELLING_ANSWER and seconds > 0:
            # Averaged as seconds for each token, so that one instant answer cannot swamp the rest.
            self.pace = 1 / (0.9 / self.pace + 0.1 * seconds / tokens)

    @property
    def is_withdrawn(self) -> bool:
        """Whether somebody wants it to get no requests."""
        return self.is_drained or self.holds > 0

    @property
    def healthy(self) -> bool:
        return self.state is State.UP and not (self.is_drained or self.holds)

    @property
    def is_reachable(self) -> bool:
        """Whether it can answer a request that runs no model."""
        return self.state in _ANSWERING and not self.is_withdrawn

    @property
    def context(self) -> float:
        """In tokens. One that states none may have any."""
        return (self.listing and self.listing.context) or inf

    @property
    def has_room(self) -> bool:
        return self.in_flight < self.capacity

    @property
    def has_started(self) -> bool:
        return self.listing is not None
