"""`limpet replay`"""

from typing import Any

import click

from limpet.tools.replay.errors import ReplayError
from limpet.tools.replay.run import run
from limpet.tools.replay.settings import ReplaySettings
from limpet.tools.reporting.plots import PlotError
from limpet.tools.sources import Given

from .options import options_of


@click.command()
@click.argument(
    "files",
    metavar="FILE...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
)
@options_of(ReplaySettings)
def replay(files: tuple[str, ...], **flags: Any) -> None:
    """Estimate the gain on your own requests, with no GPU.

    Each line of a FILE, or each item of a JSON array, is a request body,
    an OpenAI batch line, or a line of Limpet's access log.
    A FILE may be gzipped, and - is standard input.
    """
    settings = Given(flags).parse(ReplaySettings)
    try:
        run(files, settings)
    except (ReplayError, PlotError, OSError) as error:
        raise click.ClickException(str(error)) from None
