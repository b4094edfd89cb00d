"""Plans for requests that only one engine can answer. They wait for it, whatever its load."""

from collections.abc import Sequence
from dataclasses import dataclass

from .policy import Choice, E, Plan, Reason, why_passed_over
from .rendezvous import rank


class Pinned(Plan):
    """A plan that one engine alone can satisfy."""

    __slots__ = ()

    def target(self, engines: Sequence[E], usable: Sequence[E]) -> E | None:
        """The engine that the request must wait for, if any of `engines` qualifies."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class PinnedToKey(Pinned):
    """A `uuid` names an entry in one engine's cache. It moves only while that engine is down.

    That engine is the `owner`, if one is known, or else the key's home.
    """

    key: int
    owner: str | None = None

    def target(self, engines: Sequence[E], usable: Sequence[E]) -> E | None:
        return next((e for e in self._rank(engines) if e.healthy or e in usable), None)

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E] | None:
        if (engine := self.target(engines, usable)) is None or engine not in usable:
            return None
        first = self._rank(engines)[0]
        return Choice(engine, Reason.PINNED if engine is first else why_passed_over(first))

    def _rank(self, engines: Sequence[E]) -> list[E]:
        return sorted(rank(self.key, engines), key=lambda engine: engine.name != self.owner)


@dataclass(frozen=True, slots=True)
class PinnedToEngine(Pinned):
    """A stored response is on the engine that made it, so the request waits out its downtime."""

    name: str

    def target(self, engines: Sequence[E], usable: Sequence[E]) -> E | None:
        return next((engine for engine in engines if engine.name == self.name), None)

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E] | None:
        # If it has left the fleet, any engine can say that the response is gone.
        engine = self.target(engines, usable) or usable[0]
        return Choice(engine, Reason.STORED_RESPONSE) if engine in usable else None
