"""What one router knows of each engine's load: its own requests, and others' from the gauges."""

from dataclasses import dataclass
from math import sqrt

from .policy import Gauges

_SMOOTHING = 0.3  # the weight of a new reading, which is low because gauges are seconds old
_ALONE_FROM = 0.75  # a router that sends over this share of all requests takes itself to be alone
_UNKNOWN_KV_TOKENS = 500_000


@dataclass(slots=True)
class EngineLoad:
    """One engine's load, beyond the count of this router's requests on it."""

    queued_tokens: float = 0  # the uncached tokens of our requests that have no first token yet
    queued_hits: float = 0  # the cached tokens of the same requests
    # How far other routers' requests here are above the fleet's mean, less what chance explains.
    # These are counts of requests, and are negative on an engine that is below the mean.
    extra_running: float = 0
    extra_waiting: float = 0
    kv_tokens: float = _UNKNOWN_KV_TOKENS
    hits_out_of_order: bool = True  # assumed until gauges say otherwise, as it favours hits
    is_read: bool = False  # whether the engine's latest scrape gave gauges
    others_running: float = 0  # a moving average of the requests that are not this router's
    others_waiting: float = 0


class FleetLoad(dict[str, EngineLoad]):
    """Each engine's `EngineLoad`, by name, and this router's share of all the work."""

    def __init__(self) -> None:
        # This router's share of all requests, from 0 to 1. None until an engine reports load.
        self.own_share: float | None = None
        self.is_alone = False  # needs evidence, since routers that assume it choose differently
        self._read = 0  # how many engines have gauges
        self._running = 0.0
        self._waiting = 0.0
        self._own = 0.0
        self._all = 0.0

    def __missing__(self, name: str) -> EngineLoad:
        return self.setdefault(name, EngineLoad())

    def hits_out_of_order(self, name: str) -> bool:
        """Whether the engine reuses an image anywhere in a prompt. False once it is forgotten."""
        return name in self and self[name].hits_out_of_order

    def read(self, name: str, gauges: Gauges, own: int) -> None:
        """Takes a reading from an engine on which this router has `own` requests."""
        load = self[name]
        total = gauges.running + gauges.waiting
        if not load.is_read:
            self._read += 1
        load.is_read = True
        load.hits_out_of_order = gauges.hits_out_of_order
        load.kv_tokens = gauges.kv_tokens or _UNKNOWN_KV_TOKENS
        if total:
            self._count_share(min(own, total), total)
        elif self.own_share is None:
            # A first burst that went by its keys alone would leave some engines idle. So until
            # there is load to judge by, take an idle fleet to mean that there is no other router.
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
        """Drops an engine's last gauges, once it has stopped reporting them."""
        if (load := self.get(name)) and load.is_read:
            self._read -= 1
            self._running -= load.others_running
            self._waiting -= load.others_waiting
            load.others_running = 0
            load.others_waiting = 0
            load.extra_running = 0
            load.extra_waiting = 0
            load.is_read = False

    def _count_share(self, own: int, total: int) -> None:
        fading = 1 - 0.5 / self._read  # over about two readings of each engine
        self._own = self._own * fading + own
        self._all = self._all * fading + total
        self.own_share = self._own / self._all
        self.is_alone = self.own_share > _ALONE_FROM

    def _beyond_chance(self, count: float, fleet_total: float) -> float:
        """How far `count` is from the fleet's mean, less a margin for random variation.

        Every router sees the same quiet engine, so each may fill only its own share of the gap.
        """
        mean = max(0, fleet_total / self._read)
        chance = 1 + sqrt(mean) / 2
        if count > mean:
            return max(0, count - mean - chance)
        return min(0, count - mean + chance) * (self.own_share or 0)
