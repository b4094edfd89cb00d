"""Lets coroutines that open no socket, such as the scheduler's, run on a simulated clock."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from .clock import Clock


@contextmanager
def event_loop_on(clock: Clock) -> Iterator[None]:
    """Within the block, asyncio's callbacks are the clock's, and so is `time.monotonic`."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(_Loop(clock))  # type: ignore[abstract]
    try:
        with patch.object(time, "monotonic", lambda: clock.now):
            yield
    finally:
        asyncio._set_running_loop(outer)


class _Callback:
    """One that may be cancelled before its time."""

    def __init__(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        self._function, self._arguments = function, arguments

    def __call__(self) -> None:
        self._function(*self._arguments)

    def cancel(self) -> None:
        self._function = lambda *_: None


class _Loop(asyncio.AbstractEventLoop):
    """Only what tasks, futures and timers need."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def call_later(self, delay: float, callback: Any, *args: Any, **_: Any) -> Any:  # type: ignore[override]
        self._clock.call_at(self._clock.now + delay, due := _Callback(callback, args))
        return due

    def call_soon(self, callback: Any, *args: Any, **_: Any) -> Any:  # type: ignore[override]
        return self.call_later(0, callback, *args)

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def get_debug(self) -> bool:
        return False
