"""Bounds what one client's socket can cost, in memory and in time."""

import asyncio
import json
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import cast

from aiohttp import web

from ..http.errors import Refusal

READ_AHEAD = 16 * 1024
LONGEST_HEAD = 65 * 1024  # so that a cookie of 64 KiB fits beside the usual headers
_LEAST_PROGRESS = 64 * 1024  # an upload that sends fewer bytes within the timeout has stalled
_LONGEST_TURN = 2 * 2**20  # bytes read from one client before others get a turn
_DOWNLOAD_CHECKS = 4  # how often a download's progress is checked within the client's timeout
# A timeout may have passed because this process stood still, with the client's bytes waiting in
# the socket. So a client is blamed only after this many more seconds, in which they are read.
_RECHECK_AFTER = 0.25
_BYTES_ACKED = slice(120, 128)  # `tcpi_bytes_acked` in Linux's `struct tcp_info`

# Shared by all connections: what is read into it is copied out before the next read.
_WIDE = memoryview(bytearray(1024 * 1024))
_MEDIUM = _WIDE[: 64 * 1024]
_NARROW = _WIDE[:READ_AHEAD]


def _as_raw_reply(refusal: Refusal) -> bytes:
    """Encodes a whole HTTP reply, since aiohttp cannot answer until the headers are complete."""
    status = HTTPStatus(refusal.status)
    body = json.dumps(refusal.document())
    head = f"HTTP/1.1 {status} {status.phrase}\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode()


_HEAD_TIMED_OUT = _as_raw_reply(Refusal(408, "upload_stalled", "The headers stalled."))
_HEAD_TOO_LONG = _as_raw_reply(Refusal(431, "headers_too_large", "The headers are over 64 KiB."))


class ClientConnection(asyncio.BufferedProtocol):
    """Sits between a socket and aiohttp's protocol, to limit reads and to time out slow clients.

    The event loop would read 256 KiB at a time, which is 400 MiB for 1,600 clients that have no
    room in the budget yet. Here reads stay small until the budget has room for the body.
    """

    def __init__(self, http: asyncio.Protocol, timeout: float) -> None:
        self.closed = asyncio.Event()
        self._http = http
        self._timeout = timeout
        self._buffer = _NARROW
        self._received = 0
        self._turn_began = 0
        self._on_data: Callable[[], None] | None = None
        self._is_in_request = False
        self._head_began: float | None = None
        self._head_room: int | None = LONGEST_HEAD  # None outside a head, and 0 past its limit
        self._head_end = b""
        self._head_timer: asyncio.TimerHandle | None = None
        self._upload_timer: asyncio.TimerHandle | None = None
        self._download_timer: asyncio.TimerHandle | None = None

    @property
    def is_in_head(self) -> bool:
        """Whether part of a request has come that no handler has yet."""
        return self._head_began is not None and self._received > 0

    def begin_request(self) -> None:
        """A request's headers are complete, so the bytes that follow are its body."""
        self._is_in_request = True
        self._head_began = None
        self._head_room = None

    def end_request(self, *, is_read: bool) -> None:
        """Expects headers next if the body `is_read`, or else the rest of the body."""
        self._is_in_request = False
        self._head_room = LONGEST_HEAD if is_read else None
        self._head_end = b""

    @contextmanager
    def uploading(
        self, on_stall: Callable[[], None], on_data: Callable[[], None] | None
    ) -> Iterator[None]:
        """Reads more at a time, and calls `on_stall` if the client sends next to nothing.

        Reads are widest with `on_data`, which must take each one out of aiohttp's buffer.
        """

        def check(expected: int, is_last: bool = False) -> None:
            later = asyncio.get_running_loop().call_later
            if self._received >= expected:
                self._upload_timer = later(self._timeout, check, self._received + _LEAST_PROGRESS)
            elif is_last:
                on_stall()
            else:
                self._upload_timer = later(_RECHECK_AFTER, check, expected, True)

        check(0)
        self._turn_began = self._received
        self._buffer = _WIDE if on_data else _MEDIUM
        self._on_data = on_data
        try:
            yield
        finally:
            self._buffer = _NARROW
            self._on_data = None
            _cancel(self._upload_timer)

    def read_at_most(self, size: int) -> None:
        """Narrows an upload's reads, so that they go little past the room that its body has."""
        self._buffer = _WIDE[: max(size, READ_AHEAD)]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=1)  # any unsent byte starts the timeout
        self._http.connection_made(transport)
        self._time_head()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._received += nbytes
        if not self._is_in_request and self._head_began is None:
            self._time_head()
        data = _WIDE[:nbytes].tobytes()
        if self._head_room is not None and not self._fits_head(data, self._head_room):
            return
        self._http.data_received(data)
        if self._on_data:
            self._on_data()
            if self._received - self._turn_began > _LONGEST_TURN:
                self._let_others_run()

    def pause_writing(self) -> None:
        self._watch_download(None, 0)
        self._http.pause_writing()

    def resume_writing(self) -> None:
        _cancel(self._download_timer)
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_timer)
        _cancel(self._download_timer)
        self.closed.set()
        self._http.connection_lost(exc)

    def _fits_head(self, data: bytes, room: int) -> bool:
        """Whether the headers still fit the limit. aiohttp bounds each, but not their sum."""
        if b"\r\n\r\n" in self._head_end + data[:room]:
            self._head_room = None
            return True
        self._head_room = max(0, room - len(data))
        self._head_end = data[-3:] if room > len(data) else b""
        if room and not self._head_room:
            self._transport.write(_HEAD_TOO_LONG)  # closing now could lose this reply
        return self._head_room > 0

    def _time_head(self) -> None:
        """Starts the headers' timeout. It reuses a running timer, since a new one is costly."""
        loop = asyncio.get_running_loop()
        self._head_began = loop.time()
        self._head_timer = self._head_timer or loop.call_later(self._timeout, self._check_head)

    def _check_head(self, is_last: bool = False) -> None:
        loop = asyncio.get_running_loop()
        self._head_timer = None
        if self._head_began is None:
            return
        if (left := self._head_began + self._timeout - loop.time()) > 0:
            self._head_timer = loop.call_later(left, self._check_head)
            return
        if not is_last:
            self._head_timer = loop.call_later(_RECHECK_AFTER, self._check_head, True)
            return
        # A client that has sent nothing gets no 408, which it would take for its next answer.
        if self._received and self._head_room != 0:
            self._transport.write(_HEAD_TIMED_OUT)
        self._transport.close()

    def _watch_download(self, progress: int | None, stalls: int) -> None:
        """Drops a client that has taken nothing for the whole of its timeout."""

        def look() -> None:
            now = _progress(self._transport)
            self._watch_download(now, stalls + 1 if now == progress else 0)

        if stalls < _DOWNLOAD_CHECKS:
            loop = asyncio.get_running_loop()
            self._download_timer = loop.call_later(self._timeout / _DOWNLOAD_CHECKS, look)
        else:
            self._transport.abort()

    def _let_others_run(self) -> None:
        """Pauses for one turn, or uvloop would read a fast client 32 times while others wait."""
        self._turn_began = self._received
        if self._transport.is_reading():
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._transport.resume_reading)


def connection_of(request: web.BaseRequest) -> ClientConnection:
    if request.transport is None:
        raise ConnectionResetError("the client has left")
    return cast(ClientConnection, request.transport.get_protocol())


def _progress(transport: asyncio.Transport) -> int:
    """A number that changes when the client takes more of what was written.

    Linux holds megabytes for a socket, and takes no more until a third of them have gone. So the
    transport's own buffer can stand still for minutes while a slow client reads on.
    """
    if sys.platform == "linux" and (client := transport.get_extra_info("socket")):
        info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
        return int.from_bytes(info[_BYTES_ACKED], sys.byteorder)
    return transport.get_write_buffer_size()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
