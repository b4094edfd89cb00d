"""Bounds what one client's socket can cost, in memory and in time."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

READ_AHEAD = 16 * 1024
_LEAST_PROGRESS = 64 * 1024
_LONGEST_TURN = 2 * 2**20

# Shared by all connections: what is read into it is copied out before the next read.
_WIDE = memoryview(bytearray(1024 * 1024))
_MEDIUM = _WIDE[: 64 * 1024]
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
        self._received = self._turn_began = 0
        self._on_data: Callable[[], None] | None = None
        self._upload_timer: asyncio.TimerHandle | None = None
        self._download_timer: asyncio.TimerHandle | None = None

    @contextmanager
    def uploading(
        self, on_stall: Callable[[], None], on_data: Callable[[], None] | None
    ) -> Iterator[None]:
        """Reads more at a time, and calls `on_stall` if the client sends next to nothing.

        Reads are widest with `on_data`, which must take each one out of aiohttp's buffer.
        """

        def check(expected: int) -> None:
            if self._received < expected:
                on_stall()
            else:
                self._upload_timer = asyncio.get_running_loop().call_later(
                    self._patience, check, self._received + _LEAST_PROGRESS
                )

        check(0)
        self._turn_began = self._received
        self._buffer, self._on_data = _WIDE if on_data else _MEDIUM, on_data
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
            if self._received - self._turn_began > _LONGEST_TURN:
                self._let_others_run()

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

    def _let_others_run(self) -> None:
        """The loop would read a fast client 32 times in a row."""
        self._turn_began = self._received
        if self._transport.is_reading():
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._transport.resume_reading)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
