"""Bounds what one client's socket can cost, in memory and in time."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

READ_AHEAD = 16 * 1024
_LEAST_PROGRESS = 64 * 1024

# Shared by all connections: what is read into it is copied out before the next read.
_WIDE = memoryview(bytearray(256 * 1024))
_NARROW = _WIDE[:READ_AHEAD]


class ClientConnection(asyncio.BufferedProtocol):
    """Sits between a socket and aiohttp's protocol.

    The event loop would read 256 KiB at a time, which is 400 MiB for 1,600 clients that have no
    room in the budget yet. Here reads stay narrow until a body has been let in.
    """

    def __init__(self, http: asyncio.Protocol, patience: float) -> None:
        self._http = http
        self._patience = patience
        self._buffer = _NARROW
        self._received = 0
        self._on_data: Callable[[], None] | None = None
        self._upload_timer: asyncio.TimerHandle | None = None
        self._download_timer: asyncio.TimerHandle | None = None

    @contextmanager
    def uploading(
        self, on_stall: Callable[[], None], on_data: Callable[[], None] | None
    ) -> Iterator[None]:
        """Reads at full speed, and calls `on_stall` if the client sends next to nothing."""

        def check(expected: int) -> None:
            if self._received < expected:
                on_stall()
            else:
                self._upload_timer = asyncio.get_running_loop().call_later(
                    self._patience, check, self._received + _LEAST_PROGRESS
                )

        check(0)
        self._buffer, self._on_data = _WIDE, on_data
        try:
            yield
        finally:
            self._buffer, self._on_data = _NARROW, None
            _cancel(self._upload_timer)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=1)  # so that every unsent byte is timed
        self._http.connection_made(transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._received += nbytes
        self._http.data_received(_WIDE[:nbytes].tobytes())
        if self._on_data:
            self._on_data()

    def pause_writing(self) -> None:
        loop = asyncio.get_running_loop()
        self._download_timer = loop.call_later(self._patience, self._transport.abort)
        self._http.pause_writing()

    def resume_writing(self) -> None:
        _cancel(self._download_timer)
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._download_timer)
        self._http.connection_lost(exc)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
