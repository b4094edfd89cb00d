"""`limpet bench`"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import click

from limpet.engine.errors import StartupError
from limpet.tools.bench.capacity.run import CapacitySettings
from limpet.tools.bench.capacity.run import run as run_capacity
from limpet.tools.bench.chaos.run import run as run_chaos
from limpet.tools.bench.chaos.settings import ChaosSettings
from limpet.tools.bench.contenders import BenchError
from limpet.tools.bench.engine.settings import EngineBenchSettings
from limpet.tools.bench.fleet.settings import FleetBenchSettings
from limpet.tools.bench.overhead.run import OverheadSettings
from limpet.tools.bench.overhead.run import run as run_overhead
from limpet.tools.bench.placement.run import run as run_placement
from limpet.tools.bench.placement.settings import PlacementSettings
from limpet.tools.bench.sharing.run import run as run_sharing
from limpet.tools.bench.sharing.settings import SharingSettings
from limpet.tools.replay.errors import ReplayError
from limpet.tools.reporting.plots import PlotError
from limpet.tools.sources import Given
from limpet.tools.up.builtin import require_engine_extra

from . import bench_methods
from .options import options_of

_Input = TypeVar("_Input")


@click.group()
def bench() -> None:
    """Measure Limpet beside its peers.

    On Linux, those that start servers need util-linux, for setpriv, taskset and prlimit.
    """


@bench.command(epilog=bench_methods.PLACEMENT)
@options_of(PlacementSettings)
def placement(**flags: Any) -> None:
    """Compare placement rules on simulated engines."""
    _run(run_placement, Given(flags).parse(PlacementSettings))


@bench.command(epilog=bench_methods.OVERHEAD)
@options_of(OverheadSettings)
def overhead(**flags: Any) -> None:
    """Compare the router's CPU time with nginx's, vllm-router's and smg's."""
    _run(run_overhead, Given(flags).parse(OverheadSettings))


@bench.command(epilog=bench_methods.CAPACITY)
@options_of(CapacitySettings)
def capacity(**flags: Any) -> None:
    """Measure how many tokens a second one router can carry, with workers and without."""
    _run(run_capacity, Given(flags).parse(CapacitySettings))


@bench.command(epilog=bench_methods.ENGINE)
@options_of(EngineBenchSettings)
def engine(**flags: Any) -> None:
    """Compare the engine's speed with that of transformers serve."""
    settings = Given(flags).parse(EngineBenchSettings)
    require_engine_extra()
    from limpet.engine.download import model_folder
    from limpet.tools.bench.engine.run import run as run_engine

    try:
        weights = model_folder(settings.model)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    _run(partial(run_engine, weights), settings)


@bench.command("random-model")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--thin",
    is_flag=True,
    help="Write a scale model of 3 MB, which vLLM runs on one core about as fast as 7B on a GPU.",
)
def random_model(folder: Path, thin: bool) -> None:
    """Write a 7B model with random weights, to measure with no download.

    It has the size of Qwen2.5-VL-7B, and takes 17 GB. DIR must be new or empty.
    """
    require_engine_extra()
    from limpet.tools.bench.engine.random_model import write_random_model

    _run(partial(write_random_model, thin=thin), folder)


@bench.command(epilog=bench_methods.FLEET)
@options_of(FleetBenchSettings)
def fleet(**flags: Any) -> None:
    """Compare policies on real engines with real images and videos."""
    settings = Given(flags).parse(FleetBenchSettings)
    _require_bench_extra("PIL", "av")
    from limpet.tools.bench.fleet.run import run as run_fleet

    _run(run_fleet, settings)


@bench.command(epilog=bench_methods.SHARING)
@options_of(SharingSettings)
def sharing(**flags: Any) -> None:
    """Time people's questions while a batch job fills the fleet."""
    settings = Given(flags).parse(SharingSettings)
    if settings.has_real_engines:
        _require_bench_extra("PIL")
    _run(run_sharing, settings)


@bench.command(epilog=bench_methods.CHAOS)
@options_of(ChaosSettings)
def chaos(**flags: Any) -> None:
    """Check every answer while engines, clients and routers fail."""
    _run(run_chaos, Given(flags).parse(ChaosSettings))


def _require_bench_extra(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise click.ClickException(
            "this needs the bench extra: in Limpet's folder, run pip install '.[bench]'"
        )


def _run(benchmark: Callable[[_Input], None], settings: _Input) -> None:
    try:
        benchmark(settings)
    except (BenchError, PlotError, ReplayError, OSError) as error:
        raise click.ClickException(str(error)) from None
