"""A client's socket. It reports what arrived and how that ended, and judges nothing."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import cast

import httptools

from .questions import Habit, Question

KEY = "chaos"  # of a named client, since only such a one may ask for a high priority
HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    b"Authorization: Bearer " + KEY.encode() + b"\r\n"
    b"x-request-id: %d\r\nx-limpet-priority: %b\r\nContent-Length: %d\r\n\r\n"
)
SLOW_FOR = 3.0  # seconds of slow reading, before the rest is read at once
_SLOW_BYTES_PER_SECOND, _SLOW_BUFFER = 400_000, 64 * 1024


class Ending(Enum):
    """Why no more of a reply is awaited."""

    COMPLETE = auto()
    CLOSED = auto()
    NOT_HTTP = auto()
    HUNG_UP = auto()
    TIMED_OUT = auto()


@dataclass(slots=True)
class Reply:
    """All that came back for one request."""

    ending: Ending = Ending.COMPLETE
    has_begun: bool = False
    status: int = 0
    request_id: bytes | None = None
    parts: list[bytes] = field(default_factory=list)


class Connection(asyncio.Protocol):
    """Carries one request at a time, and calls `on_stray` with bytes that none was waiting for."""

    def __init__(self, on_stray: Callable[[], None]) -> None:
        self.requests = self.port = 0
        self.is_doomed = False  # the worker that has it was killed
        self._on_stray = on_stray
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._reply = Reply()
        self._habit = Habit.NONE
        self._slow_until = 0.0
        self._ended: asyncio.Future[None] | None = None

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def close(self) -> None:
        self._transport.abort()

    async def exchange(self, question: Question, timeout: float) -> Reply:
        self.requests += 1
        self._reply, self._habit = reply, habit = Reply(), question.habit
        self._ended = ended = self._loop.create_future()
        body = question.body
        head = HEAD % (question.script.number, question.priority, len(body))
        if habit is Habit.READS_SLOWLY:
            self._slow_until = self._loop.time() + SLOW_FOR
            own = self._transport.get_extra_info("socket")
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SLOW_BUFFER)
        if self.is_open:
            sent = body[: len(body) // 2] if habit is Habit.LEAVES_MID_UPLOAD else body
            self._transport.write(head + sent)
        else:
            self._end(Ending.CLOSED)
        if habit is Habit.LEAVES_MID_UPLOAD or habit is Habit.LEAVES_ONCE_SENT:
            timer = self._loop.call_later(0.005, self._end, Ending.HUNG_UP)
        else:
            timer = self._loop.call_later(timeout, self._end, Ending.TIMED_OUT)
        try:
            await ended
        finally:
            timer.cancel()
        return reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.port = transport.get_extra_info("sockname")[1]

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            if not self._ended:
                self._on_stray()
            self._end(Ending.NOT_HTTP)
        if self._habit is Habit.LEAVES_MID_ANSWER:
            self._end(Ending.HUNG_UP)
        elif self._habit is Habit.READS_SLOWLY and self._loop.time() < self._slow_until:
            self._transport.pause_reading()
            self._loop.call_later(len(data) / _SLOW_BYTES_PER_SECOND, self._read_on)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(Ending.CLOSED)

    def on_message_begin(self) -> None:
        if not self._ended:
            self._reply = Reply()
            self._on_stray()
        self._reply.has_begun = True

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-request-id":
            self._reply.request_id = value

    def on_headers_complete(self) -> None:
        self._reply.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._reply.parts.append(body)

    def on_message_complete(self) -> None:
        self._end(Ending.COMPLETE)
        if not self._parser.should_keep_alive():
            self.close()

    def _read_on(self) -> None:
        if self.is_open:
            self._transport.resume_reading()

    def _end(self, ending: Ending) -> None:
        ended, self._ended, self._habit = self._ended, None, Habit.NONE
        if ended and not ended.cancelled():
            self._reply.ending = ending
            ended.set_result(None)
        if ending is not Ending.COMPLETE:
            self.close()
