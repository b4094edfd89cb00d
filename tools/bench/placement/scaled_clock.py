"""Real time, sped up, for engine models that stand behind sockets."""

import asyncio
import time
from collections.abc import Callable
from math import inf

from limpet.tools.simulator.clock import SimulatedClock

_TICK = 0.001  # uvloop rounds a shorter wait to none, and would spin


class ScaledClock(SimulatedClock):
    """Follows real time, `speed` times as fast, from when it is made.

    A late callback still sees the time that it asked for, so lateness does not slow an engine.
    Call `catch_up` before touching a model from outside a callback.
    """

    def __init__(self, speed: float) -> None:
        super().__init__()
        self.speed = speed
        self.lags: list[float] = []  # how late each wake-up was, in real seconds
        self._origin = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._due = inf

    def read(self) -> float:
        return (time.monotonic() - self._origin) * self.speed

    def catch_up(self) -> None:
        self.run_until(self.read())

    def call_at(self, time: float, callback: Callable[[], None]) -> None:
        super().call_at(time, callback)
        self._wake_by(time)

    def _wake_by(self, due: float) -> None:
        if due < self._due:
            if self._timer:
                self._timer.cancel()
            wait = max(_TICK, (due - self.read()) / self.speed)
            self._due, self._timer = due, asyncio.get_running_loop().call_later(wait, self._wake)

    def _wake(self) -> None:
        self.lags.append(max(0, self.read() - self._due) / self.speed)
        self.catch_up()
        self._due = inf
        self._wake_by(self.next_time)
