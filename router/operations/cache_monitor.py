"""Follows every engine's real hit rate."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ..fleet.engine import Engine, State
from ..fleet.followers import Followers
from ..fleet.roster import Fleet
from ..forwarding.pool import Pool
from ..forwarding.upstream import Died, Unreachable, fetch
from .cache_counters import Reading, read_counters
from .recent import Recent

_PATIENCE = 10
_PROBES_PER_READING = 2.5  # rendering its metrics costs an engine far more than a probe does


@dataclass
class Tally:
    latest: Reading
    total: Counter[str] = field(default_factory=Counter)  # it never falls
    recent: Recent = field(default_factory=Recent)


class CacheMonitor:
    def __init__(self, fleet: Fleet, pool: Pool, health_interval: float) -> None:
        self.tallies: dict[Engine, Tally] = {}
        self.fleet_recent = Recent()
        self._pool = pool
        self._interval = _PROBES_PER_READING * health_interval
        self._watchers = Followers(self._watch)
        fleet.observers.append(lambda: self._follow(fleet))

    def close(self) -> None:
        self._watchers.close()

    def _follow(self, fleet: Fleet) -> None:
        servers = fleet.servers.values()
        self._watchers.follow(tuple(ranks) for ranks in servers if ranks[0].has_started)

    async def _watch(self, ranks: Sequence[Engine]) -> None:
        try:
            while True:
                if ranks[0].state is not State.DOWN:
                    with suppress(Unreachable, Died, TimeoutError):
                        await self._read(ranks)
                await asyncio.sleep(self._interval)
        finally:
            for engine in ranks:
                self.tallies.pop(engine, None)

    async def _read(self, ranks: Sequence[Engine]) -> None:
        status, body = await fetch(self._pool, ranks[0], "/metrics", _PATIENCE)
        for engine in ranks if status == 200 else ():
            if (reading := read_counters(body, engine.rank)).counts:
                self._count(engine, reading)

    def _count(self, engine: Engine, reading: Reading) -> None:
        if (tally := self.tallies.get(engine)) is None:
            # From zero, as Prometheus takes all that a restarted router counts for new.
            self.tallies[engine] = Tally(reading)
            return
        for name, amount in reading.since(tally.latest).items():
            tally.total[name] += amount
            tally.recent.add(name, amount)
            self.fleet_recent.add(name, amount)
        tally.latest = reading
