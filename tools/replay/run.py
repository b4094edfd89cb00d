"""Reads the requests, replays them, and reports."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from limpet.tools.reporting.plots import require_plotting
from limpet.tools.reporting.tables import progress_bar

from .assumptions import list_assumptions, list_gain_assumptions
from .capacity import find_capacity
from .errors import ReplayError
from .findings import judge, judge_gain
from .fleets import Fleet, find_fleets, find_routers
from .gain import measure_gain
from .reading import read_files
from .records import Request, Uncomputed
from .report import Result, report
from .scenario import Scenario, prepare_scenarios
from .settings import ReplaySettings
from .simulation import simulate
from .traffic import Traffic


def run(files: Sequence[str], settings: ReplaySettings) -> None:
    if settings.plot_file:
        require_plotting(settings.plot_file)
    timed_files = [str(settings.calibrate_on)] if settings.calibrate_on else []
    for output in filter(None, [settings.json_file, settings.plot_file]):
        _check_output(output, [*files, *timed_files])
    with progress_bar() as progress:
        recording = read_files(files, progress)
        routers = find_routers(request.stay for request in recording.requests if request.stay)
        requests = _select(recording.requests, settings.only_model)
        fleets = find_fleets(requests, settings)
        _check_load_is_fixed(fleets, settings)
        traffic = Traffic.of(fleets)

        scenarios: list[Scenario] = []
        gain = None
        if fleets and not settings.cache_images:
            timed = None
            if timed_files:
                timed = find_fleets(read_files(timed_files, progress).requests, settings)
            calibrating = progress.add_task("Calibrating", total=None)
            scenarios = prepare_scenarios(fleets, routers, settings.rate, timed)
            progress.remove_task(calibrating)
            advance = partial(progress.advance, progress.add_task("Replaying", total=1))
            gain = measure_gain(scenarios, advance)
        capacities = []
        if target := settings.p90_wait:
            task = progress.add_task("Sizing the fleet", total=None)
            capacities = [
                find_capacity(each, target, lambda text: progress.update(task, description=text))
                for each in scenarios
            ]
        rates = {}
        if settings.cache_images or settings.json_file or (settings.plot_file and not target):
            sizes = sorted(set(settings.cache_images)) or traffic.cache_sizes()
            advance = partial(progress.advance, progress.add_task("Counting hits", total=1))
            rates = simulate(fleets, routers, sizes, advance)

    router_count = len(set(routers.values())) or 1
    if gain:
        verdict = judge_gain(traffic, fleets, gain)
        assumptions = list(list_gain_assumptions(scenarios, router_count, gain))
    else:
        verdict = judge(traffic, fleets, rates)
        assumptions = list(list_assumptions(fleets, router_count)) if rates else []
    uncomputed = Counter(request.uncomputed for request in requests)
    result = Result(
        traffic,
        recording.bad_lines,
        recording.unserved,
        rates,
        verdict,
        assumptions,
        gain,
        [scenario.calibration for scenario in scenarios],
        capacities,
        no_model=uncomputed[Uncomputed.NO_MODEL],
        failed=uncomputed[Uncomputed.FAILED],
    )
    report(result, settings)


def _check_load_is_fixed(fleets: Sequence[Fleet], settings: ReplaySettings) -> None:
    """By default the clients grow with the engines, so no number of engines would be the answer."""
    has_times = all(request.stay for fleet in fleets for request in fleet.requests)
    if settings.p90_wait and not (has_times or settings.rate or settings.clients):
        raise ReplayError(
            "--p90-wait needs to know the load, and these requests have no times. "
            "Give --rate, in requests a second, or --clients"
        )


def _check_output(path: Path, inputs: Sequence[str]) -> None:
    """Fails now if `path` cannot be written, rather than after a long replay."""
    if not path.parent.is_dir():
        raise ReplayError(f"cannot write {path}: no such folder")
    if path.is_dir():
        raise ReplayError(f"cannot write {path}: it is a folder")
    if path.resolve() in (Path(name).resolve() for name in inputs):
        raise ReplayError(f"cannot write {path}: it is an input")


def _select(requests: list[Request], model: str | None) -> list[Request]:
    if model is None:
        return requests
    if selected := [request for request in requests if request.hints.model == model]:
        return selected
    raise ReplayError("--only-model: no request names that model")
