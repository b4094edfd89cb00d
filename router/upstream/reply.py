"""An engine's reply as it arrives: held for a task to read, or piped on without one."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from typing import Protocol

from multidict import CIMultiDictProxy

_READ_AHEAD = 64 * 1024

# Takes a piece of a body, and returns whether it is too full to be given more.
Sink = Callable[[bytes], bool]


class Source(Protocol):
    """Where a reply comes from."""

    def resume_reading(self) -> None: ...


class Reply:
    """One reply, for one reader. Its source stops reading while the reader is behind.

    Each coroutine raises the error that ended the reply, if one did.
    """

    headers: CIMultiDictProxy[str]

    def __init__(self, source: Source) -> None:
        self.status = 0
        self.has_ended = False
        self.sink: Sink | None = None  # which takes the body in place of `hold`
        self._source = source
        self._held = b""
        self.is_paused = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    def at_eof(self) -> bool:
        return self.has_ended and not (self._held or self._error)

    async def read_head(self) -> None:
        while not self.status:
            self._raise_error()
            await self._next_change()

    async def readany(self) -> bytes:
        """What has arrived of the body since the last read. Empty only at its end."""
        while not (self._held or self.has_ended):
            await self._next_change()
        self._raise_error()
        return self._take()

    async def read(self) -> bytes:
        """The rest of the body."""
        pieces = []
        while not self.at_eof():
            pieces.append(await self.readany())
        return b"".join(pieces)

    async def pipe(self, sink: Sink, drain: Callable[[], Awaitable[None]]) -> None:
        """Gives `sink` the rest of the body, straight from the socket's callback.

        The task sleeps until the end, except to wait for `drain` whenever the sink is full.
        """
        if self._held:
            self.is_paused |= sink(self._take())
        self.sink = sink
        try:
            while not self.has_ended:
                if self.is_paused:
                    await drain()
                if not self.has_ended:
                    await self._next_change()
        finally:
            self.sink = None
        self._raise_error()

    def on_head(self, status: int, headers: CIMultiDictProxy[str]) -> None:
        self.status, self.headers = status, headers
        self._wake()

    def hold(self, piece: bytes) -> bool:
        self._held += piece
        self._wake()
        return len(self._held) >= _READ_AHEAD

    def on_pause(self) -> None:
        self.is_paused = True
        self._wake()

    def on_end(self, error: Exception | None = None) -> None:
        self.has_ended, self._error = True, error
        self._wake()

    def _take(self) -> bytes:
        held, self._held = self._held, b""
        return held

    def _next_change(self) -> asyncio.Future[None]:
        if self.is_paused:
            self.is_paused = False
            self._source.resume_reading()
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _raise_error(self) -> None:
        if self._error:
            # A copy, or its traceback would keep the request's body alive in a cycle.
            raise copy(self._error).with_traceback(self._error.__traceback__)
