"""A scaled clock that lets a job connect in real time."""

import asyncio
import time
from math import inf

from ..placement.scaled_clock import ScaledClock


class SlowStartClock(ScaledClock):
    """Stands at zero until it is started, keeps real time for a while, and then speeds up.

    Opening thousands of sockets takes a real second or two. At full speed, that would pass for
    half a minute in which the router answered nobody.
    """

    _started, _stopped, _slow_seconds = inf, inf, 0.0

    def start(self, slow_seconds: float) -> None:
        self._started, self._slow_seconds = time.monotonic(), slow_seconds

    def stop(self) -> None:
        self._stopped = time.monotonic()

    def read(self) -> float:
        real = max(0, min(time.monotonic(), self._stopped) - self._started)
        return real + max(0, real - self._slow_seconds) * (self.speed - 1)

    async def sleep_until(self, moment: float) -> None:
        has_come = asyncio.Event()
        self.call_at(moment, has_come.set)
        await has_come.wait()
