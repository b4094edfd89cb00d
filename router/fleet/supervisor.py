"""Background tasks that cannot die silently: one that raises is logged and started again."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable
from functools import partial
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

Member = TypeVar("Member", bound=Hashable)

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0


def supervise(name: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    """Runs `work` until it returns or the task is cancelled."""

    async def keep_running() -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                return await work()
            except Exception:
                log.exception("The task %s failed; starting it again in %g s", name, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    return asyncio.create_task(keep_running(), name=name)


class Supervisor(Generic[Member]):
    """Keeps one supervised task running for each member of a set that changes."""

    def __init__(self, work: Callable[[Member], Awaitable[None]]) -> None:
        self._work = work
        self._tasks: dict[Member, asyncio.Task[None]] = {}
        self._is_closed = False

    def run_for(self, members: Iterable[Member]) -> None:
        """Starts a task for each new member, and cancels those of the members that are gone."""
        wanted = set() if self._is_closed else set(members)
        for member in self._tasks.keys() - wanted:
            self._tasks.pop(member).cancel()
        for member in wanted - self._tasks.keys():
            name = f"{self._work.__qualname__} for {member}"
            self._tasks[member] = supervise(name, partial(self._work, member))

    def close(self) -> None:
        self._is_closed = True
        self.run_for(())
