"""Plays traffic through routers to engines, and keeps the times of each request."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from random import Random

from .clock import SimulatedClock
from .engine import Job, Server
from .routers import Placement, RouterModel
from .traffic import Burst, Request, Traffic

SCRAPE_INTERVAL = 5.0  # a real router's default, so that gauges are as stale as they would be


@dataclass(slots=True)
class Timing:
    """What became of one request."""

    engine: int
    sent: float
    first_token: float = 0
    ended: float = 0


class World:
    """One run. Each request goes to a router at random, unless the traffic names one."""

    def __init__(
        self,
        clock: SimulatedClock,
        engines: Sequence[Server],
        routers: Sequence[RouterModel],
        seed: int = 0,
    ) -> None:
        self._clock = clock
        self._engines = engines
        self._routers = routers
        self._rng = Random(seed)
        self._timings: list[Timing] = []
        self._unfinished = 0
        self._read_at: dict[tuple[RouterModel, int], float] = {}
        self._due: dict[tuple[RouterModel, int], float] = {}  # the next reading

    def play(self, traffic: Traffic) -> list[Timing]:
        """Returns the requests' times, in the order that they were sent."""
        self._unfinished = len(traffic.requests)
        for time, request, router in traffic.arrivals:
            self._clock.call_at(time, partial(self._send, request, lambda: None, router))
        sessions = iter(traffic.sessions)
        for _ in range(traffic.clients):
            self._clock.call_at(0, partial(self._go_on, (b for each in sessions for b in each)))
        for each in self._routers:
            each.ask_for_reading = partial(self._scrape_within, each)
            for engine in range(len(self._engines)):
                self._scrape(each, engine, self._rng.uniform(0, SCRAPE_INTERVAL))
        self._clock.run()
        return self._timings

    def _go_on(self, bursts: Iterator[Burst]) -> None:
        if (burst := next(bursts, None)) is None:
            return
        left = len(burst.requests)

        def on_end() -> None:
            nonlocal left
            if not (left := left - 1):
                self._clock.call_at(self._clock.now + burst.pause, partial(self._go_on, bursts))

        for request in burst.requests:
            self._send(request, on_end)

    def _send(self, request: Request, then: Callable[[], None], router: int | None = None) -> None:
        model = self._rng.choice(self._routers) if router is None else self._routers[router]
        self._timings.append(timing := Timing(-1, self._clock.now))
        model.submit(request, partial(self._forward, request, timing, then))

    def _forward(
        self,
        request: Request,
        timing: Timing,
        then: Callable[[], None],
        placement: Placement,
    ) -> None:
        def on_first_token() -> None:
            timing.first_token = self._clock.now
            placement.on_first_token()

        def on_end() -> None:
            timing.ended = self._clock.now
            self._unfinished -= 1
            placement.on_end()
            then()

        timing.engine = placement.engine
        job = Job(request, on_first_token, on_end, placement.left_out, placement.on_miss)
        self._engines[placement.engine].submit(job)

    def _scrape(self, router: RouterModel, engine: int, interval: float) -> None:
        self._read_at[router, engine], self._due[router, engine] = self._clock.now, inf
        router.on_gauges(engine, gauges := self._engines[engine].gauges())
        if gauges:
            self._scrape_within(router, engine, interval)

    def _scrape_within(self, router: RouterModel, engine: int, interval: float) -> None:
        def scrape() -> None:
            if self._unfinished and self._due[router, engine] == due:
                self._scrape(router, engine, SCRAPE_INTERVAL)

        due = max(self._clock.now, self._read_at[router, engine] + interval)
        if due < self._due[router, engine]:
            self._due[router, engine] = due
            self._clock.call_at(due, scrape)
