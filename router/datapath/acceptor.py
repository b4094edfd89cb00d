"""Takes new connections from the listen backlog, as many as there are open files for."""

import asyncio
import logging
import resource
import socket
import sys
from collections.abc import Callable, Coroutine
from contextlib import closing

log = logging.getLogger(__name__)

_BACKLOG = 8192
_BATCH = 1024
_OWN_FILES = 32  # the event loop, logs, config files and name lookups
_FILES_PER_ENGINE = 2  # a health check and a scrape
_FILES_PER_CLIENT = 3  # its socket, one to an engine, and a spooled body
_NEARLY_FULL_MARGIN = 4
_RETRY_AFTER = 0.1


async def listen(host: str, port: int) -> list[socket.socket]:
    """Returns listening sockets for every address of `host`. An `Acceptor` accepts from them."""
    if host == "::" and socket.has_dualstack_ipv6():  # asyncio's server would take only IPv6
        listening = socket.create_server(
            (host, port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
        )
        listening.setblocking(False)
        return [listening]
    loop = asyncio.get_running_loop()
    server = await loop.create_server(asyncio.Protocol, host, port, start_serving=False)
    with closing(server):
        sockets = [bound.dup() for bound in server.sockets]
    for listening in sockets:
        listening.listen(_BACKLOG)
    return sockets


class Acceptor:
    """Owns the listening sockets, and from `resume` on, runs `serve` in a task for each client.

    uvloop's own server has no limit, and accepts one connection at each turn of the loop. A busy
    loop turns only a few times a second, so new clients and health checks would starve.
    """

    def __init__(
        self,
        sockets: list[socket.socket],
        serve: Callable[[socket.socket], Coroutine[None, None, None]],
        count_engines: Callable[[], int],
    ) -> None:
        self.clients: set[asyncio.Task[None]] = set()
        self._serve = serve
        self._count_engines = count_engines
        self._loop = asyncio.get_running_loop()
        self._sockets = sockets.copy()
        self._capacity = 0
        self._is_paused = True
        self._has_warned = False

    @property
    def is_over_half_full(self) -> bool:
        return 2 * len(self.clients) > self._capacity

    @property
    def is_nearly_full(self) -> bool:
        return len(self.clients) > self._capacity - _NEARLY_FULL_MARGIN

    def close_if_none_wait(self) -> bool:
        """Accepts waiting clients, whom closing would reset. Returns whether it then closed."""
        if is_empty := all(self._accept(listening) for listening in self._sockets):
            self.close()
        return is_empty

    def close(self) -> None:
        self._pause()
        while self._sockets:
            self._sockets.pop().close()

    def _accept(self, listening: socket.socket) -> bool:
        """Returns whether it emptied the backlog."""
        self._capacity = _client_capacity(self._count_engines())
        for _ in range(_BATCH):
            if len(self.clients) >= self._capacity:
                self._hold_back(f"the open-file limit allows {self._capacity} at once")
                break
            try:
                client, _ = listening.accept()
            except BlockingIOError:
                return True
            except ConnectionError:  # it left while it waited
                continue
            except OSError as error:
                self._hold_back(str(error.strerror))
                self._loop.call_later(_RETRY_AFTER, self.resume)
                break
            self.clients.add(task := self._loop.create_task(self._serve(client)))
            task.add_done_callback(self._on_client_done)
        return False

    def _on_client_done(self, task: asyncio.Task[None]) -> None:
        self.clients.discard(task)
        self.resume()

    def _hold_back(self, cause: str) -> None:
        self._pause()
        if not self._has_warned:
            self._has_warned = True
            log.warning("New clients must wait (%s). Raise the limit: `ulimit -Hn`.", cause)

    def _pause(self) -> None:
        self._is_paused = True
        for listening in self._sockets:
            self._loop.remove_reader(listening)

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            for listening in self._sockets:
                self._loop.add_reader(listening, self._accept, listening)


def _client_capacity(engines: int) -> int:
    """How many clients the open-file limit allows at once, after the router's own files."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return sys.maxsize
    kept = min(_OWN_FILES + _FILES_PER_ENGINE * engines, files // 2)
    return (files - kept) // _FILES_PER_CLIENT
