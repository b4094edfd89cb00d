"""Keeps one task running for each member of a set that changes."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Iterable
from typing import Any, Generic, TypeVar

Member = TypeVar("Member", bound=Hashable)


class Followers(Generic[Member]):
    def __init__(self, work: Callable[[Member], Coroutine[Any, Any, None]]) -> None:
        self._work = work
        self._tasks: dict[Member, asyncio.Task[None]] = {}
        self._is_closed = False

    def follow(self, members: Iterable[Member]) -> None:
        wanted = set() if self._is_closed else set(members)
        for member in self._tasks.keys() - wanted:
            self._tasks.pop(member).cancel()
        for member in wanted - self._tasks.keys():
            self._tasks[member] = asyncio.create_task(self._work(member))

    def close(self) -> None:
        self._is_closed = True
        self.follow(())
