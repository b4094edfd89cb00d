"""What a router knows of one engine: where it is, and what state it is in."""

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

Source = Literal["admin", "flag", "config"]

_FIRST_PACE = 50.0
_FEWEST_TIMED_TOKENS = 32  # A shorter answer's time is mostly spent on its prompt.


class State(StrEnum):
    """Where an engine is in its life. Only `UP` and `ON_TRIAL` take requests."""

    STARTING = "starting"  # It has never been up.
    LISTING = "listing"  # It passes its health check, and has been asked for its models.
    UP = "up"
    DOWN = "down"
    ASLEEP = "asleep"  # A `/sleep` or its gauge says so. It would queue requests, and run none.
    STALE = "stale"  # It lacks the weights or an adapter that its peers have.
    EJECTED = "ejected"  # It passes its health check, but fails requests.
    ON_TRIAL = "on-trial"  # After an ejection, it gets one request at a time until one succeeds.
    LEAVING = "leaving"  # It is no longer a member, but still has requests.


_ANSWERING = (State.UP, State.ON_TRIAL, State.ASLEEP, State.STALE)


class Found(NamedTuple):
    """One of the many servers behind an address. Only Kubernetes gives a port and a name."""

    ip: str
    port: int | None = None
    name: str = ""


@dataclass(frozen=True, slots=True)
class Location:
    """All that is needed to call one server, and which source made it a member."""

    name: str
    source: Source
    url: URL  # It has no password, so that it can be shown.
    endpoint: Endpoint
    weight: float
    ranks: int | None
    # Every request to the server carries these headers, in place of a client's own.
    headers: dict[str, str] = field(repr=False)


def locate(
    address: EngineAddress, source: Source, settings: RouterSettings, found: Found | None = None
) -> Location:
    """Fills in the router's defaults, and the IP address of a server that discovery found."""
    named = address.url.with_scheme(address.url.scheme.rpartition("+")[2]).with_user(None)
    url = named
    name = address.name
    if found:
        url = named.with_host(found.ip).with_port(found.port or named.port)
        if address.has_own_name:
            name = f"{name}-{found.name or found.ip}"
        else:
            name = found.name or default_name(url)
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


class Engine:
    """A server, or one rank of a data-parallel server."""

    def __init__(self, location: Location, rank: int | None) -> None:
        self.rank = rank
        self.name = location.name if rank is None else f"{location.name}@{rank}"
        self.state = State.STARTING
        self.listing: Listing | None = None
        self.kind: EngineKind | None = None  # Its list of models tells this, or else its metrics.
        self.pace = _FIRST_PACE  # One answer grows by this many tokens a second.
        self.trouble = ""  # This says why it is not up.
        self.since = time.monotonic()  # It last stopped being up, or else joined, at this time.
        self.is_drained = False  # The operator has drained it.
        self.holds = 0  # A restart or a `/sleep` holds it, and requests wait for it meanwhile.
        self.lacks: dict[str, str] = {}  # If it is stale, "weights" or "adapters" has the cause.
        self.is_frozen = False  # Its server has taken a `/pause`, so its requests stand still.
        self.is_paused = False  # It is frozen, or the admin API has paused one of its models.
        self.resumed_at = -inf  # A pause or a sleep last ended then, perhaps with new weights.
        self.is_asleep = False  # This outlasts its state, so that it is still asleep when back up.
        self.sleep_called_at = -inf  # A reading from before then cannot tell whether it sleeps.
        self.capacity: float = 0  # Its state and `--max-in-flight` set this hard limit.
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
        if tokens >= _FEWEST_TIMED_TOKENS and seconds > 0:
            # The mean is of seconds for each token, so one instant answer cannot swamp the rest.
            self.pace = 1 / (0.9 / self.pace + 0.1 * seconds / tokens)

    @property
    def is_withdrawn(self) -> bool:
        """Whether it is drained or held, and so gets no requests although it may be up."""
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
        """Its context length in tokens, which is infinite if it states none."""
        return (self.listing and self.listing.context) or inf

    @property
    def has_room(self) -> bool:
        return self.in_flight < self.capacity

    @property
    def has_started(self) -> bool:
        return self.listing is not None
