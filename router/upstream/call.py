"""Sends a request to one engine, and tells apart the ways in which that can fail."""

import asyncio
import os
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, Self

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, RawResponseMessage, StreamWriter
from multidict import CIMultiDict, CIMultiDictProxy

from ..media.skeleton import Buffer
from .pool import Endpoint, Pool

BROKEN = (aiohttp.ClientError, HttpProcessingError, ConnectionError)

_STALE_WITHIN = 1.0
_WITH_THE_HEADERS, _WRITE_STEP = 16 * 1024, 2**20
_READ_AHEAD = 64 * 1024
_HELD_BACK = 2**20
_LONGEST_FETCH = 16 * 2**20


class Unreachable(Exception):
    """No connection was made, so the engine never saw the request."""


class Died(Exception):
    """The engine had the request, and hung up before any of the reply could be relayed."""


class Upstream(Protocol):
    """Where a call goes, and what it must carry there."""

    endpoint: Endpoint
    base_path: str
    headers: dict[str, str]  # in place of the client's own


@dataclass(slots=True)
class Outgoing:
    """A request for an engine. With `at_most_once`, a second copy could do harm."""

    method: str
    target: str
    headers: CIMultiDict[str]
    body: Buffer = b""
    at_most_once: bool = False


def describe(error: BaseException) -> str:
    """An error's own text may hold a URL with its password, or part of a reply."""
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({getattr(error, 'verify_message', None) or type(error).__name__})"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return "its host name is not valid" if isinstance(error, UnicodeError) else type(error).__name__


class Call:
    """One attempt at a request. Leaving its `with` block gives back or closes the connection.

    After `begin`, the reply's `start` has been read, and the rest is in `content`.
    """

    status: int
    headers: CIMultiDictProxy[str]
    content: aiohttp.StreamReader
    start: bytes
    end: bytes = b""  # the reply's last pieces, where its reader cares to keep them
    events: int = 0  # how many that reader has relayed, if the reply is a stream

    def __init__(self, pool: Pool, engine: Upstream, outgoing: Outgoing, timeout: float) -> None:
        self._pool = pool
        self._engine = engine
        self._outgoing = outgoing
        self._timeout = timeout
        self._connection: ResponseHandler | None = None
        self._upload: asyncio.Task[None] | None = None
        self._is_sent = self._is_answered = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        connection, is_done = self._connection, self._is_sent and self._is_answered
        if connection is not None and is_done and not connection.should_close:
            self._pool.keep(self._engine.endpoint, connection)
        else:
            self._abort()

    async def begin(self) -> None:
        """Raises Unreachable, Died, or aiohttp's SocketTimeoutError."""
        try:
            head = await self._reach()
            self.status, self.headers = head.code, head.headers
            # Until its first byte is relayed, a request can still move to another engine.
            is_short = int(head.headers.get("content-length", _HELD_BACK)) < _HELD_BACK
            self.start = await (self.content.read() if is_short else self.content.readany())
        except aiohttp.SocketTimeoutError:
            raise
        except BROKEN as error:
            raise Died(describe(error)) from None
        self._is_answered = True

    async def extend(self) -> bytes:
        """Adds the reply's next bytes to `start`, and returns them. Raises as `begin` does."""
        try:
            more = await self.content.readany()
        except aiohttp.SocketTimeoutError:
            raise
        except BROKEN as error:
            raise Died(describe(error)) from None
        self.start += more
        return more

    async def _reach(self) -> RawResponseMessage:
        endpoint, began = self._engine.endpoint, time.monotonic()
        pooled = None if self._outgoing.at_most_once else self._pool.reuse(endpoint)
        if pooled is not None:
            try:
                return await self._ask(pooled)
            except BROKEN as error:
                if isinstance(error, TimeoutError) or time.monotonic() - began > _STALE_WITHIN:
                    raise
                self._abort()  # it looks like an idle connection that closed as it was reused
        try:
            fresh = await self._pool.connect(endpoint)
        except (OSError, UnicodeError) as error:  # the second, for a host name such as `a..b`
            # An engine that dropped this request and then refuses connections died serving it.
            raise (Unreachable if pooled is None else Died)(describe(error)) from None
        return await self._ask(fresh)

    async def _ask(self, connection: ResponseHandler) -> RawResponseMessage:
        self._connection, self._is_sent = connection, False
        outgoing, engine = self._outgoing, self._engine
        connection.set_response_params(
            skip_payload=outgoing.method == "HEAD",
            read_until_eof=True,
            auto_decompress=False,
            read_timeout=self._timeout,
            read_bufsize=_READ_AHEAD,
        )
        headers = outgoing.headers.copy()
        headers.update(engine.headers)
        if outgoing.body or outgoing.method != "GET":
            headers["Content-Length"] = str(len(outgoing.body))
        writer = StreamWriter(connection, asyncio.get_running_loop())
        await writer.write_headers(
            f"{outgoing.method} {engine.base_path}{outgoing.target} HTTP/1.1", headers
        )
        connection.start_timeout()
        if len(outgoing.body) <= _WITH_THE_HEADERS:
            await writer.write_eof(bytes(outgoing.body))
            self._is_sent = True
        else:  # in a task, since an engine may answer before it has read the whole body
            self._upload = asyncio.create_task(self._send_body(connection, writer))
        while True:
            head, self.content = await connection.read()
            if head.code >= 200:
                return head

    async def _send_body(self, connection: ResponseHandler, writer: StreamWriter) -> None:
        body = memoryview(self._outgoing.body)
        with suppress(*BROKEN):  # the reader meets the same fault, and reports it
            await writer.write(body[:_WITH_THE_HEADERS])  # aiohttp copies the first piece
            for start in range(_WITH_THE_HEADERS, len(body), _WRITE_STEP):
                await writer.write(body[start : start + _WRITE_STEP])
                connection.start_timeout()
                if start + _WRITE_STEP < len(body):
                    await asyncio.sleep(0)  # or a fast reader would keep other requests waiting
            self._is_sent = not connection.writing_paused

    def _abort(self) -> None:
        if self._upload:
            self._upload.cancel()
        if self._connection is not None:
            self._connection.abort()  # a plain close would wait to send the rest of the body


async def fetch(
    pool: Pool,
    engine: Upstream,
    path: str,
    patience: float,
    headers: CIMultiDict[str] | None = None,
    method: str = "GET",
) -> tuple[int, bytes]:
    """The router's own request, with no body. Raises Unreachable, Died or TimeoutError."""
    async with asyncio.timeout(patience):
        with Call(pool, engine, Outgoing(method, path, headers or CIMultiDict()), patience) as call:
            await call.begin()
            body = bytearray(call.start)
            try:
                while len(body) < _LONGEST_FETCH and (chunk := await call.content.readany()):
                    body += chunk
            except BROKEN as error:
                raise Died(describe(error)) from None
            return call.status, bytes(body)
