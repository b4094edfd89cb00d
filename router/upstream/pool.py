"""Opens and reuses connections to engines, and copes when this host runs out of sockets."""

import asyncio
import errno
import logging
import socket
import ssl
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple

from .connection import EngineConnection
from .errors import Shortage, describe

_CONNECT_TIMEOUT = 10
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_RETRY_AFTER = 0.25  # seconds; the pool must poll, as it is not told when a client's socket closes
_WARN_EVERY = 60
_ENDPOINTS_REMEMBERED = 4096

log = logging.getLogger(__name__)


class Endpoint(NamedTuple):
    """What a connection is made to. With no `tls_name`, it is plain HTTP."""

    host: str
    port: int
    tls_name: str | None


@dataclass(slots=True)
class _Connections:
    """The connections to one endpoint. The idle ones are in the order of their last use."""

    open: set[EngineConnection] = field(default_factory=set)
    idle: dict[EngineConnection, None] = field(default_factory=dict)


class ConnectionPool:
    """Opens connections, and keeps the idle ones by endpoint until they close."""

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self._tls = tls
        self._reached: dict[Endpoint, _Connections] = {}
        self._waiters: OrderedDict[asyncio.Future[None], None] = OrderedDict()
        self._next_warning = 0.0
        self._last_shortage = -inf

    @property
    def is_short(self) -> bool:
        """Whether this host lacked the resources for a connection within the last second."""
        return time.monotonic() - self._last_shortage < 1

    def reuse(self, endpoint: Endpoint) -> EngineConnection | None:
        """Takes an idle connection, if any. It takes the newest, so that spare ones expire."""
        known = self._reached.get(endpoint)
        while known and known.idle:
            connection, _ = known.idle.popitem()
            if connection.is_reusable:
                return connection
            connection.abort()
        return None

    async def connect(self, endpoint: Endpoint) -> EngineConnection:
        """Raises OSError, which includes a timeout, or UnicodeError for a malformed host name.

        The OSError is a Shortage if the fault is this host's.
        """
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                transport, connection = await asyncio.get_running_loop().create_connection(
                    partial(EngineConnection, partial(self._on_close, endpoint)),
                    endpoint.host,
                    endpoint.port,
                    ssl=self._tls if endpoint.tls_name else None,
                    server_hostname=endpoint.tls_name,
                )
        except OSError as error:
            if shortage := self._shortage_behind(error, endpoint):
                self._make_room(shortage)
                raise Shortage(shortage.errno, describe(shortage)) from None
            raise
        if endpoint not in self._reached:
            self._forget_old_endpoints()
            self._reached[endpoint] = _Connections()
        if not transport.is_closing():
            self._reached[endpoint].open.add(connection)
            _keep_alive(transport.get_extra_info("socket"))
        return connection

    def keep(self, endpoint: Endpoint, connection: EngineConnection) -> None:
        connection.begin_idle()
        self._reached[endpoint].idle[connection] = None
        if self._waiters:
            self._wake_one()

    async def wait_for_room(self) -> None:
        """After a Shortage, returns when another try is worth making."""
        turn = asyncio.get_running_loop().create_future()
        self._waiters[turn] = None
        try:
            await asyncio.wait([turn], timeout=_RETRY_AFTER)
        finally:
            self._waiters.pop(turn, None)

    def close(self) -> None:
        """Closes the idle connections. Each of the others belongs to a call."""
        for known in self._reached.values():
            while known.idle:
                known.idle.popitem()[0].abort()

    def _shortage_behind(self, error: OSError, endpoint: Endpoint) -> OSError | None:
        if error.errno in _SHORTAGES:
            return error
        if error.errno == errno.EADDRNOTAVAIL:
            # This error means either that the ports have run out or that the address is unusable,
            # as with IPv6 turned off. If the endpoint was reached before, it must be the ports.
            return error if endpoint in self._reached else None
        # A lookup also fails if no file can be opened, so test for that.
        if isinstance(error, socket.gaierror):
            try:
                socket.socket().close()
            except OSError as shortage:
                return shortage
        return None

    def _make_room(self, shortage: OSError) -> None:
        self.close()
        now = time.monotonic()
        self._last_shortage = now
        if now >= self._next_warning:
            self._next_warning = now + _WARN_EVERY
            log.warning("Requests wait, since this host cannot connect: %s", describe(shortage))

    def _on_close(self, endpoint: Endpoint, connection: EngineConnection) -> None:
        if known := self._reached.get(endpoint):
            known.open.discard(connection)
            known.idle.pop(connection, None)
        if self._waiters:
            self._wake_one()

    def _wake_one(self) -> None:
        turn, _ = self._waiters.popitem(last=False)
        turn.set_result(None)

    def _forget_old_endpoints(self) -> None:
        if len(self._reached) >= _ENDPOINTS_REMEMBERED:
            self._reached = {each: known for each, known in self._reached.items() if known.open}


def _keep_alive(watched: socket.socket) -> None:
    """A machine that loses power closes nothing, so ask the kernel to notice."""
    watched.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            watched.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
