"""Runs a router as the whole of a process, for `limpet route` and `limpet up`."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from limpet.router.admin.reloading import Follower
from limpet.router.config.settings import RouterSettings
from limpet.router.server import Router
from limpet.router.workers.process import tune_process
from limpet.tools.errors import CommandError

log = logging.getLogger(__name__)


def stop_signal() -> asyncio.Event:
    """Returns an event that Ctrl-C, SIGTERM or a closed terminal sets."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


@asynccontextmanager
async def running_router(
    settings: RouterSettings, *, await_all: bool = False, follower: Follower | None = None
) -> AsyncIterator[Router]:
    """Yields a router that is listening, and drains it when the block ends without an error."""
    tune_process()
    async with AsyncExitStack() as stack:
        try:
            router = Router(settings, await_all=await_all, follower=follower)
            await stack.enter_async_context(router)
        except (OSError, UnicodeError) as error:  # the second is for a host such as `a..b`
            where = f"{settings.host}:{settings.port}"
            cause = error.strerror if isinstance(error, OSError) else "it is not a host's name"
            raise CommandError(f"cannot listen on {where}: {cause}") from None
        yield router
        log.info("Stopping once the requests in hand are answered")
        # A second signal stops the router without waiting for those requests.
        drained = asyncio.create_task(router.drain())
        hurry = asyncio.create_task(stop_signal().wait())
        await asyncio.wait([drained, hurry], return_when=asyncio.FIRST_COMPLETED)
        hurry.cancel()
        if drained.done():
            drained.result()  # raises what ended the drain early, if anything did
        drained.cancel()
