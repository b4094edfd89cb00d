"""The router's listening socket, and its graceful end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from ipaddress import ip_address
from typing import Any, Self

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from yarl import URL

from ..config.settings import RouterSettings
from ..config.tls import towards_clients
from .connection import READ_AHEAD, ClientConnection, connection_of

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_BACKLOG = 8192
_IDLE_FOR = 620  # longer than the load balancers in front, so that they close first


def _is_not_a_bad_request(record: logging.LogRecord) -> bool:
    """aiohttp quotes a request that it cannot parse, which may hold a key or a prompt."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


log = logging.getLogger(__name__)
log.addFilter(_is_not_a_bad_request)


class Listener:
    """Accepts connections while its `async with` block lasts, and knows which requests are open."""

    url: str

    def __init__(
        self, handler: Handler, settings: RouterSettings, *, requires_key: bool = False
    ) -> None:
        self.is_draining = False
        self._handler = handler
        self._settings = settings
        self._requires_key = requires_key or bool(settings.api_key)
        self._requests: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        settings, tls = self._settings, towards_clients(self._settings)
        self._http = web.Server(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            read_bufsize=READ_AHEAD // 2,
            keepalive_timeout=_IDLE_FOR,
            # Most clients read a refusal only once they have sent the whole body, and would
            # see a reset in its place if the router closed first. Until then, it is discarded.
            lingering_time=settings.client_timeout,
            access_log=None,
            logger=log,
        )
        self._socket = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(self._http(), settings.client_timeout),
            settings.host,
            settings.port,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=settings.client_timeout if tls else None,
        )
        bound = [each.getsockname() for each in self._socket.sockets]
        scheme = "https" if tls else "http"
        self.url = str(URL.build(scheme=scheme, host=settings.host, port=bound[0][1]))
        if not (self._requires_key or all(ip_address(host).is_loopback for host, *_ in bound)):
            log.warning("%s has no --api-key, so anyone who can reach it can use it", self.url)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._socket.close()
        for connection in self._http.connections:
            if connection.transport:
                connection.transport.abort()
        await asyncio.sleep(0)
        await self._finish_requests()

    async def drain(self) -> None:
        """Goes on serving while the work in hand lasts, as a load balancer takes time to notice."""
        self.is_draining = True
        try:
            async with asyncio.timeout(self._settings.shutdown_grace):
                await self._finish_requests()
                self._socket.close()
                while self._requests:
                    await self._finish_requests()
                await self._flush()
        except TimeoutError:
            log.warning("The grace period ended with %d requests open", len(self._requests))

    async def _finish_requests(self) -> None:
        if self._requests:
            await asyncio.wait(self._requests)

    async def _flush(self) -> None:
        while any(connection.writing_paused for connection in self._http.connections):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if (
            task := asyncio.current_task()
        ):  # aiohttp's task for this request, which also writes the reply
            self._requests.add(task)
            task.add_done_callback(self._requests.discard)
        if request.transport is None:
            return web.Response()  # never sent: the client has left
        connection = connection_of(request)
        connection.begin_request()
        try:
            response = await self._handler(request)
        finally:
            connection.end_request()
        if self.is_draining:
            response.force_close()
        return response
