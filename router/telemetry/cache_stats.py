"""Adds up what the engines' caches have saved."""

from collections import Counter
from dataclasses import dataclass, field

from ..dialects.metrics import Scrape
from ..fleet.engine import Engine
from ..fleet.fleet import Fleet
from ..sliding_counter import SlidingCounter

CACHES = ("mm", "prefix")


@dataclass
class CacheStats:
    """One engine's counters since the router first read them, added up across its restarts."""

    latest: Scrape
    total: Counter[str] = field(default_factory=Counter)  # It never falls.
    recent: SlidingCounter = field(default_factory=SlidingCounter)

    @property
    def counts_tokens(self) -> bool:
        """Whether the engine's counters can tell how much of its prompts it computed."""
        return "prompt_tokens" in self.latest.counts

    @property
    def caches(self) -> list[str]:
        """The caches that the engine counts lookups in, each named for what it holds."""
        names = {"prefix_queries": "prefix", "mm_queries": self.latest.mm_cache}
        return [name for counter, name in names.items() if name and counter in self.latest.counts]


class FleetCacheStats:
    """Owns the `CacheStats` of each engine that has been read, for as long as it is a member."""

    def __init__(self, fleet: Fleet) -> None:
        self.stats: dict[Engine, CacheStats] = {}
        self.fleet_total = Counter[str]()
        self.fleet_recent = SlidingCounter()
        fleet.observers.append(lambda: self._forget_departed(fleet))

    def record(self, engine: Engine, reading: Scrape) -> None:
        if reading.kind is None:
            return
        stats = self.stats.get(engine)
        if stats is None:
            # Start from zero. Prometheus would take the engine's whole past for a burst of hits.
            self.stats[engine] = CacheStats(reading)
            return
        for name, amount in reading.since(stats.latest).items():
            stats.total[name] += amount
            stats.recent.add(name, amount)
            self.fleet_total[name] += amount
            self.fleet_recent.add(name, amount)
            # A fleet may mix kinds of mm cache, so also count it by kind, as in `encoder_hits`.
            if name.startswith("mm_"):
                self.fleet_recent.add(name.replace("mm", str(reading.mm_cache)), amount)
        stats.latest = reading

    def _forget_departed(self, fleet: Fleet) -> None:
        for engine in self.stats.keys() - fleet.engines:
            del self.stats[engine]


def cached_share(counts: Counter[str]) -> float | None:
    """Returns the share of prompt tokens that were not computed, or None if there were none."""
    return _share(counts["cached_tokens"], counts["prompt_tokens"])


def hit_rate(counts: Counter[str], cache: str) -> float | None:
    return _share(counts[f"{cache}_hits"], counts[f"{cache}_queries"])


def _share(part: int, whole: int) -> float | None:
    """Caps the share at 1, since a scrape can fall between the updates of the two counters."""
    return min(1.0, part / whole) if whole else None
