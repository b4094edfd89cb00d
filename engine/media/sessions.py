"""HTTP sessions for downloads, each of which serves one key."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager

from aiohttp import ClientSession

# A client may send a new salt with every request, and each session keeps its sockets open a while.
MAX_IDLE = 32


class Sessions:
    """Keeps the sessions in use, and the `MAX_IDLE` that were used last. For one thread."""

    def __init__(self) -> None:
        self._open: dict[Hashable, ClientSession] = {}
        self._users: Counter[Hashable] = Counter()

    @asynccontextmanager
    async def use(
        self, key: Hashable, create: Callable[[], ClientSession]
    ) -> AsyncIterator[ClientSession]:
        self._open[key] = session = self._open.pop(key, None) or create()
        self._users[key] += 1
        try:
            yield session
        finally:
            self._users -= Counter([key])
            idle = [each for each in self._open if each not in self._users]
            if len(idle) > MAX_IDLE:
                await self._open.pop(idle[0]).close()

    async def close(self) -> None:
        while self._open:
            await self._open.popitem()[1].close()
