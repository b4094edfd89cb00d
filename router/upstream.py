"""Sends a request to one engine, and tells apart the ways in which that can fail."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakSet

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.client_proto import ResponseHandler
from aiohttp.http_writer import StreamWriter
from multidict import CIMultiDict

from .fleet import Engine
from .media.skeleton import Buffer

_IDLE_FOR = 4  # vLLM closes an idle connection after 5 s
_CONNECT_TIMEOUT = 10
_STALE_WITHIN = 1.0
_WITH_THE_HEADERS, _WRITE_STEP = 16 * 1024, 2**20
_HELD_BACK = 2**20
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Unreachable(Exception):
    """No connection was made, so the engine never saw the request."""


class Died(Exception):
    """The engine had the request, and hung up before any of the reply could be relayed."""


class _Stale(Exception):
    """A pooled connection closed just as it was reused."""


@dataclass(slots=True)
class Outgoing:
    method: str
    target: str
    headers: CIMultiDict[str]
    body: Buffer = b""
    at_most_once: bool = False


@dataclass(frozen=True, slots=True)
class Reply:
    """`start` has been read. The rest, if any, is in `http.content`."""

    http: aiohttp.ClientResponse
    start: bytes


def describe(error: BaseException) -> str:
    """An error's own text may hold a URL with its password, or part of a reply."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return type(error).__name__


def new_session(timeout: float | None = None, *, pooled: bool = True) -> aiohttp.ClientSession:
    """A client with none of the defaults that are wrong for a proxy."""
    reuse: dict[str, Any] = {"keepalive_timeout": _IDLE_FOR} if pooled else {"force_close": True}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=_watched_socket, **reuse),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT, sock_read=timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        auto_decompress=False,
        read_bufsize=64 * 1024,
    )


def _watched_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A machine that loses power closes nothing, so ask the kernel to notice."""
    watched = socket.socket(*address[:3])
    watched.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            watched.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return watched


class _Upload(aiohttp.Payload):
    """Writes a body without copying it, and notes which connection took it."""

    _autoclose = True

    def __init__(self, outgoing: Outgoing, used: WeakSet[ResponseHandler]) -> None:
        super().__init__(outgoing, content_type="")
        self._size = len(outgoing.body)
        self._used = used
        self.transport: asyncio.Transport | None = None
        self._reused_at: float | None = None

    @property
    def may_be_stale(self) -> bool:
        if self.transport is None:  # it was closed before a byte was written
            return True
        return self._reused_at is not None and time.monotonic() - self._reused_at < _STALE_WITHIN

    async def write(self, writer: AbstractStreamWriter) -> None:
        connection = cast(ResponseHandler, cast(StreamWriter, writer).protocol)
        self.transport = connection.transport
        self._reused_at = time.monotonic() if connection in self._used else None
        self._used.add(connection)
        body = memoryview(self._value.body)
        await writer.write(body[:_WITH_THE_HEADERS])  # aiohttp copies the first piece
        for start in range(_WITH_THE_HEADERS, len(body), _WRITE_STEP):
            connection.start_timeout()  # a hung engine may not even read
            await writer.write(body[start : start + _WRITE_STEP])

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("a body is never decoded")


class Upstream:
    def __init__(self, request_timeout: float) -> None:
        self._pooled = new_session(request_timeout)
        self._fresh = new_session(request_timeout, pooled=False)
        self._used: WeakSet[ResponseHandler] = WeakSet()

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()

    @asynccontextmanager
    async def send(self, engine: Engine, outgoing: Outgoing) -> AsyncIterator[Reply]:
        """Raises Unreachable, Died or TimeoutError before the block, and never after it began."""
        # Only the writing of a body shows whether a connection is new.
        may_pool = bool(outgoing.body) and not outgoing.at_most_once
        try:
            reply = await self._ask(self._pooled if may_pool else self._fresh, engine, outgoing)
        except _Stale:
            try:
                reply = await self._ask(self._fresh, engine, outgoing)
            except Unreachable as error:
                # So it was no idle connection that closed, but the engine, with this request.
                raise Died(str(error)) from None
        try:
            yield reply
        finally:
            reply.http.close()  # a connection whose reply is complete is already back in the pool

    async def _ask(
        self, session: aiohttp.ClientSession, engine: Engine, outgoing: Outgoing
    ) -> Reply:
        upload, http, is_answered = _Upload(outgoing, self._used), None, False
        try:
            http = await session.request(
                outgoing.method,
                engine.url(outgoing.target),
                headers=outgoing.headers,
                data=upload if outgoing.body else None,
                allow_redirects=False,
            )
            # Until its first byte is relayed, a request can still move to another engine.
            is_short = http.content_length is not None and http.content_length <= _HELD_BACK
            start = await (http.content.read() if is_short else http.content.readany())
            is_answered = True
            return Reply(http, start)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable(describe(error)) from None
        except aiohttp.SocketTimeoutError:
            raise
        except aiohttp.ClientError as error:
            if http is None and session is self._pooled and upload.may_be_stale:
                raise _Stale from None
            raise Died(describe(error)) from None
        finally:
            if http and not is_answered:
                http.close()
            # A plain close would wait to send the rest of the body, perhaps for ever.
            if upload.transport and upload.transport.is_closing():
                upload.transport.abort()
