"""Tests `limpet replay` against real engines: it is calibrated on one, and predicts them all."""

import asyncio
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import msgspec

from limpet.router.media.hints import read_hints
from limpet.tools.replay.calibration import Calibration, calibrate
from limpet.tools.replay.playing import LIMPET, PLAIN_BALANCER, play
from limpet.tools.replay.reading import read_files
from limpet.tools.replay.records import Request as Recorded
from limpet.tools.replay.sizes import Sizer
from limpet.tools.reporting.tables import print_table, progress_bar
from limpet.tools.simulator import traffic as simulated
from limpet.tools.simulator.limpet_router import numbered_engines

from ..chat_client import chat_client
from ..contenders import BenchError, running
from ..pages import page_png
from .engines import Engines, key_header
from .media import clip_mp4, screenshot_png
from .results import Result
from .settings import PLAIN, Case, FleetBenchSettings
from .traffic import SHORT_ANSWER, Files, Request, Task, draw_traffic, send

_ROUTERS = {"sticky": LIMPET, PLAIN: PLAIN_BALANCER}
# This is added to the cases' seed, so that calibration sees none of their files.
_OTHER_SEED = 1000
# The one workload whose log is calibrated on. It has a little of each kind of file.
_MIXED: dict[Case, dict[str, int]] = {
    "clips": {"clips": 3, "questions": 3},
    "shuffled": {"pages": 24, "questions": 2},
    "agents": {"agents": 2, "turns": 8},
}
_MIXED_CLIENTS = 2


@dataclass
class Predictor:
    """Holds a calibration from each source, and each one's requests a second for each run."""

    calibrations: Mapping[str, Calibration]  # by source
    engines: int
    rates: dict[tuple[str, Case, str], float] = field(default_factory=dict)

    def predict(self, case: Case, settings: FleetBenchSettings) -> None:
        """It sees only the requests, as replay does, and none of the case's own times or counts."""
        load = settings.for_case(case)
        traffic = draw_traffic(case, load, Files(settings.seed, tag=case))
        names = numbered_engines(self.engines)
        for source, calibration in self.calibrations.items():
            sizer = Sizer(calibration.counted)
            untimed = [list(_bursts(task, sizer, SHORT_ANSWER)) for task in traffic.first_pass]
            timed = [list(_bursts(task, sizer, traffic.answer_tokens)) for task in traffic.timed]
            first_pass = simulated.Traffic(sessions=untimed, clients=load.clients)
            whole = replace(first_pass, sessions=untimed + timed)
            for contender, router in _ROUTERS.items():
                seconds = play(whole, router, names, calibration.profile).seconds
                if untimed:
                    seconds -= play(first_pass, router, names, calibration.profile).seconds
                self.rates[source, case, contender] = len(traffic.timed_requests) / seconds

    def report(self, results: Sequence[Result]) -> None:
        measured = {(each.case, each.contender): each.requests_per_second for each in results}
        cases = dict.fromkeys(case for _, case, _ in self.rates)
        for source, calibration in self.calibrations.items():
            rows = []
            for case in (c for c in cases if all((c, name) in measured for name in _ROUTERS)):
                real = [measured[case, name] for name in _ROUTERS]
                guess = [self.rates[source, case, name] for name in _ROUTERS]
                pairs = zip([*guess, guess[0] / guess[1]], [*real, real[0] / real[1]], strict=True)
                rows.append([case, *(f"{g:.2f} / {r:.2f} ({g / r - 1:+.0%})" for g, r in pairs)])
            print_table(
                f"Requests a second, predicted / measured. Calibrated on {source}: "
                f"{calibration.timed_requests} requests, "
                f"off by {calibration.error:.0%} at the median.",
                ["case", "Limpet", "least-loaded, files whole", "ratio"],
                rows,
            )


async def calibrate_on_one(
    engines: Engines, settings: FleetBenchSettings, options: Mapping[str, object]
) -> Predictor:
    with TemporaryDirectory() as folder, progress_bar() as progress:
        logs = [Path(folder, "check.jsonl"), Path(folder, "access.jsonl")]
        await _run_check(engines.urls[0], settings, logs[0])
        await _log_a_workload(engines.urls[0], settings, options, logs[1])
        checked, logged = (read_files([str(log)], progress).requests for log in logs)
    calibrations = {
        "limpet check": calibrate(checked),
        "a log of streams": calibrate(logged),
        "that log, as if not streamed": calibrate(list(map(_not_streamed, logged))),
    }
    return Predictor(calibrations, len(engines.urls))


def _not_streamed(request: Recorded) -> Recorded:
    """A reply that is not streamed shows only when it ended."""
    stay = request.stay and replace(request.stay, headers=None, first_token=None)
    return replace(request, stay=stay)


async def _run_check(url: str, settings: FleetBenchSettings, log: Path) -> None:
    seed = -_OTHER_SEED - settings.seed
    samples = {"a.png": screenshot_png(seed), "b.png": page_png(seed), "c.mp4": clip_mp4(seed)}
    for name, content in samples.items():
        log.with_name(name).write_bytes(content)
    key = settings.engine_api_key
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "limpet.cli", "check", f"--engine={url}", f"--times-file={log}"),
        *(f"--sample={log.with_name(name)}" for name in samples),
        env=os.environ | ({"LIMPET_ENGINE_API_KEY": key.get_secret_value()} if key else {}),
        stdout=asyncio.subprocess.DEVNULL,
    )
    if await process.wait():
        raise BenchError("limpet check could not time the first engine")


async def _log_a_workload(
    url: str, settings: FleetBenchSettings, options: Mapping[str, object], log: Path
) -> None:
    files = Files(settings.seed + _OTHER_SEED, tag=os.urandom(8).hex())
    tasks = [
        task
        for case, sizes in _MIXED.items()
        for task in draw_traffic(case, settings.model_copy(update=sizes), files).timed
    ]
    Random(settings.seed).shuffle(tasks)
    async with (
        running("sticky", [url], flags=[f"--access-log={log}"]) as router,
        chat_client(router.url, key_header(settings), **options) as client,
    ):
        await send(client, tasks, SHORT_ANSWER, _MIXED_CLIENTS, lambda: None)


def _bursts(task: Task, sizer: Sizer, tokens: int) -> Iterator[simulated.Burst]:
    def as_simulated(messages: Request) -> simulated.Request:
        hints = read_hints(msgspec.json.encode({"messages": messages, "stream": True}))
        return simulated.Request(sizer.parts(Recorded(hints)), tokens, hints, asks_for_usage=True)

    requests = list(map(as_simulated, task.requests))
    if task.pauses is None:
        yield simulated.Burst(requests)
    else:  # A task pauses before each request, and a burst after.
        for request, pause in zip(requests, [*task.pauses[1:], 0], strict=True):
            yield simulated.Burst([request], pause)
