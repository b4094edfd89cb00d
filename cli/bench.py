"""`limpet bench`"""

from collections.abc import Callable
from typing import Any

import click

from limpet.bench.contenders import BenchError
from limpet.bench.overhead.run import OverheadSettings
from limpet.bench.overhead.run import run as run_overhead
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


@bench.command()
@options_of(OverheadSettings)
def overhead(**flags: Any) -> None:
    """Compare the router's CPU time with nginx's, vllm-router's and smg's."""
    _run(run_overhead, Given(flags).parse(OverheadSettings))


def _run(benchmark: Callable[[Settings], None], settings: Settings) -> None:
    try:
        benchmark(settings)
    except (BenchError, OSError) as error:
        raise click.ClickException(str(error)) from None
