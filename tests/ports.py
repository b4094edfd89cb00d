"""Loopback ports that no other test can be given meanwhile."""

import socket
import sys
from collections import deque

_MOST_RESERVED = 64  # more than any one test uses
_reserved = deque()


def free_port():
    """A port that refuses connections until a server is told to listen on it.

    One that is picked and let go may be handed to the other test process, whose server would then
    answer in place of ours. So a socket stays bound to it, without listening. Linux then gives the
    port to nobody who asks for any port, but lets a server with SO_REUSEADDR take it by number.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    _reserved.append(holder)
    if len(_reserved) > _MOST_RESERVED or sys.platform != "linux":
        _reserved.popleft().close()
    return port
