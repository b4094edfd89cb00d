"""Measures each installed router in turn, alone on one core, and reports."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from statistics import median
from typing import Literal, get_args

import uvloop
from pydantic import BaseModel, Field, FilePath

from limpet.tools.reporting.tables import print_table, progress_bar, write_json

from ..contenders import RunningRouter, is_installed, running, set_a_core_aside
from . import lists, measures, named, scaling, sent_once, uploaded
from .bodies import SPELLINGS, chat_body
from .idle_engine import EVENTS_PER_SECOND, idle_engine

Case = Literal[
    "text",
    "1mb",
    "8mb",
    "stream",
    "named",
    "sent-once",
    "fleet",
    "large",
    "growth",
    "lists",
    "batch-api",
]

_PEERS = ("nginx", "vllm-router", "smg")
_LOADS = {"text": "text only", "1mb": "1 MB image", "8mb": "8 MB image", "stream": "stream event"}
_MEGABYTES = {"text": 0, "1mb": 1, "8mb": 8}
_LARGE_BODIES = [
    *((50, 1, spelling) for spelling in SPELLINGS),
    *((20, 1, "plain"), (80, 1, "plain"), (20, 125, "plain"), (80, 500, "plain")),
]
_SMALL_FLEET, _LARGE_FLEET = 8, 256
_SMALL_IMAGES, _SMALL_IMAGE_MB = 4096, 0.004  # enough to reach every engine, and cheap to pass on
# As multiples of --seconds. A stream uses little CPU, and a fleet is scraped only every 5 s.
_STREAM_SPAN, _FLEET_SPAN = 2, 2.5
_QUEUES = ((_LARGE_FLEET // 4, 1250), (_LARGE_FLEET, 5000))  # engines, and requests that wait
_LONG_EVENTS = (1, 4, 50)  # MB

Start = Callable[[str], AbstractAsyncContextManager[RunningRouter]]


class OverheadSettings(BaseModel):
    """What a run can vary."""

    case: list[Case] = Field(
        default=list(get_args(Case)),
        description="Beside the peers: text, 1mb, 8mb or stream. Alone: named (a named "
        "client against an unnamed one), sent-once (a new and a repeated image for vLLM, "
        "against --send-whole), fleet (256 engines against 8), "
        "large (bodies of up to 80 MB), growth (long queues and events), "
        "lists (a list of prompts that is split, against one that is not) "
        "or batch-api (an uploaded job, against `limpet batch`).",
    )
    beside: FilePath | None = Field(
        default=None, description="Another `limpet` command, such as an earlier one, as a peer."
    )
    seconds: float = Field(default=2, gt=0, description="How long each measurement lasts.")
    rounds: int = Field(default=3, ge=1, description="Each figure is the median of this many.")
    json_file: Path | None = Field(default=None, description="Write the results here too.")


def run(settings: OverheadSettings) -> None:
    uvloop.run(_run(settings, set_a_core_aside()))


async def _run(settings: OverheadSettings, core: int) -> None:
    results: dict[str, object] = {}
    async with idle_engine() as first, idle_engine() as second:

        def start(name: str) -> AbstractAsyncContextManager[RunningRouter]:
            return running(name, [first, second], core=core, round_robin=name == "vllm-router")

        if _LOADS.keys() & settings.case:
            results |= _report_costs(await _compare(start, settings))
        if "named" in settings.case:
            results |= named.report(
                await named.measure([first, second], core, settings.seconds, settings.rounds)
            )
        if "large" in settings.case:
            results |= _report_large_bodies(await _large_bodies(start, settings))
    if "sent-once" in settings.case:
        results |= sent_once.report(
            await sent_once.measure(core, settings.seconds, settings.rounds)
        )
    if "lists" in settings.case:
        results |= lists.report(await lists.measure(core, settings.seconds, settings.rounds))
    if "batch-api" in settings.case:
        results |= uploaded.report(await uploaded.measure(settings.seconds, settings.rounds))
    if "fleet" in settings.case:
        results |= _report_fleets(await _fleets(settings, core), _choices(settings.rounds))
    if "growth" in settings.case:
        results |= _report_growth(await _growth(settings.rounds))
    write_json(settings.json_file, results)


def _report_costs(costs: dict[str, dict[str, float]]) -> dict[str, object]:
    ours = costs["sticky"]
    print_table(
        f"Microseconds of CPU, with {measures.CONNECTIONS} connections, or {measures.STREAMS} "
        f"streams of {EVENTS_PER_SECOND} events a second. In brackets: Limpet's cost as a "
        "multiple of the peer's.",
        ["router", *ours],
        [["limpet", *(f"{1e6 * cost:,.0f}" for cost in ours.values())]]
        + [
            [peer, *(f"{1e6 * cost:,.0f} ({ours[load] / cost:.2f}x)" for load, cost in row.items())]
            for peer, row in costs.items()
            if peer != "sticky"
        ],
    )
    return {"cpu_seconds": costs}


def _report_large_bodies(large: dict[str, tuple[float, float]]) -> dict[str, object]:
    print_table(
        "Limpet, one large body at a time.",
        ["body", "CPU µs per MB", "longest stall, ms"],
        [[body, f"{1e6 * cpu:,.0f}", f"{1e3 * stall:.1f}"] for body, (cpu, stall) in large.items()],
    )
    return {
        "large_bodies": {
            body: {"cpu_seconds_per_mb": cpu, "longest_stall_seconds": stall}
            for body, (cpu, stall) in large.items()
        }
    }


def _report_fleets(requests: dict[int, float], choices: dict[int, float]) -> dict[str, object]:
    print_table(
        "Limpet, a whole request with a small image. Probes and scrapes are included.",
        ["engines", "CPU µs", f"÷ with {_SMALL_FLEET}"],
        [
            [str(size), f"{1e6 * cost:,.0f}", f"{cost / requests[_SMALL_FLEET]:.2f}x"]
            for size, cost in requests.items()
        ],
    )
    for size, cost in choices.items():
        print(f"Choosing among {size} engines: {1e6 * cost:.0f} µs.")
    return {
        "request_cpu_seconds_by_engines": requests,
        "choice_cpu_seconds": choices[_LARGE_FLEET],
        "choice_cpu_seconds_by_engines": choices,
    }


def _report_growth(growth: dict[str, float]) -> dict[str, object]:
    print_table(
        "Limpet, as its input grows.",
        ["work", "CPU ms"],
        [[work, f"{1e3 * cost:,.1f}"] for work, cost in growth.items()],
    )
    return {"growth_cpu_seconds": growth}


async def _fleets(settings: OverheadSettings, core: int) -> dict[int, float]:
    """Each engine has a port of its own, so each is probed and scraped."""
    bodies = [chat_body(seed, _SMALL_IMAGE_MB) for seed in range(_SMALL_IMAGES)]
    samples: dict[int, list[float]] = {_SMALL_FLEET: [], _LARGE_FLEET: []}
    async with AsyncExitStack() as stack:
        engines = [
            await stack.enter_async_context(idle_engine(has_metrics=True))
            for _ in range(_LARGE_FLEET)
        ]
        with progress_bar() as progress:
            for size in progress.track([*samples] * settings.rounds, description="Fleets"):
                async with running("sticky", engines[:size], core=core) as router:
                    seconds = _FLEET_SPAN * settings.seconds
                    samples[size].append(await measures.cpu_per_request(router, bodies, seconds))
    return {size: median(costs) for size, costs in samples.items()}


def _choices(rounds: int) -> dict[int, float]:
    return {
        size: median(measures.cpu_per_choice(size) for _ in range(rounds))
        for size in (_SMALL_FLEET, 64, _LARGE_FLEET)
    }


async def _growth(rounds: int) -> dict[str, float]:
    costs = {}
    for engines, waiting in _QUEUES:
        samples = [await scaling.cpu_per_fleet_change(engines, waiting) for _ in range(rounds)]
        costs[f"half of {engines} engines leave, {waiting:,} requests wait"] = median(samples)
    for size in _LONG_EVENTS:
        samples = [scaling.cpu_per_long_event(size) for _ in range(rounds)]
        costs[f"one event of {size} MB"] = median(samples)
    return costs


async def _compare(start: Start, settings: OverheadSettings) -> dict[str, dict[str, float]]:
    """Routers take turns within a round, so that a drift in the machine's speed hits all alike."""
    names = ["sticky", *filter(is_installed, _PEERS)]
    names += [str(settings.beside.absolute())] if settings.beside else []
    cases = [case for case in _LOADS if case in settings.case]
    bodies = {
        case: [chat_body(seed, megabytes) for seed in range(measures.CONNECTIONS)]
        for case, megabytes in _MEGABYTES.items()
        if case in cases
    }

    async def measure(router: RunningRouter, case: Case) -> float:
        if case == "stream":
            return await measures.cpu_per_event(router, _STREAM_SPAN * settings.seconds)
        return await measures.cpu_per_request(router, bodies[case], settings.seconds)

    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with progress_bar() as progress:
        for name in progress.track(names * settings.rounds, description="Comparing"):
            async with start(name) as router:
                for case in cases:
                    samples[name, case].append(await measure(router, case))
    return {name: {_LOADS[case]: median(samples[name, case]) for case in cases} for name in names}


async def _large_bodies(start: Start, settings: OverheadSettings) -> dict[str, tuple[float, float]]:
    results = {}
    async with start("sticky") as router:
        with progress_bar() as progress:
            for size, images, spelling in progress.track(_LARGE_BODIES, description="Large bodies"):
                body = chat_body(0, size, images, spelling)
                stalls = [
                    await measures.longest_stall(router, body) for _ in range(settings.rounds)
                ]
                cpu = await measures.cpu_per_request(
                    router, [body], settings.seconds, connections=1
                )
                results[f"{size} MB in {images}, {spelling}"] = cpu / size, max(stalls)
    return results
