"""Asks each server for its metrics, again and again."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle

from ..placement.window import READINGS_PER_WAIT, tolerated_wait
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Pool
from .engine import Engine, State
from .exposition import Exposition, Reading
from .fleet import Fleet
from .supervisor import Supervisor

METRICS_PATHS = ("/metrics", "/v1/metrics")  # the second is NIM's
_PATIENCE = 10
_PROBES_PER_SCRAPE = 2.5  # rendering its metrics costs an engine far more than a probe does


class Scraper:
    """Scrapes each server in a task of its own, and calls its `listeners` with each reading.

    They hear nothing of an engine that is down, has left, or has no metrics of a known kind.
    """

    def __init__(self, fleet: Fleet, pool: Pool, health_interval: float) -> None:
        self.listeners: list[Callable[[Engine, Reading], None]] = []
        self.on_silence: Callable[[Engine], None] = lambda _: None  # a scrape gave no reading
        self._pool = pool
        self._interval = _PROBES_PER_SCRAPE * health_interval
        self._quick_interval = tolerated_wait(health_interval) / READINGS_PER_WAIT
        self._watchers = Supervisor(self._watch)
        fleet.observers.append(lambda: self._follow(fleet))

    def close(self) -> None:
        self._watchers.close()

    def _follow(self, fleet: Fleet) -> None:
        servers = fleet.servers.values()
        self._watchers.run_for(tuple(ranks) for ranks in servers if ranks[0].has_started)

    async def _watch(self, ranks: Sequence[Engine]) -> None:
        paths = cycle(METRICS_PATHS)
        path = next(paths)
        while True:
            body = b""
            if ranks[0].state is not State.DOWN:
                with suppress(Unreachable, Died, TimeoutError):
                    status, text = await fetch(self._pool, ranks[0], path, _PATIENCE)
                    if status == 200:
                        body = text
                    elif status == 404:
                        path = next(paths)
            self._announce(ranks, Exposition(body))
            await self._rest(ranks)

    async def _rest(self, ranks: Sequence[Engine]) -> None:
        """Ends early for an engine that is near its limit, since only a reading can move that."""
        due = time.monotonic() + self._interval
        while (left := due - time.monotonic()) > 0:
            await asyncio.sleep(min(left, self._quick_interval))
            if not all(engine.window.is_hungry(engine.in_flight) for engine in ranks):
                return

    def _announce(self, ranks: Sequence[Engine], exposition: Exposition) -> None:
        for engine in ranks:
            if (reading := exposition.reading(engine.rank)).kind:
                engine.kind = (engine.listing and engine.listing.kind) or reading.kind
                for listen in self.listeners:
                    listen(engine, reading)
            else:
                self.on_silence(engine)
