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

OnReading = Callable[[Engine, Scrape], None]

_PATHS = ("/metrics", "/v1/metrics")  # NVIDIA's NIM has the second.
# All times are in seconds.
_TIMEOUT = 10
_INTERVAL = 5  # Rendering its metrics costs an engine far more than a health check does.
_NEVER_LATE = 0.25  # A scrape that is this quick is on time, however much the router is sped up.


@dataclass(slots=True)
class _Interval:
    """The time between one scrape of a server and the next, which may be cut short."""

    length: float
    is_shortened: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait(self) -> None:
        began = time.monotonic()
        with suppress(TimeoutError):
            while True:
                self.is_shortened.clear()
                async with asyncio.timeout(began + self.length - time.monotonic()):
                    await self.is_shortened.wait()


class ScrapeSchedule:
    """Lets the scheduler ask for an earlier scrape, without knowing the scraper that feeds it."""

    def __init__(self) -> None:
        self.intervals: dict[Engine, _Interval] = {}

    def ask_for_reading(self, engine: Engine, within: float) -> None:
        """Has the engine's next scrape follow its last one by no more than that many seconds."""
        interval = self.intervals.get(engine)
        if interval and within < interval.length:
            interval.length = within
            interval.is_shortened.set()


class Scraper:
    """Scrapes each server in a task of its own, and calls its `listeners` with each reading.

    `on_fresh_reading` gets only the readings that come on time. While one is late, it gets empty
    readings instead, so that nobody goes on trusting old gauges. The reading of an engine that is
    down, or has no metrics of a known kind, has no `kind`.
    """

    def __init__(
        self,
        fleet: Fleet,
        pool: ConnectionPool,
        schedule: ScrapeSchedule,
        listeners: Sequence[OnReading],
        on_fresh_reading: OnReading,
    ) -> None:
        self._pool = pool
        self._schedule = schedule
        self._listeners = listeners
        self._on_fresh_reading = on_fresh_reading
        self._usual_interval = _INTERVAL * fleet.time_unit
        self._late_after = max(_NEVER_LATE, fleet.time_unit)
        self._watchers = Supervisor(self._watch)
        fleet.observers.append(lambda: self._follow(fleet))

    def close(self) -> None:
        self._watchers.close()

    def _follow(self, fleet: Fleet) -> None:
        servers = fleet.servers.values()
        self._watchers.run_for(tuple(ranks) for ranks in servers if ranks[0].has_started)

    async def _watch(self, ranks: Sequence[Engine]) -> None:
        paths = cycle(_PATHS)
        path = next(paths)
        interval = _Interval(self._usual_interval)
        self._schedule.intervals |= dict.fromkeys(ranks, interval)
        try:
            while True:
                interval.length = self._usual_interval
                if await self._scrape(ranks, path) == 404:
                    path = next(paths)
                await interval.wait()
        finally:
            for engine in ranks:
                del self._schedule.intervals[engine]

    async def _scrape(self, ranks: Sequence[Engine], path: str) -> int | None:
        status = None
        body = b""
        began = time.monotonic()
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
            if began < engine.sleep_called_at:  # The gauge may predate that /sleep or /wake_up.
                reading = replace(reading, is_asleep=None)
            engine.kind = (engine.listing and engine.listing.kind) or reading.kind or engine.kind
            for listen in self._listeners:
                listen(engine, reading)
            if not is_late:
                self._on_fresh_reading(engine, reading)
        return status

    async def _report_lateness(self, ranks: Sequence[Engine]) -> None:
        while True:
            await asyncio.sleep(self._late_after)
            for engine in ranks:
                self._on_fresh_reading(engine, Exposition(b"").reading())
