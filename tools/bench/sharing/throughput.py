"""What the queue costs: a load through the real router, with the queue and without."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random
from typing import Any

from limpet.router.config.settings import RouterSettings
from limpet.router.server import Router
from limpet.tools.simulator.engine import EngineModel
from limpet.tools.simulator.virtual_time import run_on_virtual_clock

from ..placement.gpu_client import GpuClient
from ..placement.gpu_stand_in import GpuStandIn, Visit
from ..placement.scaled_clock import ScaledClock
from .loads import LOADS, Load, Volley, Work
from .results import ThroughputRun

_TWO_CLIENTS = [{"name": name, "api_key": name} for name in ("job", "idle")]
# The router's settings and the job's headers.
WAYS: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "flood": ({"max_in_flight": 100_000}, {}),
    "default": ({}, {}),
    "named": ({"clients": _TWO_CLIENTS}, {"Authorization": "Bearer job"}),
    "low": ({}, {"x-limpet-priority": "low"}),
}


def measure_throughput(
    name: str, seed: int = 0, scale: float = 1, ways: Iterable[str] = WAYS
) -> ThroughputRun:
    load = LOADS[name]
    work = load.draw(Random(seed), scale)
    rates = {
        way: run_on_virtual_clock(_requests_per_second(load, work, *WAYS[way])) for way in ways
    }
    return ThroughputRun(case=name, routers=1, failures=(), rates=rates)


async def _requests_per_second(
    load: Load, work: Work, settings: Mapping[str, Any], headers: Mapping[str, str]
) -> float:
    """From the first request to the last answer, less the time in which all clients paused."""
    clock, visits = ScaledClock(1), list[Visit]()
    engines = [load.engine(clock) for _ in range(work.engines)]

    async def take_turns(sessions: Iterator[Sequence[Volley]]) -> None:
        for volley in (volley for session in sessions for volley in session):
            sent = [(body, Visit(request)) for body, request in volley.asks]
            visits.extend(visit for _, visit in sent)
            await asyncio.gather(*(client.send(body, visit, headers) for body, visit in sent))
            await asyncio.sleep(volley.pause)

    async with routed(clock, engines, settings, load.metrics_delay) as client:
        sessions = iter(work.sessions)
        await asyncio.gather(*(take_turns(sessions) for _ in range(work.clients)))
    busy = reached = 0.0
    for visit in visits:  # in the order that they were sent
        busy += max(0, visit.end_seen - max(visit.sent, reached))
        reached = max(reached, visit.end_seen)
    return len(visits) / busy


@asynccontextmanager
async def routed(
    clock: ScaledClock,
    engines: Sequence[EngineModel],
    settings: Mapping[str, Any],
    metrics_delay: float = 0,
) -> AsyncIterator[GpuClient]:
    """A client of a router that has been up for a second, in front of these engines."""
    visits = dict[str, Visit]()
    async with AsyncExitStack() as stack:
        addresses = []
        for number, engine in enumerate(engines):
            stand_in = GpuStandIn(clock, engine, visits, metrics_delay)
            addresses.append(f"{(await stack.enter_async_context(stand_in)).url},name=e{number}")
        given = RouterSettings.model_validate({"engine": addresses, "port": 0, **settings})
        router = await stack.enter_async_context(Router(given))
        await asyncio.sleep(1)
        yield await stack.enter_async_context(GpuClient([router.url], clock, visits, seed=0))
