"""Plans for requests that only one engine can answer. They wait for it, whatever its load."""

from collections.abc import Sequence
from dataclasses import dataclass

from .policy import Choice, E, Reason
from .rendezvous import rank


@dataclass(frozen=True, slots=True)
class PinnedToKey:
    """A `uuid` names an entry in one engine's cache. It moves only while that engine is down."""

    key: int

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E] | None:
        ranking = rank(self.key, engines)
        engine = next(engine for engine in ranking if engine.healthy or engine in usable)
        if engine not in usable:
            return None
        return Choice(engine, Reason.PINNED if engine is ranking[0] else Reason.FAILOVER)


@dataclass(frozen=True, slots=True)
class PinnedToEngine:
    name: str

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E] | None:
        owners = [engine for engine in engines if engine.name == self.name]
        # If it has left the fleet, any engine can say that the response is gone.
        engine = (owners or usable)[0]
        return Choice(engine, Reason.STORED_RESPONSE) if engine in usable else None
