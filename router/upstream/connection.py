"""Speaks HTTP/1.1 on one socket to an engine.

The router has its own client so that a streamed token can go from this socket's callback straight
to the client's socket, without waking a task.
"""

import asyncio
import time
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from typing import cast

import aiohttp
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from multidict import CIMultiDict, CIMultiDictProxy

from ..media.skeleton import Piece
from .errors import Died, describe

_IDLE_FOR = 4  # seconds that an idle connection is kept; vLLM would close it after 5
_JOINED_TO_HEAD = 16 * 1024  # a body up to this size is sent in one write with its headers
_WRITE_STEP = 2**20 + 2**16  # bytes written in one turn of the loop: a megabyte and its headers
_LONGEST_HEAD = 256 * 1024  # the most bytes in a row that are not body, such as headers
_READ_AHEAD = 64 * 1024

# Takes a piece of a body, and returns whether it is too full to be given more.
Sink = Callable[[bytes], bool]


class Reply:
    """One reply, for one reader. The connection stops reading while the reader is behind.

    Each coroutine raises the error that ended the reply, if one did.
    """

    headers: CIMultiDictProxy[str]

    def __init__(self, connection: "EngineConnection") -> None:
        self.status = 0
        self.has_ended = False
        self.sink: Sink | None = None  # if set, it gets the body in place of `hold`
        self._connection = connection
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
        self.status = status
        self.headers = headers
        self._wake()

    def hold(self, piece: bytes) -> bool:
        self._held += piece
        self._wake()
        return len(self._held) >= _READ_AHEAD

    def on_pause(self) -> None:
        self.is_paused = True
        self._wake()

    def on_end(self, error: Exception | None = None) -> None:
        self.has_ended = True
        self._error = error
        self._wake()

    def _take(self) -> bytes:
        held = self._held
        self._held = b""
        return held

    def _next_change(self) -> asyncio.Future[None]:
        if self.is_paused:
            self.is_paused = False
            self._connection.resume_reading()
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _raise_error(self) -> None:
        if self._error:
            # Raise a copy, or the traceback would keep the request's body alive in a cycle.
            raise copy(self._error).with_traceback(self._error.__traceback__)


class _PastTheEnd(Exception):
    """Stops the parser at bytes that follow a whole reply."""


class EngineConnection(asyncio.Protocol):
    """Carries one request at a time. It closes itself when idle, or when the engine is silent.

    Resetting a timer for each token is costly, so one timer fires and checks the last activity.
    """

    _transport: asyncio.Transport
    _parser: HttpResponseParser

    def __init__(self, on_close: Callable[["EngineConnection"], None]) -> None:
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()

        self._reply: Reply | None = None  # the reply that is still arriving
        self._wants_head_only = False
        self._headers: CIMultiDict[str] = CIMultiDict()
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # the parser's callback, cheaper than a method
        self._gunzip: Callable[[bytes], bytes] | None = None
        self._since_body = 0
        self._is_whole = False
        self._may_be_reused = True

        self._unsent: deque[Piece] | None = None
        self._is_writing_paused = False
        self._is_reading_paused = False

        self._timeout: float = _IDLE_FOR
        self._active_at = time.monotonic()
        self._timer_due = self._active_at
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_busy(self) -> bool:
        """Whether more of a reply is to come."""
        return self._reply is not None

    @property
    def is_reusable(self) -> bool:
        return (
            self._may_be_reused
            and not (self._reply or self._unsent or self._is_reading_paused)
            and not (self._transport.is_closing() or self._transport.get_write_buffer_size())
        )

    def send(self, head: bytes, body: Sequence[Piece], timeout: float) -> Reply:
        """Starts sending. The reply may begin early, and fails if silent for `timeout`."""
        reply = Reply(self)
        self._reply = reply
        if self._transport.is_closing():
            self._fail(Died("it closed the connection"))
            return reply
        self._wants_head_only = head.startswith(b"HEAD ")
        self._is_whole = False
        self._since_body = 0
        self._timeout = timeout
        self._active_at = time.monotonic()
        if self._active_at + timeout < self._timer_due:
            self._set_timer(timeout)
        if sum(map(len, body)) <= _JOINED_TO_HEAD:
            self._transport.write(b"".join((head, *body)))
        else:
            self._write_step(deque((head, *body)))
        return reply

    def begin_idle(self) -> None:
        """Begins the wait for another request."""
        self._timeout = _IDLE_FOR
        self._active_at = time.monotonic()

    def abort(self) -> None:
        """Closes at once. A plain close would first wait to send the rest of the body."""
        self._fail(Died("the router closed the connection"))

    def restart_timeout(self) -> None:
        self._active_at = time.monotonic()

    def time_out(self) -> None:
        self._fail(aiohttp.SocketTimeoutError("the engine went silent"))

    def resume_reading(self) -> None:
        self._is_reading_paused = False
        self._active_at = time.monotonic()
        self._transport.resume_reading()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(  # harmless here, since every reply is framed anew
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._set_timer(_IDLE_FOR)

    def data_received(self, data: bytes) -> None:
        if (reply := self._reply) is None:
            self.abort()
            return
        self._active_at = time.monotonic()
        try:
            self._parser.feed_data(data)
            is_malformed = False
        except (HttpParserError, HttpParserUpgrade):
            is_malformed = True
            self._may_be_reused = False

        is_full = False
        if self._pieces and reply.status:
            piece = b"".join(self._pieces)
            self._pieces.clear()
            self._since_body = 0
            try:
                if self._gunzip:
                    piece = self._gunzip(piece)
                is_full = (reply.sink or reply.hold)(piece)
            except zlib.error:
                self._fail(Died("its stream is not valid gzip"))
                return
            except Exception as error:  # a bug in the sink must not be blamed on the engine
                self._fail(error)
                return
        else:
            self._since_body += len(data)

        if self._is_whole:
            self._reply = None
            reply.on_end()
        elif is_malformed:
            self._fail(Died("its reply is not valid HTTP"))
        elif self._since_body > _LONGEST_HEAD:
            self._fail(Died("its reply's headers are too long"))
        elif is_full:
            self._is_reading_paused = True
            self._transport.pause_reading()
            reply.on_pause()

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        self._active_at = time.monotonic()
        self._send_later(self._unsent)

    def connection_lost(self, exc: Exception | None) -> None:
        reply = self._reply
        self._reply = None
        self._unsent = None
        if reply and reply.status and not exc and _ends_with_connection(reply.headers):
            reply.on_end()
        elif reply:
            reply.on_end(Died(describe(exc) if exc else "it closed the connection"))
        if self._timer:
            self._timer.cancel()
            del self._parser  # breaks the cycle between the parser and this object
        self._on_close(self)

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self._is_whole:
            raise _PastTheEnd
        self._headers = CIMultiDict()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._reply and not self._reply.status:  # a later header is a trailer, and is ignored
            self._headers.add(name.decode(), value.rstrip().decode(errors="surrogateescape"))

    def on_headers_complete(self) -> None:
        if self._reply and (status := self._parser.get_status_code()) >= 200:
            self._may_be_reused = self._parser.should_keep_alive()
            self._gunzip = _take_over_gzip(self._headers)
            self._reply.on_head(status, CIMultiDictProxy(self._headers))
            if self._wants_head_only:  # the parser cannot be told to expect no body
                self._is_whole = True
                raise _PastTheEnd

    def on_message_complete(self) -> None:
        self._is_whole = bool(self._reply and self._reply.status)  # a 1xx is not the reply

    def _send_later(self, rest: deque[Piece] | None) -> None:
        """Schedules the next write. One write a turn keeps a large body from stalling the loop."""
        self._unsent = rest or None
        if rest and not self._is_writing_paused:
            self._loop.call_soon(self._send_step)

    def _send_step(self) -> None:
        if (rest := self._unsent) and not (self._is_writing_paused or self._transport.is_closing()):
            self._active_at = time.monotonic()
            self._write_step(rest)

    def _write_step(self, rest: deque[Piece]) -> None:
        step = []
        room = _WRITE_STEP
        while rest and room:
            view = memoryview(rest.popleft())
            if len(view) > room:
                rest.appendleft(view[room:])
            step.append(view[:room])
            room -= len(step[-1])
        self._transport.writelines(step)
        self._send_later(rest)

    def _set_timer(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due = time.monotonic() + delay
        self._timer = self._loop.call_later(delay, self._check_silence)

    def _check_silence(self) -> None:
        silence = 0 if self._is_reading_paused else time.monotonic() - self._active_at
        if silence < self._timeout:
            self._set_timer(min(self._timeout - silence, _IDLE_FOR))
        else:
            self.time_out()

    def _fail(self, error: Exception) -> None:
        reply = self._reply
        self._reply = None
        self._unsent = None
        if reply:
            reply.on_end(error)
        self._transport.abort()


def _take_over_gzip(headers: CIMultiDict[str]) -> Callable[[bytes], bytes] | None:
    """Makes a gzipped stream of events a plain one, since the router must read and add to it."""
    is_gzipped = headers.get("content-encoding") == "gzip"
    if not (is_gzipped and headers.get("content-type", "").startswith("text/event-stream")):
        return None
    del headers["content-encoding"]
    headers.popall("content-length", None)
    return zlib.decompressobj(wbits=16 + zlib.MAX_WBITS).decompress


def _ends_with_connection(headers: CIMultiDictProxy[str]) -> bool:
    codings = ",".join(headers.getall("transfer-encoding", ()))
    return "content-length" not in headers and "chunked" not in codings.lower()
