"""Runs the mix or the sick engines, reports, and fails if a promise was broken."""

import asyncio
import resource
import shutil
import signal
from collections import Counter
from collections.abc import Coroutine
from dataclasses import asdict
from typing import Any

import uvloop

from limpet.tools.reporting.tables import print_table, progress_bar, write_json

from ..contenders import BenchError
from .faults import BURST
from .mix import Mix
from .rest import MIB
from .settings import ChaosSettings
from .sick_engines import CASES, measure
from .tally import Tally

_SPARE_FILES = 1000
_VIOLATIONS_SHOWN = 30


def run(settings: ChaosSettings) -> None:
    if not (shutil.which("setpriv") and shutil.which("prlimit")):
        raise BenchError("this benchmark needs Linux, with util-linux's setpriv and prlimit")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files < (needed := settings.clients + BURST + _SPARE_FILES):
        raise BenchError(f"this benchmark needs {needed} open files, and may have {most_files}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(f"Seed {settings.seed}.", flush=True)
    part = _sick_engines(settings) if settings.sick_engines else _mix(settings)
    try:
        tally, figures = uvloop.run(_until_terminated(part))
    except asyncio.CancelledError:
        raise BenchError("it was stopped") from None
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    violations = tally.violations
    write_json(settings.json_file, {"seed": settings.seed, **figures, "violations": violations})
    if violations:
        print("\n".join(violations[:_VIOLATIONS_SHOWN]))
        raise BenchError(f"violations with --seed {settings.seed}: {len(violations)}")
    print("No violations.")


Results = tuple[Tally, dict[str, object]]


async def _until_terminated(part: Coroutine[Any, Any, Results]) -> Results:
    """SIGTERM unwinds the run as Ctrl-C does, so that its files are removed."""
    task = asyncio.create_task(part)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    return await task


async def _mix(settings: ChaosSettings) -> Results:
    mix = Mix(settings)
    with progress_bar() as progress:
        bar = progress.add_task("Requests", total=settings.requests)
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(mix.run())
            while not running.done():
                await asyncio.wait([running], timeout=0.5)
                progress.update(bar, completed=mix.questions.count)
    tally, watched, requests = mix.tally, mix.watched, mix.tally.outcomes.total()
    print_table(
        f"{requests:,} requests in {tally.seconds:.0f} s. {tally.moved:,} reached more than one "
        f"engine, and {tally.resent:,} met a closing connection and were sent again.",
        ["outcome", "requests"],
        _rows(tally.outcomes),
    )
    print_table(f"{tally.faults.total():,} faults.", ["fault", "times"], _rows(tally.faults))
    start, peak, end = watched.memory[0], max(watched.memory), watched.memory[-1]
    print(
        f"The router that lasted the run held {start / MIB:.0f} MiB at the start, "
        f"{peak / MIB:.0f} at the peak and {end / MIB:.0f} at the end. "
        f"The slowest /health of any router took {watched.slowest_health:.2f} s."
    )
    if watched.files_at_rest:
        print(f"It had {watched.files_at_start} open files, and {watched.files_at_rest} at rest.")
        print(
            f"It sent {watched.files_not_sent:,} files by name alone, and "
            f"{watched.name_misses:,} requests again after a miss."
        )
    counts = {name: getattr(tally, name) for name in ("outcomes", "faults", "moved", "resent")}
    return tally, {"requests": requests, "seconds": tally.seconds, **counts, **asdict(watched)}


def _rows(counts: Counter[str]) -> list[list[str]]:
    return [[kind, f"{count:,}"] for kind, count in counts.most_common()]


async def _sick_engines(settings: ChaosSettings) -> Results:
    tally = Tally()
    async with asyncio.TaskGroup() as tasks:
        cases = [tasks.create_task(measure(case, settings.seed, tally)) for case in CASES]
    findings = [case.result() for case in cases]
    print_table(
        "One engine of four is sick from 0 s. No stream beside the slow probes is meant to finish.",
        ["the engine", "sent from", "requests", "failed", "unfinished", "longest wait", "states"],
        [
            [
                each.sickness,
                f"{each.counted_from:.0f} s",
                f"{each.requests:,}",
                f"{each.failed} ({each.failed / each.requests:.2%})",
                str(each.unfinished),
                f"{each.longest_wait:.1f} s" if each.longest_wait else "-",
                ", ".join(f"{state} at {when:.1f} s" for state, when in each.states.items()),
            ]
            for each in findings
        ],
    )
    return tally, {"sick_engines": list(map(asdict, findings))}
