"""A port for a server that a benchmark starts."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserved_port() -> Iterator[int]:
    """While this lasts, the system gives the port to nobody who asks for a free one.

    A server that names it, and sets SO_REUSEADDR as servers do, can still listen on it.
    """
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # It never listens. The wildcard is for macOS, where the two addresses must differ.
        reservation.bind(("", 0))
        yield reservation.getsockname()[1]
