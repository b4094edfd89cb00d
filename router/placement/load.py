"""What one router knows of each engine's load: its own requests, and others' from the gauges."""

from dataclasses import dataclass
from math import sqrt

from .policy import Gauges

_SMOOTHING = 0.3  # a reading is seconds old, so only what lasts for several counts in full
_ALONE_FROM = 0.75  # of the engines' requests; two routers would each have half
_UNKNOWN_KV_TOKENS = 500_000


@dataclass(slots=True)
class EngineLoad:
    """One engine's load, beyond the count of this router's requests on it."""

    queued_tokens: float = 0  # uncached, of this router's requests that have no first token yet
    # How many more requests of others it has than its peers do, beyond chance.
    extra_running: float = 0
    extra_waiting: float = 0
    kv_tokens: float = _UNKNOWN_KV_TOKENS
    hits_out_of_order: bool = True  # until it says otherwise, since that errs towards hits
    is_read: bool = False
    others_running: float = 0
    others_waiting: float = 0


class FleetLoad(dict[str, EngineLoad]):
    """Each engine's `EngineLoad`, by name, and this router's share of all the work."""

    def __init__(self) -> None:
        self.own_share: float | None = None
        self.is_alone = False  # only on evidence, since routers that think so do not agree
        self._read = 0
        self._running = self._waiting = self._own = self._all = 0.0

    def __missing__(self, name: str) -> EngineLoad:
        return self.setdefault(name, EngineLoad())

    def hits_out_of_order(self, name: str) -> bool:
        """False for an engine that has been forgotten, since it holds nothing."""
        return name in self and self[name].hits_out_of_order

    def read(self, name: str, gauges: Gauges, own: int) -> None:
        """Takes a reading from an engine on which this router has `own` requests."""
        load, total = self[name], gauges.running + gauges.waiting
        self._read += not load.is_read
        load.is_read, load.hits_out_of_order = True, gauges.hits_out_of_order
        load.kv_tokens = gauges.kv_tokens or _UNKNOWN_KV_TOKENS
        if total:
            self._count_share(min(own, total), total)
        elif self.own_share is None and gauges.hits_out_of_order:
            # Such a home pulls so hard that a first burst would leave the other engines idle. So
            # until there is load to judge by, an idle fleet is taken to have no other router.
            self.is_alone = True

        foreign = max(0, 1 - own / total) if total else 0
        running = _SMOOTHING * (foreign * gauges.running - load.others_running)
        waiting = _SMOOTHING * (foreign * gauges.waiting - load.others_waiting)
        load.others_running += running
        load.others_waiting += waiting
        self._running += running
        self._waiting += waiting
        load.extra_running = self._beyond_chance(load.others_running, self._running)
        load.extra_waiting = self._beyond_chance(load.others_waiting, self._waiting)

    def unread(self, name: str) -> None:
        """Drops what an engine said of its load, when it no longer says."""
        if (load := self.get(name)) and load.is_read:
            self._read -= 1
            self._running -= load.others_running
            self._waiting -= load.others_waiting
            load.others_running = load.others_waiting = 0
            load.extra_running = load.extra_waiting = 0
            load.is_read = False

    def _count_share(self, own: int, total: int) -> None:
        fading = 1 - 0.5 / self._read  # over about two readings of each engine
        self._own, self._all = self._own * fading + own, self._all * fading + total
        self.own_share = self._own / self._all
        self.is_alone = self.own_share > _ALONE_FROM

    def _beyond_chance(self, count: float, fleet_total: float) -> float:
        """Chance varies a count by about its square root.

        Every router sees the same quiet engine, so each may fill only its own share of the gap.
        """
        mean = max(0, fleet_total / self._read)
        chance = 1 + sqrt(mean) / 2
        if count > mean:
            return max(0, count - mean - chance)
        return min(0, count - mean + chance) * (self.own_share or 0)
