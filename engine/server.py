"""Runs one engine as a process: load, listen, and on a signal finish the work in hand."""

import asyncio
import ctypes
import logging
import platform
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import transformers
import uvloop

from .api.app import Api
from .api.listener import Listener
from .engine import Engine
from .errors import StartupError
from .model.loading import LoadedModel, load_model
from .settings import EngineSettings

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_MACOS_FILES = 10_240  # It reports no hard limit, but refuses more than this.
_M_ARENA_MAX = -8


def serve(settings: EngineSettings) -> None:
    """Serve until SIGTERM or SIGINT, and return once every accepted request is answered."""
    # Loading can take minutes, so learn first whether the port is to be had.
    _listen(settings).close()
    _load_and_serve(settings, partial(_listen, settings))


def serve_on(socket_fd: int, settings: EngineSettings) -> None:
    """Like `serve`, but on an inherited socket that is already bound."""
    _load_and_serve(settings, partial(_listen_on, socket_fd))


def _load_and_serve(settings: EngineSettings, listen: Callable[[], socket.socket]) -> None:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    _raise_open_file_limit()
    _share_one_heap()
    model = load_model(settings)
    with listen() as listening:
        uvloop.run(_serve(model, settings, listening))


async def _serve(model: LoadedModel, settings: EngineSettings, listening: socket.socket) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    engine = Engine(model, settings)
    api = Api(engine)
    try:
        async with Listener(api.runner(), listening) as listener:
            host, port = listening.getsockname()[:2]
            logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
            work: asyncio.Future[Any] = asyncio.create_task(_drain_on(stop, api, listener))
            await asyncio.wait([work, engine.crash], return_when=asyncio.FIRST_COMPLETED)
            if engine.crash.done():
                # Hanging up sends its requests to other engines. Exiting gets this one restarted.
                listener.hang_up()
                raise engine.crash.result()
            work.result()  # Raises if the drain failed, so that the exit status shows it.
    finally:
        await engine.close()


async def _drain_on(stop: asyncio.Event, api: Api, listener: Listener) -> None:
    await stop.wait()
    logger.info("Stopping once the requests in hand are answered")
    await api.drain()
    await listener.drain()


def _raise_open_file_limit() -> None:
    """Each request that waits has a socket, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, _MACOS_FILES) if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _share_one_heap() -> None:
    """A body passes through several threads, and glibc would keep its memory for each of them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _listen(settings: EngineSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    address, takes_both = (settings.host, settings.port), settings.host == "::"
    try:
        return socket.create_server(
            address,
            family=family,
            backlog=_BACKLOG,
            dualstack_ipv6=takes_both and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"cannot listen on {settings.host}:{settings.port}: {cause}") from error


def _listen_on(socket_fd: int) -> socket.socket:
    bound = socket.socket(fileno=socket_fd)
    # An earlier engine's connections linger on the port. Set any sooner, this would let another
    # server take the port while the model loads.
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.listen(_BACKLOG)
    return bound
