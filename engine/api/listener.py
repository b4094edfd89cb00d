"""Accepts as many clients as there are open files for. The rest wait in the listen backlog."""

import asyncio
import logging
import resource
import select
import socket
import sys
from contextlib import suppress
from typing import Self, cast

from aiohttp import web
from aiohttp.typedefs import Handler

from .admission import PLACES
from .connection import Connection, has_event
from .keys import PROBE_PATHS

logger = logging.getLogger(__name__)

_SPARE_FILES = PLACES + 128  # a download for each admitted request, and the process's own
_SWEEP_SECONDS = 1.0
_RETRY_SECONDS = 0.05
_DRAIN_SECONDS = 5.0


class Listener:
    """Owns a listening socket, and serves an application on it while its block lasts.

    It stands in for uvloop's own server, which hangs up on the backlog when files run out.
    """

    def __init__(self, runner: web.AppRunner, listening: socket.socket) -> None:
        self._runner = runner
        self._socket = listening
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        files = sys.maxsize if files == resource.RLIM_INFINITY else files
        self._capacity = max(files - _SPARE_FILES, files // 2)
        self._vacancies = asyncio.Semaphore(self._capacity)
        self._clients: dict[Connection, asyncio.Task[None]] = {}
        self._has_warned = False
        runner.app.middlewares.insert(0, _note_body)
        runner.app.on_response_prepare.append(self._close_if_crowded)

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        self._socket.setblocking(False)
        self._chores = [asyncio.create_task(self._accept()), asyncio.create_task(self._sweep())]
        return self

    async def __aexit__(self, *_: object) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.wait(self._chores)
        # `limpet up` holds this socket too, so closing it would leave it listening. This refuses
        # clients at once, and keeps other servers off the port.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        with suppress(OSError):  # macOS cannot shut down a listening socket
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        await self._runner.cleanup()

    async def drain(self) -> None:
        """Gives clients that are still sending a moment to get their refusal, and not a reset."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while self._is_receiving:  # noqa: ASYNC110
                    await asyncio.sleep(_RETRY_SECONDS)

    def hang_up(self) -> None:
        for connection in self._clients:
            connection.abort()

    @property
    def _is_crowded(self) -> bool:
        return 2 * len(self._clients) > self._capacity

    @property
    def _is_receiving(self) -> bool:
        has_backlog = has_event(self._socket, select.POLLIN)
        return has_backlog or any(connection.is_receiving for connection in self._clients)

    async def _accept(self) -> None:
        http = cast(web.Server, self._runner.server)
        while True:
            if self._vacancies.locked():
                self._warn(f"the open-file limit allows {self._capacity} at once")
            await self._vacancies.acquire()
            client, connection = await self._next_client(), Connection(http())
            self._clients[connection] = asyncio.create_task(self._serve(client, connection))

    async def _next_client(self) -> socket.socket:
        while True:
            try:
                # `sock_accept` alone would take one client for each turn of a busy loop.
                with suppress(BlockingIOError):
                    return self._socket.accept()[0]
                return (await asyncio.get_running_loop().sock_accept(self._socket))[0]
            except ConnectionError:
                pass  # It left while it waited.
            except OSError as error:
                self._warn(str(error.strerror))
                await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, client: socket.socket, connection: Connection) -> None:
        try:
            with suppress(OSError):
                await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client)
                await connection.closed.wait()
        finally:
            del self._clients[connection]
            self._vacancies.release()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for connection in self._clients:
                if connection.has_hung_up or (connection.is_mute and self._is_crowded):
                    connection.abort()

    async def _close_if_crowded(self, request: web.Request, response: web.StreamResponse) -> None:
        """Or idle clients would keep the backlog out. A probe stays, to get through a flood."""
        if self._is_crowded and request.path not in PROBE_PATHS:
            response.force_close()
            response.headers["Connection"] = "close"

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("New connections must wait: %s. See `ulimit -Hn`.", cause)


@web.middleware
async def _note_body(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.transport:
        cast(Connection, request.transport.get_protocol()).body = request.content
    return await handler(request)
