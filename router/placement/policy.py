"""The interface of placement: a `Policy` makes a `Plan` for each request, which picks an engine."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Generic, NamedTuple, Protocol, TypeVar

from ..media.hints import RoutingHints
from .rendezvous import Ranked


class Gauges(NamedTuple):
    """An engine's own report of its load. It counts all requests, and not only this router's."""

    running: int
    waiting: int
    kv_usage: float | None = None  # the share of its KV memory that running requests hold
    kv_tokens: int | None = None  # the size of that memory
    hits_out_of_order: bool = False  # a cached image saves its work wherever it is in a prompt
    deferred: int = 0  # waiting requests that lack something other than a seat
    tokens: int | None = None  # a counter that rises while it works, and not only as requests end
    is_asleep: bool | None = None
    prompt_tokens: int | None = None  # a counter
    cached_tokens: int | None = (
        None  # a counter of hits, unless a cache beyond `kv_tokens` gives any
    )

    @property
    def queued(self) -> int:
        """How many requests wait for a seat."""
        return max(0, self.waiting - self.deferred)

    def repeats(self, earlier: "Gauges | None") -> bool:
        """Whether the gauges are unchanged. The token counter is compared only with no KV gauge."""
        if earlier is None or self[:3] != earlier[:3]:
            return False
        return self.kv_usage is not None or self.tokens == earlier.tokens


class Candidate(Ranked, Protocol):
    """What placement may know of an engine."""

    @property
    def in_flight(self) -> int: ...

    @property
    def healthy(self) -> bool: ...

    @property
    def is_withdrawn(self) -> bool:
        """Whether it gets no requests on purpose, as during a drain or a rollout."""


E = TypeVar("E", bound=Candidate)


class Reason(StrEnum):
    """Why an engine was chosen: the values of `x-limpet-reason`."""

    HOME = "home"
    SESSION = "session"
    CONVERSATION = "conversation"
    GROUPED = "grouped"
    FOLLOWED = "followed"
    SPREAD = "spread"
    SPLIT = "split"
    SPILLED = "spilled"
    DRAINED = "drained"
    FAILOVER = "failover"
    PINNED = "pinned"
    STORED_RESPONSE = "stored-response"
    LEAST_LOADED = "least-loaded"
    ROUND_ROBIN = "round-robin"


def why_passed_over(home: Candidate) -> Reason:
    """The reason to report when a request's home cannot take it: a drain, or else a fault."""
    return Reason.DRAINED if home.is_withdrawn else Reason.FAILOVER


class Choice(NamedTuple, Generic[E]):
    """An engine, and why it was chosen."""

    engine: E
    reason: Reason


class Plan:
    """One request's preferences. It is asked again if the request must wait or move."""

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E] | None:
        """Picks from `usable`, which is part of `engines` and not empty. None means wait.

        The caller must count the request in the engine's load before the next choice.
        """
        raise NotImplementedError

    def worth_waiting_for(self, engines: Sequence[E], usable: Sequence[E]) -> E | None:
        """One of `engines` that holds much more of the prompt than any that is `usable`."""
        return None

    def on_answer(self) -> None:
        """The chosen engine has begun a good answer, so it has computed the prompt."""
        return

    def on_timed(self, seconds: float) -> None:
        """Takes the time from sending the request until its engine had computed the prompt."""
        return

    def on_usage(self, prompt_tokens: int) -> None:
        """Takes the engine's own count of the prompt's tokens, to correct later estimates."""
        return

    def on_release(self) -> None:
        """The attempt is over, with or without an answer. Calling it again does nothing."""
        return


class Policy(Protocol):
    """Makes plans, and hears what the router learns of its engines."""

    @property
    def is_alone(self) -> bool:
        """Whether it keeps a conversation on one engine, and no other router seems to send any."""
        return False

    def __call__(self, hints: RoutingHints, fleet_size: int, /) -> Plan:
        """Called once for each request, with the size of the fleet that could serve it."""

    def on_gauges(self, engine: Candidate, gauges: Gauges | None) -> None:
        """Takes an engine's latest gauges, or None if it gave none."""
        return

    def forget(self, name: str) -> None:
        """Drops what is known of an engine that has left, or whose caches have been emptied."""
        return
