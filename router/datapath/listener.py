"""Serves HTTP on the clients' connections, and closes them gracefully at shutdown."""

import asyncio
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, Self

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from ..config.settings import RouterSettings, listener_tls_context
from ..http.errors import Refusal
from .acceptor import Acceptor
from .connection import LONGEST_HEAD, READ_AHEAD, ClientConnection, connection_of

_IDLE_FOR = 620  # seconds; longer than load balancers keep a connection, so that they close first
_QUIET_FOR = 1.0  # seconds of silence after which a drain closes kept-alive connections
_POLL_INTERVAL = 0.02
_REFUSAL_TIMEOUT = 2  # seconds after the grace period, for clients to read their refusals


def _is_not_a_bad_request(record: logging.LogRecord) -> bool:
    """Filters out aiohttp's log of a broken request, which may quote a key or a prompt."""
    faults = HttpProcessingError, web.RequestPayloadError, Refusal
    return not (record.exc_info and isinstance(record.exc_info[1], faults))


log = logging.getLogger(__name__)
log.addFilter(_is_not_a_bad_request)


class Listener(ABC):
    """Accepts connections while its `async with` block lasts, and knows which requests are open."""

    def __init__(
        self,
        settings: RouterSettings,
        sockets: list[socket.socket],
        count_engines: Callable[[], int],
    ) -> None:
        self.is_draining = False
        self.is_out_of_grace = False
        self._settings = settings
        self._tls = listener_tls_context(settings)
        self._acceptor = Acceptor(sockets, self._serve, count_engines)
        self._connections: set[ClientConnection] = set()
        self._requests: dict[asyncio.Task[Any], ClientConnection] = {}

    @abstractmethod
    async def handle(self, request: web.BaseRequest) -> web.StreamResponse: ...

    async def __aenter__(self) -> Self:
        self._http = web.Server(
            self._handle,
            request_factory=partial(self._request_class(), loop=asyncio.get_running_loop()),
            handler_cancellation=True,
            auto_decompress=False,
            read_bufsize=READ_AHEAD // 2,
            max_line_size=LONGEST_HEAD,
            max_field_size=LONGEST_HEAD,
            keepalive_timeout=_IDLE_FOR,
            # Most clients read a refusal only once they have sent the whole body, and would
            # see a reset in its place if the router closed first. Until then, it is discarded.
            lingering_time=self._settings.client_timeout,
            access_log=None,
            logger=log,
        )
        self._acceptor.resume()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._acceptor.close()
        await asyncio.sleep(0)  # so that each socket just accepted has a transport to close it
        for client in self._acceptor.clients:
            client.cancel()
        await _finish(self._acceptor.clients)
        self._disconnect()
        await asyncio.sleep(0)
        await _finish(self._requests)

    @property
    def is_nearly_full(self) -> bool:
        """Whether the open-file limit leaves room for only a few more clients."""
        return self._acceptor.is_nearly_full

    @property
    def connections(self) -> int:
        return len(self._acceptor.clients)

    async def finish_requests(self) -> None:
        """Waits for the requests that are open now. From now on, no connection is kept alive."""
        self.is_draining = True
        await _finish(self._requests)

    async def wind_down(self) -> None:
        """Takes no more connections, and closes those that it has once they are quiet."""
        self.is_draining = True
        while not self._acceptor.close_if_none_wait():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL)
        await self._until_quiet()
        self._disconnect()  # at once, before another request can begin

    async def give_up(self) -> int:
        """Cancels each request, so that its handler can refuse it. Returns how many there were."""
        self.is_out_of_grace = True
        self._acceptor.close()
        clients = list(self._requests.values())
        for task in self._requests:
            task.cancel()
        # A client that is still uploading reads its refusal only once it has sent the rest.
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFUSAL_TIMEOUT):
                for connection in clients:
                    await connection.closed.wait()
        return len(clients)

    async def _until_quiet(self) -> None:
        """Waits for a quiet second, since a kept-alive client may be about to send a request."""
        now = asyncio.get_running_loop().time
        last_busy = now()
        seen = self._http.requests_count
        while (self._acceptor.clients or self._requests) and now() < last_busy + _QUIET_FOR:
            await asyncio.sleep(_POLL_INTERVAL)
            if self._is_busy() or seen != self._http.requests_count:
                last_busy = now()
                seen = self._http.requests_count

    def _is_busy(self) -> bool:
        return (
            bool(self._requests)
            or any(connection.is_in_head for connection in self._connections)
            or any(connection.writing_paused for connection in self._http.connections)
        )

    def _disconnect(self) -> None:
        for connection in self._http.connections:
            if connection.transport:
                connection.transport.abort()

    def _request_class(self) -> type[web.BaseRequest]:
        listener = self

        class Request(web.BaseRequest):
            """Decides on keep-alive as its reply's headers are written, so the client is told.

            Closing a connection unannounced would break a request on its way. So past half of the
            capacity none is kept alive, and idle ones never have to be closed to make room.
            """

            @property
            def keep_alive(self) -> bool:
                must_close = listener.is_draining or listener._acceptor.is_over_half_full
                return not must_close and super().keep_alive

        return Request

    async def _serve(self, client: socket.socket) -> None:
        timeout = self._settings.client_timeout
        connection = ClientConnection(self._http(), timeout)
        self._connections.add(connection)
        try:
            with suppress(OSError):  # the TLS handshake failed
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: connection,
                    client,
                    ssl=self._tls,
                    ssl_handshake_timeout=timeout if self._tls else None,
                )
                await connection.closed.wait()
        finally:
            self._connections.discard(connection)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        task = asyncio.current_task()  # aiohttp runs each request in a task of its own
        if task is None or request.transport is None:
            return web.Response()  # never sent: the client has left
        connection = connection_of(request)
        connection.begin_request()
        self._requests[task] = connection
        try:
            return await self.handle(request)
        finally:
            del self._requests[task]
            connection.end_request(is_read=request.content.is_eof())


async def _finish(tasks: Collection[asyncio.Task[Any]]) -> None:
    if tasks:
        await asyncio.wait(tasks)
