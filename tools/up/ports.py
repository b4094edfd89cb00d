"""Keeps an engine's port from other processes, from the moment it is picked until `up` exits.

A socket that is bound but not listening does that, and still refuses the router's connections while
the engine is away. SO_REUSEADDR decides how firmly. Without it, no other socket can have the port.
With it, the system gives the port to nobody who asks for a free one, but a server that names the
port can bind it.
"""

import asyncio
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

LOOPBACK = "127.0.0.1"

# Only Linux can make a socket stop listening and keep its port, as a restart needs.
CAN_HAND_OVER = sys.platform == "linux"


class Reservation:
    """One engine's port. With `hand_over`, the engine listens on this very socket.

    Otherwise the engine binds a socket of its own with SO_REUSEADDR, as vLLM does.
    """

    def __init__(self, *, hand_over: bool) -> None:
        # macOS lets two sockets share a port only if their addresses differ, so a socket that will
        # never listen takes the wildcard.
        self._socket = _bind_free_port(LOOPBACK) if hand_over else _bind("", 0)
        self.port: int = self._socket.getsockname()[1]
        self.descriptors = [self._socket.fileno()] if hand_over else []  # for the engine to inherit

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lets an engine have the port for one run of its process."""
        _allow_reuse(self._socket, not self.descriptors)
        try:
            yield
        finally:
            _allow_reuse(self._socket, False)
            # A killed engine leaves the socket listening, with nobody to answer.
            if self.descriptors and self._socket.getsockopt(
                socket.SOL_SOCKET, socket.SO_ACCEPTCONN
            ):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


class EnginePorts:
    """Names the engines, and keeps the same port for each name until `close`."""

    def __init__(self) -> None:
        self._reservations: dict[str, Reservation] = {}

    def reserve(self, number: int, *, hand_over: bool) -> tuple[str, Reservation]:
        """Returns the name and the port of the engine with this number."""
        name = f"engine-{number}"
        if name not in self._reservations:
            self._reservations[name] = Reservation(hand_over=hand_over)
        return name, self._reservations[name]

    def close(self) -> None:
        for reservation in self._reservations.values():
            reservation.close()


async def is_refused(port: int) -> bool:
    """Whether nothing listens there. A server that is only busy or frozen does not refuse."""
    try:
        _, writer = await asyncio.open_connection(LOOPBACK, port)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False


def _bind_free_port(host: str) -> socket.socket:
    """Binds twice: a socket that stops listening keeps only a port that it asked for by number."""
    with _bind(host, 0) as picker:
        _allow_reuse(picker, True)
        return _bind(host, picker.getsockname()[1], beside_another=True)


def _bind(host: str, port: int, *, beside_another: bool = False) -> socket.socket:
    bound = socket.socket()
    _allow_reuse(bound, beside_another)
    bound.bind((host, port))
    _allow_reuse(bound, False)
    return bound


def _allow_reuse(bound: socket.socket, is_allowed: bool) -> None:
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, is_allowed)
