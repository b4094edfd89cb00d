"""An event loop that never waits for a timer, so that real servers live minutes in a second."""

import asyncio
import selectors
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar
from unittest.mock import patch

T = TypeVar("T")

_TURN = 1e-6  # or a timer that is set again for a rounding error would fire for ever


def run_on_virtual_clock(main: Coroutine[Any, Any, T]) -> T:
    """Time passes only while nothing is ready to run. So every socket must end on this loop."""
    selector = _JumpingSelector()
    with (
        patch.object(time, "monotonic", lambda: selector.now),  # which asyncio reads too
        asyncio.Runner(loop_factory=lambda: _ThreadlessLoop(selector)) as runner,
    ):
        return runner.run(main)


class _JumpingSelector(selectors.DefaultSelector):
    """Adds a timeout to its clock, where another would wait it out."""

    now = 1000.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            return super().select()
        ready = super().select(0)
        self.now += _TURN if ready else max(_TURN, timeout)
        return ready


class _ThreadlessLoop(asyncio.SelectorEventLoop):
    """Does a thread's work itself, since the clock would run on while it waited for one."""

    def run_in_executor(self, _: Any, work: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        done: asyncio.Future[T] = self.create_future()
        try:
            done.set_result(work(*args))
        except Exception as error:
            done.set_exception(error)
        return done
