"""`limpet bench`"""

from collections.abc import Callable
from typing import Any

import click

from limpet.bench.contenders import BenchError
from limpet.bench.placement.run import run as run_placement
from limpet.bench.placement.settings import PlacementSettings

from .options import Given, Settings, options_of


@click.group()
def bench() -> None:
    """Measure Limpet beside its peers."""


@bench.command()
@options_of(PlacementSettings)
def placement(**flags: Any) -> None:
    """Compare cache hits between policies, on stand-in engines."""
    _run(run_placement, Given(flags).parse(PlacementSettings))


def _run(benchmark: Callable[[Settings], None], settings: Settings) -> None:
    try:
        benchmark(settings)
    except (BenchError, OSError) as error:
        raise click.ClickException(str(error)) from None
