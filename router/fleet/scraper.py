"""Asks each server for its metrics, again and again."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle

from ..dialects.metrics import Exposition, Scrape
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import ConnectionPool
from .engine import Engine, State
from .fleet import Fleet
from .supervisor import Supervisor

METRICS_PATHS = ("/metrics", "/v1/metrics")  # the second is NIM's
_TIMEOUT = 10
_INTERVAL = 5  # seconds. Rendering its metrics costs an engine far more than a health check does.
_NEVER_LATE = 0.25  # seconds, however much the router is sped up


@dataclass(slots=True)
class _Rest:
    """The pause between one scrape of a server and the next."""

    length: float
    is_shortened: asyncio.Event = field(default_factory=asyncio.Event)


class Scraper:
    """Scrapes each server in a task of its own, and calls its `listeners` with each reading.

    The reading of an engine that is down, or has no metrics of a known kind, has no `kind`.
    """

    def __init__(self, fleet: Fleet, pool: ConnectionPool) -> None:
        self.listeners: list[Callable[[Engine, Scrape], None]] = []
        # Also hears, again and again, an empty reading in place of one that is late.
        self.on_fresh_reading: Callable[[Engine, Scrape], None] = lambda *_: None
        self._pool = pool
        self._interval = _INTERVAL * fleet.time_unit
        self._late_after = max(_NEVER_LATE, fleet.time_unit)
        self._rests: dict[Engine, _Rest] = {}
        self._watchers = Supervisor(self._watch)
        fleet.observers.append(lambda: self._follow(fleet))

    def close(self) -> None:
        self._watchers.close()

    def ask_for_reading(self, engine: Engine, within: float) -> None:
        """Has its next scrape follow the last one by no more than that many seconds."""
        if (rest := self._rests.get(engine)) and within < rest.length:
            rest.length = within
            rest.is_shortened.set()

    def _follow(self, fleet: Fleet) -> None:
        servers = fleet.servers.values()
        self._watchers.run_for(tuple(ranks) for ranks in servers if ranks[0].has_started)

    async def _watch(self, ranks: Sequence[Engine]) -> None:
        paths, rest = cycle(METRICS_PATHS), _Rest(self._interval)
        path = next(paths)
        self._rests |= dict.fromkeys(ranks, rest)
        try:
            while True:
                rest.length = self._interval
                if await self._scrape(ranks, path) == 404:
                    path = next(paths)
                await _wait_out(rest)
        finally:
            for engine in ranks:
                del self._rests[engine]

    async def _scrape(self, ranks: Sequence[Engine], path: str) -> int | None:
        status, body, began = None, b"", time.monotonic()
        lateness = asyncio.create_task(self._report_lateness(ranks))
        try:
            if ranks[0].state is not State.DOWN:
                with suppress(Unreachable, Died, TimeoutError):
                    status, body = await fetch(self._pool, ranks[0], path, _TIMEOUT)
        finally:
            lateness.cancel()
        is_late = time.monotonic() - began > self._late_after
        exposition = Exposition(body if status == 200 else b"")
        for engine in ranks:
            reading = exposition.reading(engine.rank)
            if began < engine.sleep_called_at:  # Its gauge may be from before that call.
                reading = replace(reading, is_asleep=None)
            engine.kind = (engine.listing and engine.listing.kind) or reading.kind or engine.kind
            for listen in self.listeners:
                listen(engine, reading)
            if not is_late:
                self.on_fresh_reading(engine, reading)
        return status

    async def _report_lateness(self, ranks: Sequence[Engine]) -> None:
        while True:
            await asyncio.sleep(self._late_after)
            for engine in ranks:
                self.on_fresh_reading(engine, Exposition(b"").reading())


async def _wait_out(rest: _Rest) -> None:
    began = time.monotonic()
    with suppress(TimeoutError):
        while True:
            rest.is_shortened.clear()
            async with asyncio.timeout(began + rest.length - time.monotonic()):
                await rest.is_shortened.wait()
