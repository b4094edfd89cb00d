"""How many requests to keep open: enough that a few always wait in the router.

The router knows how much each engine can take, and lets its queue go in order. So a short queue
there fills the fleet, and a longer one would only hold sockets. Nothing here does I/O.
"""

from math import inf
from statistics import fmean

_SPARE = 16  # requests for each engine, so that its next ones are there when it wants them
_FIRST_ANSWERS = 16
# Engines that give no gauges take all that comes. The job then keeps this many times as much open
# as it would need if its answers came as quickly as its first ones did.
_SLACK = 2


class Window:
    """Callers tell it the time, and what the router says."""

    def __init__(self, most: int, now: float) -> None:
        self._least = _SPARE
        self._most, self._wanted = most, 0.0
        self._quota = inf
        self._first_waits: list[float] = []
        self._answers, self._since, self._rate = 0, now, 0.0

    @property
    def size(self) -> int:
        return int(min(max(self._least, self._wanted), self._quota, self._most))

    def on_answer(self, seconds: float, now: float) -> None:
        if len(self._first_waits) < _FIRST_ANSWERS * self._least / _SPARE:
            self._first_waits.append(seconds)
        self._answers += 1
        if self._answers >= self.size:
            self._rate = self._answers / max(now - self._since, 1e-3)
            self._answers, self._since = 0, now

    def on_quota(self, accepted: int) -> None:
        """The router refused a request with 429, while it had that many."""
        self._quota = max(1, min(self._quota, accepted))

    def on_status(self, opened: int, waiting: int, engines: int, *, has_limits: bool) -> bool:
        """Returns whether it grew, and so should hear again soon."""
        before, self._least = self.size, _SPARE * max(1, engines)
        if opened >= self._quota:
            self._quota += 1
        if not has_limits:
            needed = self._rate * fmean(self._first_waits or [0])
            self._wanted = max(2 * self._least, _SLACK * needed)
        elif opened >= before or waiting:  # or else something other than the window holds it back
            spare = max(self._least, (opened - waiting) / 2)
            self._wanted = opened - waiting + spare
        return self.size > before
