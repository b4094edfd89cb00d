"""Prints the results on GPU engines, and writes them as JSON."""

import logging
from collections.abc import Sequence
from dataclasses import asdict

from limpet.tools.reporting.tables import cell, print_table, write_json

from .comparison import Result
from .settings import PlacementSettings

log = logging.getLogger(__name__)

_COLUMNS = ["workload", "routers", "contender", "p90 wait", "req/s", "not computed", "lead"]
_LIVE_COLUMNS = ["at equal delay", "clock", "delay", "p99 lag"]
_LIVE_METHOD = (
    "A live wait is the time on the engine, plus the real delay to it and back. A live rate "
    "includes that delay at the clock's speed.\nThe rivals have no delay, except under "
    '"at equal delay".'
)


def report(results: Sequence[Result], settings: PlacementSettings) -> None:
    fleet = f"{settings.engines} modelled GPU engines at {settings.engine_speed:g}x"
    kind = "Real routers against simulated rivals" if settings.live else "Simulated"
    title = f'{kind}: {fleet}. "Not computed" is of prompt tokens. A lead is over the best rival.'
    if settings.live:
        rows = (_row(result) + _live_cells(result) for result in results)
        print_table(f"{title}\n{_LIVE_METHOD}", _COLUMNS + _LIVE_COLUMNS, rows)
    else:
        print_table(title, _COLUMNS, map(_row, results))
    for result in results:
        if result.overhead and result.overhead.is_spoiled:
            log.warning(
                "This machine fell behind the clock on %s, with %s and --routers %d, so do not "
                "trust that row. Try a --speed below %g.",
                *(result.workload, result.contender, result.routers, result.overhead.clock_speed),
            )
    unused = {"clients", "requests", "speed"} - settings.model_fields_set
    unused |= {"json_file", "shape", "cache_images", "text_first"}
    method = settings.model_dump(mode="json", exclude=unused)
    write_json(settings.json_file, {"settings": method, "runs": list(map(_record, results))})


def _row(result: Result) -> list[str]:
    score = result.score
    return [
        *(result.workload, str(result.routers), result.contender),
        cell("{:.3f} s", score.p90_wait),
        cell("{:.1f}", score.requests_per_second),
        f"{score.cached_share:.1%}",
        cell("{:.2f}x", result.lead),
    ]


def _live_cells(result: Result) -> list[str]:
    if (overhead := result.overhead) is None:
        return ["-", "simulated", "-", "-"]
    return [
        cell("{:.2f}x", result.lead_at_equal_delay),
        f"{overhead.clock_speed:g}x",
        f"{overhead.delay * 1000:.1f} ms",
        f"{overhead.p99_loop_lag * 1000:.1f} ms",
    ]


def _record(result: Result) -> dict[str, object]:
    record = asdict(result)
    score = record.pop("score")
    return {**record, **score, "is_simulated": result.overhead is None}
