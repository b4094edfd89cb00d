"""Sends a request to one engine, and tells apart the ways in which that can fail."""

import asyncio
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from aiohttp import SocketTimeoutError
from multidict import CIMultiDict, CIMultiDictProxy

from ..dialects.answers import BUSY, OK, status_of_answer, status_of_events, status_of_refusal
from ..http.sse import EventSplitter
from ..media.skeleton import Piece
from .connection import EngineConnection, Reply
from .errors import Died, Shortage, Unreachable, describe
from .pool import ConnectionPool, Endpoint

_STALE_WITHIN = 1.0
_HELD_BACK = 2**20
_LONGEST_FETCH = 16 * 2**20
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Upstream(Protocol):
    """Where a call goes, and what it must carry there."""

    @property
    def endpoint(self) -> Endpoint: ...

    @property
    def base_path(self) -> str: ...

    @property
    def headers(self) -> dict[str, str]:
        """In place of the client's own."""


@dataclass(slots=True)
class Outgoing:
    """A request for an engine. With `at_most_once`, a second copy could do harm."""

    method: str
    target: str
    headers: CIMultiDict[str]
    body: Sequence[Piece] = ()
    at_most_once: bool = False
    prefix: bytes = b""  # what goes before `body` on the current attempt

    @property
    def size(self) -> int:
        return len(self.prefix) + sum(map(len, self.body))


class Call:
    """One attempt at a request. Leaving its `with` block gives back or closes the connection.

    After `begin`, the reply's `start` has been read, and the rest is in `content`.
    """

    status: int
    headers: CIMultiDictProxy[str]
    content: Reply
    start: bytes
    events: int = 0  # how many its reader has relayed, if the reply is a stream
    pieces = 0  # the same, of a reply that has no events
    opening_events = 0  # the events that came before the model had produced anything
    failure: int | None = None  # the status that an error event among them stands for
    saw_last_event = False

    def __init__(
        self, pool: ConnectionPool, engine: Upstream, outgoing: Outgoing, timeout: float
    ) -> None:
        self._pool = pool
        self._engine = engine
        self._endpoint = engine.endpoint
        self._outgoing = outgoing
        self._timeout = timeout
        self._connection: EngineConnection | None = None
        self._has_timed_out = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close_if_ended(self) -> None:
        """What has been read of the reply stays."""
        if self._connection and not self._connection.is_busy:
            self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection and connection.is_reusable:
            self._pool.keep(self._endpoint, connection)
        elif connection:
            connection.abort()

    @property
    def has_events(self) -> bool:
        """Whether the reply is server-sent events that the router can read."""
        is_events = self.headers.get("content-type", "").startswith("text/event-stream")
        return is_events and "content-encoding" not in self.headers

    async def begin(self) -> None:
        """Raises Unreachable, Died, or aiohttp's SocketTimeoutError."""
        await self._reach()
        reply = self.content
        self.status, self.headers = reply.status, reply.headers
        # Until its first byte is relayed, a request can still move to another engine.
        is_short = int(reply.headers.get("content-length", _HELD_BACK)) < _HELD_BACK
        self.start = await (reply.read() if is_short and not reply.has_ended else reply.readany())

    async def extend(self) -> bytes:
        """Adds the reply's next bytes to `start`, and returns them. Raises as `begin` does."""
        more = await self.content.readany()
        self.start += more
        return more

    def restart_timeout(self) -> None:
        if self._connection:
            self._connection.restart_timeout()

    def time_out(self) -> None:
        """Ends it as if the engine had been silent for too long."""
        self._has_timed_out = True
        if self._connection:
            self._connection.time_out()

    async def _reach(self) -> None:
        """Returns once the reply's head is in."""
        head, was_dropped = _head(self._outgoing, self._engine) + self._outgoing.prefix, False
        while True:
            may_reuse = not (self._outgoing.at_most_once or was_dropped)
            if may_reuse and (pooled := self._pool.reuse(self._endpoint)):
                sent = time.monotonic()
                try:
                    return await self._send(pooled, head).read_head()
                except Died:
                    if time.monotonic() - sent > _STALE_WITHIN:
                        raise
                    was_dropped = True  # as if an idle connection closed just as it was reused
            try:
                fresh = await self._pool.connect(self._endpoint)
            except Shortage:
                await self._wait_for_room()
            except (OSError, UnicodeError) as error:  # the second, for a host name such as `a..b`
                # An engine that dropped this request and then refuses connections died serving it.
                raise (Died if was_dropped else Unreachable)(describe(error)) from None
            else:
                return await self._send(fresh, head).read_head()

    def _send(self, connection: EngineConnection, head: bytes) -> Reply:
        self._connection = connection
        if self._has_timed_out:  # while it was connecting
            connection.abort()
            raise SocketTimeoutError
        self.content = connection.send(head, self._outgoing.body, self._timeout)
        return self.content

    async def _wait_for_room(self) -> None:
        await self._pool.wait_for_room()


class _OwnCall(Call):
    """A call with a deadline, which starts anew after each wait that is not the engine's fault."""

    deadline: asyncio.Timeout

    async def _wait_for_room(self) -> None:
        self.deadline.reschedule(None)
        await super()._wait_for_room()
        self.deadline.reschedule(asyncio.get_running_loop().time() + self._timeout)


async def fetch(
    pool: ConnectionPool,
    engine: Upstream,
    path: str,
    timeout: float,
    headers: CIMultiDict[str] | None = None,
    method: str = "GET",
    body: bytes = b"",
) -> tuple[int, bytes]:
    """The router's own request, whose body is JSON. Raises Unreachable, Died or TimeoutError."""
    outgoing = Outgoing(method, path, headers or CIMultiDict(), at_most_once=method == "POST")
    if body:
        outgoing.body, outgoing.headers["Content-Type"] = (body,), "application/json"
    with _OwnCall(pool, engine, outgoing, timeout) as call:
        async with asyncio.timeout(timeout) as call.deadline:
            await call.begin()
            reply = bytearray(call.start)
            while len(reply) < _LONGEST_FETCH and (piece := await call.content.readany()):
                reply += piece
            return call.status, bytes(reply)


def _head(outgoing: Outgoing, engine: Upstream) -> bytes:
    headers = outgoing.headers.copy()
    for name, value in engine.headers.items():
        if value:
            headers[name] = value
        else:
            headers.popall(name, None)
    if (size := outgoing.size) or outgoing.method != "GET":
        headers["Content-Length"] = str(size)
    request_line = f"{outgoing.method} {engine.base_path}{outgoing.target} HTTP/1.1"
    lines = [request_line, *map(": ".join, headers.items()), "", ""]
    text = "".join(lines)
    if not text.isprintable() and _CONTROL_CHARACTER.search(text):  # the first test is quicker
        raise ValueError("a control character in a request's head could start a header of its own")
    return "\r\n".join(lines).encode(errors="surrogateescape")  # as aiohttp decoded the client's


# Part: Reads as much of a reply as it takes to know whether the engine is really answering.
# A request can move until a byte is relayed, so what has no output is held back. An abort follows
# the event that names the role at once, if at all, so a slow first token need not be waited for.
# Comments are there to keep proxies from timing out, which few do within half a minute.
_LONGEST_HOLD, _LONGEST_HOLD_OF_COMMENTS, _MOST_HELD = 1.0, 25.0, 2**20


async def true_status(call: Call, *, is_kept_alive: bool = True) -> int:
    """The reply's status, or the one that it stands for.

    It may add to `call.start`, and raises as `call.begin` does. An engine's comments are held back
    for any length of time, unless nothing else keeps the client's connection alive.
    """
    if "content-encoding" in call.headers:
        return call.status
    if call.status != OK:
        return status_of_refusal(call.status, call.start)
    if not call.has_events:
        return status_of_answer(call.start)
    splitter = EventSplitter()
    return status_of_events(splitter.feed(call.start)) or await _hold(call, splitter, is_kept_alive)


async def _hold(call: Call, splitter: EventSplitter, is_kept_alive: bool) -> int:
    loop, has_events = asyncio.get_running_loop(), False
    try:
        async with asyncio.timeout(None if is_kept_alive else _LONGEST_HOLD_OF_COMMENTS) as hold:
            while len(call.start) < _MOST_HELD:
                if not has_events and (has_events := b"data:" in call.start):
                    hold.reschedule(loop.time() + _LONGEST_HOLD)
                if not (more := await call.extend()):
                    # A paused vLLM ends a Responses stream after its opening events.
                    return BUSY if b"response.created" in call.start else OK
                if status := status_of_events(splitter.feed(more)):
                    return status
    except TimeoutError:
        if not hold.expired():
            raise
    call.opening_events = call.start.count(b"data:")
    return OK
