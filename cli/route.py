"""`limpet route`"""

import logging
from typing import Any

import click
import uvloop

from limpet.router.config.settings import FLAGLESS, RouterSettings
from limpet.tools.cores import default_workers
from limpet.tools.serving import running_router, stop_signal
from limpet.tools.sources import Given

from .logs import never_block_on_stderr, set_log_level
from .options import options_of

log = logging.getLogger(__name__)


@click.command()
@options_of(RouterSettings, without=FLAGLESS)
def route(**flags: Any) -> None:
    """Run the router in front of engines that you start yourself."""
    never_block_on_stderr()
    given = Given(flags, only_in_file=["engines", "clients", "aliases"])
    settings = given.parse(RouterSettings)
    set_log_level(given)
    if not (settings.engine or settings.config or settings.admin_key):
        raise click.UsageError("--engine: name at least one engine, or give a --config file")
    workers = settings.workers or default_workers()
    update = {"workers": workers, "config_overrides": given.overrides}
    uvloop.run(_serve(settings.model_copy(update=update)))


async def _serve(settings: RouterSettings) -> None:
    stop = stop_signal()
    async with running_router(settings) as router:
        log.info("Routing on %s", router.url)
        await stop.wait()
