"""One client's socket, which costs next to nothing while its request waits."""

import asyncio
import select
import socket
import time
from typing import cast

from aiohttp import StreamReader

from .bodies import PATIENCE

_NARROW_READ = 16 * 2**10
# Connections share it: what is read into it is copied out before the next read.
_SCRATCH = memoryview(bytearray(256 * 2**10))
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)  # Only Linux has the first.


class Connection(asyncio.BufferedProtocol):
    """Feeds aiohttp's protocol no more at a time than the request's handler is asking for.

    Left to itself, the event loop reads 256 KB from every socket before aiohttp can pause it.
    """

    def __init__(self, http: asyncio.Protocol) -> None:
        self.body: StreamReader | None = None  # of its latest request
        self.closed = asyncio.Event()
        self._http = http
        self._opened = time.monotonic()
        self._transport: asyncio.Transport | None = None

    @property
    def is_receiving(self) -> bool:
        """Whether a first request, or the rest of a body, is still to come."""
        return self.body is None or not self.body.is_eof()

    @property
    def is_mute(self) -> bool:
        """Whether it has been open for long, and has never made a request."""
        return self.body is None and time.monotonic() > self._opened + PATIENCE

    @property
    def has_hung_up(self) -> bool:
        """The event loop does not watch a socket that is paused, so this asks the kernel."""
        transport = self._transport
        if transport is None or transport.is_closing() or transport.is_reading():
            return False
        return has_event(transport.get_extra_info("socket"), _HUNG_UP)

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    def get_buffer(self, sizehint: int) -> memoryview:
        if self.body is None or self.body.is_eof():
            return _SCRATCH[:_NARROW_READ]
        # aiohttp raises these limits to suit the size of the handler's reads.
        return _SCRATCH[: max(_NARROW_READ, *self.body.get_read_buffer_limits())]

    def buffer_updated(self, nbytes: int) -> None:
        self._http.data_received(bytes(_SCRATCH[:nbytes]))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


def has_event(watched: socket.socket, event: int) -> bool:
    watch = select.poll()
    watch.register(watched, event)
    return bool(watch.poll(0))
