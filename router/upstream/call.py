"""Sends a request to one engine, and reads enough of the reply to tell whether it failed."""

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

# A reused connection that breaks within this many seconds was probably closed while idle.
_STALE_WITHIN = 1.0
_HELD_BACK = 2**20  # the most bytes of a reply that are read before any is relayed
_LONGEST_FETCH = 16 * 2**20
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# A request can be retried until a byte is relayed, so `true_status` holds back events with no
# output. An abort comes right after the first event, if at all, so a second is long enough.
_LONGEST_HOLD = 1.0
_LONGEST_HOLD_OF_COMMENTS = 25.0  # seconds; few proxies cut a silent connection sooner


class Upstream(Protocol):
    """Where a call goes, and what it must carry there."""

    @property
    def endpoint(self) -> Endpoint: ...

    @property
    def base_path(self) -> str: ...

    @property
    def headers(self) -> dict[str, str]:
        """Headers that replace the client's own. An empty value removes that header."""


@dataclass(slots=True)
class Outgoing:
    """A request for an engine. `at_most_once` marks one that must never be delivered twice."""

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
    headers_at: float  # when they arrived
    content: Reply
    start: bytes
    events: int = 0  # how many events have been relayed, if the reply is a stream
    pieces = 0  # how many pieces have been relayed, if it is not
    opening_events = 0  # the events that came before the model had produced anything
    failure: int | None = None  # the status meant by an error event in the stream, if any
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

    def forget_body(self) -> None:
        """Frees the request's body. The connection keeps whatever it has yet to send."""
        self._outgoing.body = ()

    def close_if_ended(self) -> None:
        """Releases the connection if the whole reply has arrived. The reply can still be read."""
        if self._connection and not self._connection.is_busy:
            self.close()

    def close(self) -> None:
        self.forget_body()
        connection = self._connection
        self._connection = None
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
        """Sends the request and reads `start`. Raises Unreachable, Died or SocketTimeoutError."""
        await self._reach()
        self.headers_at = time.monotonic()
        reply = self.content
        self.status = reply.status
        self.headers = reply.headers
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
        """Ends the call as if the engine had been silent for too long."""
        self._has_timed_out = True
        if self._connection:
            self._connection.time_out()

    async def _reach(self) -> None:
        """Sends the request on a pooled or new connection, and waits for the reply's headers."""
        head = _head(self._outgoing, self._engine) + self._outgoing.prefix
        was_dropped = False
        while True:
            may_reuse = not (self._outgoing.at_most_once or was_dropped)
            if may_reuse and (pooled := self._pool.reuse(self._endpoint)):
                sent = time.monotonic()
                try:
                    return await self._send(pooled, head).read_head()
                except Died:
                    if time.monotonic() - sent > _STALE_WITHIN:
                        raise
                    was_dropped = True  # it may have closed while idle, so try a new one
            try:
                fresh = await self._pool.connect(self._endpoint)
            except Shortage:
                await self._wait_for_room()
            except (OSError, UnicodeError) as error:  # a host name like `a..b` is a UnicodeError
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
    """A call with a deadline, which restarts after each wait for this host to free a socket."""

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
    """Makes a request of the router's own. Raises Unreachable, Died or TimeoutError."""
    outgoing = Outgoing(method, path, headers or CIMultiDict(), at_most_once=method == "POST")
    if body:
        outgoing.body = (body,)
        outgoing.headers["Content-Type"] = "application/json"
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


async def true_status(call: Call, *, is_kept_alive: bool = True, until_output: bool = False) -> int:
    """Returns the status that the reply really means, such as 503 for a 200 that was aborted.

    It may add to `call.start`, and raises as `call.begin` does. If the router itself keeps the
    client's connection alive (`is_kept_alive`), an engine's comments are held back indefinitely.
    With `until_output`, so are the events that come before any output.
    """
    if "content-encoding" in call.headers:
        return call.status
    if call.status != OK:
        return status_of_refusal(call.status, call.start)
    if not call.has_events:
        return status_of_answer(call.start)
    splitter = EventSplitter()
    return status_of_events(splitter.feed(call.start)) or await _hold(
        call, splitter, is_kept_alive, until_output
    )


async def _hold(
    call: Call, splitter: EventSplitter, is_kept_alive: bool, until_output: bool
) -> int:
    loop = asyncio.get_running_loop()
    has_events = False
    try:
        async with asyncio.timeout(None if is_kept_alive else _LONGEST_HOLD_OF_COMMENTS) as hold:
            while len(call.start) < _HELD_BACK:
                if not (has_events or until_output) and b"data:" in call.start:
                    has_events = True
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
