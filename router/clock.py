"""Time, as the scheduler sees it. A simulation runs the same code on another clock."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Protocol


class Timer(Protocol):
    """A callback that is yet to run."""

    def cancel(self) -> None: ...


class Clock:
    """The real one. Its times are seconds, and are the same in all of this host's processes."""

    def now(self) -> float:
        return time.monotonic()

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        return asyncio.get_running_loop().call_later(delay, callback)

    def new_future(self) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().create_future()
