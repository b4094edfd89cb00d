"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Protocol


class Clock(Protocol):
    """All that an engine model needs of time, so that it can also run behind a real socket."""

    @property
    def now(self) -> float: ...

    def call_at(self, time: float, callback: Callable[[], None]) -> None: ...


class SimulatedClock:
    """Runs callbacks in order of time, and those of one time in the order they were given."""

    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def call_at(self, time: float, callback: Callable[[], None]) -> None:
        heappush(self._agenda, (time, next(self._order), callback))

    def run(self) -> None:
        """Until nothing is left to do."""
        while self._agenda:
            self.now, _, callback = heappop(self._agenda)
            callback()

    def run_until(self, time: float) -> None:
        while self.next_time <= time:
            self.now, _, callback = heappop(self._agenda)
            callback()
        self.now = time

    @property
    def next_time(self) -> float:
        return self._agenda[0][0] if self._agenda else inf
