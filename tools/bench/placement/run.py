"""Runs each contender on each shape or workload, and reports."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import product

import uvloop

from limpet.router.placement.sticky import POLICY_NAMES
from limpet.tools.reporting.tables import print_table, progress_bar, write_json

from ..contenders import BenchError, is_installed
from .comparison import RIVALS, compare
from .comparison_report import report
from .live import play_live
from .outcome import Outcome
from .overload import run_overload
from .settings import PlacementSettings
from .simulation import simulate
from .workload import Step, draw_sessions

Results = dict[tuple[str, str, int], Outcome]  # by shape, contender and number of routers


def run(settings: PlacementSettings) -> None:
    has_gpu_engines = bool(settings.workload or settings.trace)
    for contender in settings.contender:
        if contender in POLICY_NAMES or (contender in RIVALS and has_gpu_engines):
            continue
        if contender == "send-whole":
            if has_gpu_engines and not settings.live:
                continue
            raise BenchError("only simulated GPU engines decode files, so send-whole needs those")
        if contender in RIVALS:
            raise BenchError(f"{contender} goes by tokens, so it needs --workload or --trace")
        if not settings.live:
            raise BenchError(f"{contender} cannot be simulated: add --live")
        if not is_installed(contender):
            raise BenchError(f"{contender} is not on the PATH")
    if settings.json_file and not settings.json_file.parent.is_dir():
        raise BenchError(f"cannot write {settings.json_file}: no such folder")
    if settings.overload:
        run_overload(settings)
    elif has_gpu_engines:
        report(compare(settings), settings)
    else:
        _report(_play_shapes(settings), settings)


def _play_shapes(settings: PlacementSettings) -> Results:
    results: Results = {}
    runs = list(product(settings.contender, settings.routers))
    with progress_bar() as progress:
        task = progress.add_task("", total=len(settings.shape) * len(runs))
        for shape in settings.shape:
            progress.update(task, description=shape)
            sessions = draw_sessions(shape, settings)
            for contender, routers in runs:
                results[shape, contender, routers] = _play(sessions, contender, routers, settings)
                progress.advance(task)
    return results


def _play(
    sessions: list[list[Step]], contender: str, routers: int, settings: PlacementSettings
) -> Outcome:
    if contender in POLICY_NAMES and not settings.live:
        return simulate(sessions, contender, routers, settings)
    return uvloop.run(play_live(sessions, contender, routers, settings))


def _report(results: Results, settings: PlacementSettings) -> None:
    clock = f"Real routers, clock at {settings.speed:g}x" if settings.live else "Simulated"
    print_table(
        f"{clock}: {settings.engines} stand-in engines of {settings.cache_images} images, "
        f"{settings.clients} clients, {settings.requests} requests.",
        ["shape", "policy", "routers", "hits", "of pooled", "req/s", "vs round robin", "p99 TTFT"],
        _rows(results),
    )
    runs = [
        {"shape": shape, "contender": contender, "routers": routers}
        | asdict(outcome)
        | {"share_of_pooled": outcome.share_of_pooled}
        for (shape, contender, routers), outcome in results.items()
    ]
    method = settings.model_dump(mode="json", exclude={"json_file"})
    write_json(settings.json_file, {"settings": method, "runs": runs})


def _rows(results: Results) -> Iterator[list[str]]:
    for (shape, contender, routers), outcome in results.items():
        share, rate = outcome.share_of_pooled, outcome.requests_per_second
        baseline = results.get((shape, "round-robin", routers))
        yield [
            *(shape, contender, str(routers), f"{outcome.hit_rate:.1%}"),
            "-" if share is None else f"{share:.1%}",
            f"{rate:.1f}",
            f"{rate / baseline.requests_per_second:.2f}x" if baseline else "-",
            f"{outcome.p99_first_token:.2f} s",
        ]
