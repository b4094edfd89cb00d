"""The plans that compute no cost: plain balancing, pinning to one engine, and deferring."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..media.hints import RoutingHints
from .policy import Candidate, Choice, E, Plan, Policy, Reason, why_passed_over
from .rendezvous import rank

_CAPACITY = 16_384  # uuids whose engine is remembered
_LEARNED_AT_ONCE = 64  # uuids per request, so that a huge request cannot wipe the rest


def relative_load(engine: Candidate) -> float:
    return engine.in_flight / engine.weight


class RoundRobin(Plan):
    """Gives each engine turns in proportion to its weight, evenly interleaved."""

    def __init__(self) -> None:
        self._credit: dict[str, float] = {}

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E]:
        if len(self._credit) > 2 * len(engines) + 1024:  # forget engines that have left
            self._credit.clear()
        credit = self._credit
        for engine in usable:
            credit[engine.name] = credit.get(engine.name, 0) + engine.weight
        chosen = max(usable, key=lambda engine: credit[engine.name])
        credit[chosen.name] -= sum(engine.weight for engine in usable)
        return Choice(chosen, Reason.ROUND_ROBIN)


class LeastLoaded(Plan):
    """Picks the fewest requests for an engine's weight. Engines that tie take turns."""

    def __init__(self) -> None:
        self._turn = 0

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E]:
        turn = (self._turn + 1) % len(usable)
        self._turn = turn
        return Choice(min([*usable[turn:], *usable[:turn]], key=relative_load), Reason.LEAST_LOADED)


class Deferred(Plan):
    """Makes the real plan when it is first needed, since caches change while a request waits."""

    def __init__(self, policy: Policy, hints: RoutingHints, fleet_size: int) -> None:
        self._policy = policy
        self._hints = hints
        self._fleet_size = fleet_size
        self._plan: Plan | None = None

    @property
    def key(self) -> int | None:
        """The key that ranked the engines for this request, if the policy uses one."""
        return getattr(self._plan, "key", None)

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E] | None:
        return (self._plan or self._make()).choose(engines, usable)

    def worth_waiting_for(self, engines: Sequence[E], usable: Sequence[E]) -> E | None:
        return (self._plan or self._make()).worth_waiting_for(engines, usable)

    def on_answer(self) -> None:
        if self._plan:
            self._plan.on_answer()

    def on_timed(self, seconds: float) -> None:
        if self._plan:
            self._plan.on_timed(seconds)

    def on_usage(self, prompt_tokens: int) -> None:
        if self._plan:
            self._plan.on_usage(prompt_tokens)

    def on_release(self) -> None:
        if self._plan:
            self._plan.on_release()

    def _make(self) -> Plan:
        self._plan = self._policy(self._hints, self._fleet_size)
        return self._plan


class Pinned(Plan):
    """A plan for a request that only one engine can answer. It waits for it, whatever its load."""

    __slots__ = ()

    def target(self, engines: Sequence[E], usable: Sequence[E]) -> E | None:
        """The engine that the request must wait for, if any of `engines` qualifies."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class PinnedToKey(Pinned):
    """For a `uuid` with no payload, which names an entry in one engine's cache.

    That engine is the `owner` if known, or else the key's home. Another is used only if it is down.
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


class _Owner(NamedTuple):
    """The engine that last answered about a uuid, and whether another did before it."""

    engine: str
    is_shared: bool


class UuidOwners:
    """An LRU of which engine has each uuid's media. It is a guess: on a miss, others are tried."""

    def __init__(self) -> None:
        self._owners: OrderedDict[int, _Owner] = OrderedDict()

    def learn(self, hints: RoutingHints, engine: str) -> None:
        for key in hints.uuids[-_LEARNED_AT_ONCE:]:
            known = self._owners.pop(key, _Owner(engine, is_shared=False))
            self._owners[key] = _Owner(engine, known.is_shared or known.engine != engine)
            if len(self._owners) > _CAPACITY:
                self._owners.popitem(last=False)

    def pin(self, hints: RoutingHints) -> PinnedToKey:
        """Pins a request with bare uuids, going by those that only one engine is known to have."""
        owners = {key: self._owners.get(key) for key in hints.bare_uuids}
        telling = [key for key, owner in owners.items() if not (owner and owner.is_shared)]
        # The key that would have placed the request with its payloads comes first.
        keys = sorted(telling or owners, key=lambda key: (key not in hints.opening_media, key))
        known = (owner.engine for key in keys if (owner := owners[key]))
        return PinnedToKey(keys[0], owner=next(known, None))
