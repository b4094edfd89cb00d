"""A few CPU cores that are shared evenly among whatever is running."""

from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count

from .clock import Clock


class Cores:
    """A clock that slows down while more tasks run than there are cores.

    Every task makes progress at the same rate, so one that needs a second of CPU ends a second
    later by this clock, however many others come and go meanwhile.
    """

    def __init__(self, clock: Clock, cores: int) -> None:
        self._clock = clock
        self._cores = cores
        self._tasks = 0
        self._rate = 1.0
        self._offset = 0.0  # what this clock read at the time `_since`
        self._since = 0.0
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._plan = 0

    @property
    def now(self) -> float:
        return self._offset + (self._clock.now - self._since) * self._rate

    def call_at(self, time: float, callback: Callable[[], None]) -> None:
        heappush(self._agenda, (time, next(self._order), callback))
        self._plan_next()

    def add_tasks(self, number: int) -> None:
        """A negative number ends tasks."""
        self._tasks += number
        if (rate := self._cores / max(self._tasks, self._cores)) != self._rate:
            self._offset = self.now
            self._since = self._clock.now
            self._rate = rate
            self._plan_next()

    def run(self, seconds: float, then: Callable[[], None]) -> None:
        """Calls `then` once a task has had that much CPU time."""

        def end() -> None:
            self.add_tasks(-1)
            then()

        self.add_tasks(1)
        self.call_at(self.now + seconds, end)

    def _plan_next(self) -> None:
        self._plan += 1
        if self._agenda:
            delay = max(0, self._agenda[0][0] - self.now) / self._rate
            self._clock.call_at(self._clock.now + delay, partial(self._call_next, self._plan))

    def _call_next(self, plan: int) -> None:
        if plan == self._plan:  # Otherwise the rate or the agenda has changed since.
            *_, callback = heappop(self._agenda)
            self._plan_next()
            callback()
