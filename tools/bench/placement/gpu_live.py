"""Plays a workload through real router processes, to GPU stand-ins on a scaled clock."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from statistics import fmean

import aiohttp

from limpet.router.config.settings import RouterSettings
from limpet.router.placement.sticky import POLICY_NAMES
from limpet.tools.reporting.statistics import percentile
from limpet.tools.simulator.gpu_engine import GpuEngine
from limpet.tools.simulator.profile import ESTIMATE
from limpet.tools.simulator.world import SCRAPE_INTERVAL, Timing

from ..contenders import BenchError, running_several, sped_up
from .gpu_client import GpuClient, visits_of
from .gpu_stand_in import GpuStandIn, Visit
from .prompts import body_of
from .scaled_clock import ScaledClock
from .score import Score
from .settings import PlacementSettings
from .workloads import Ask, Workload

_HEALTH_INTERVAL: float = RouterSettings.model_fields["health_interval"].default
# What keeps two cores about half busy, in small requests a second. A router's probe or scrape
# costs a part of one, and a large prompt costs one more for each so many tokens.
_CAPACITY, _PROBE_COST, _TOKENS_PER_REQUEST = 350, 0.15, 20_000
_MOST_DELAY = 0.1  # of a request's time on its engine


@dataclass(frozen=True)
class Overhead:
    """What real processes and sockets added to a run, in real seconds."""

    clock_speed: float
    delay: float  # from client to engine and back: the mean, after the first tenth of requests
    p99_loop_lag: float
    is_spoiled: bool  # the delay or the lag, at the clock's speed, was too large a part of it


def affordable_speed(workload: Workload, pilot: Sequence[Timing], pairs: int) -> float:
    """A speed for the clock, from a simulated run and the number of router and engine pairs."""
    sent = [timing.sent for timing in pilot[len(pilot) // 3 :]]
    rate = len(sent) / max(1, sent[-1] - sent[0])
    asks = (ask for session in workload.sessions for ask in session)
    tokens = fmean(sum(piece.tokens for piece in ask.pieces) for ask in asks)
    probes = pairs * (2 / _HEALTH_INTERVAL + 1 / SCRAPE_INTERVAL)  # a probe is two requests
    load = rate * (1 + tokens / _TOKENS_PER_REQUEST) + probes * _PROBE_COST
    return float(f"{_CAPACITY / load:.2g}")


async def play_workload_live(
    workload: Workload, contender: str, routers: int, speed: float, settings: PlacementSettings
) -> tuple[Score, Overhead]:
    clock, visits = ScaledClock(speed), dict[str, Visit]()
    models = [
        GpuEngine(clock, ESTIMATE.faster(settings.engine_speed)) for _ in range(settings.engines)
    ]
    stand_ins = [GpuStandIn(clock, each, visits) for each in models]
    flags = [*sped_up(speed), f"--workers={settings.workers}"] * (contender in POLICY_NAMES)
    async with AsyncExitStack() as stack:
        engines = [(await stack.enter_async_context(each)).url for each in stand_ins]
        urls = await stack.enter_async_context(running_several(routers, contender, engines, flags))
        client = await stack.enter_async_context(GpuClient(urls, clock, visits, settings.seed))
        try:
            await _LoadGenerator(workload, client, clock).play()
        except* (BenchError, aiohttp.ClientError) as errors:
            raise BenchError(f"{contender} failed: {_first_of(errors)}") from None

    delays = [_time_in_transit(visit, workload) / speed for visit in visits.values()]
    # The clock multiplies the delay by its speed, so a wait counts it at its real length instead.
    timings = [
        Timing(0, visit.received, visit.first_token + delay, visit.ended)
        for visit, delay in zip(visits.values(), delays, strict=True)
    ]
    # At the start every client connects at once, and no score counts that part.
    delay = fmean(delays[len(delays) // 10 :])
    lag = percentile(clock.lags, 99)
    stay = fmean(visit.ended - visit.received for visit in visits.values())
    is_spoiled = max(delay, percentile(clock.lags, 90)) * speed > _MOST_DELAY * stay
    score = Score.of(timings, models, bool(workload.times))
    return score, Overhead(speed, delay, lag, is_spoiled)


def _time_in_transit(visit: Visit, workload: Workload) -> float:
    way_back = (
        visit.first_token_seen - visit.first_token
        if workload.times
        else visit.end_seen - visit.ended
    )
    return visit.received - visit.sent + way_back


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class _LoadGenerator:
    """Sends a workload's requests, each at its time or in its turn.

    It writes a body only when it is due, since all of them would fill hundreds of megabytes.
    """

    def __init__(self, workload: Workload, client: GpuClient, clock: ScaledClock) -> None:
        self._workload = workload
        self._client = client
        self._clock = clock

    async def play(self) -> None:
        workload, start = self._workload, self._clock.read()
        async with asyncio.TaskGroup() as tasks:
            shared = iter(workload.sessions)
            for _ in range(workload.clients):
                tasks.create_task(self._take_turns(shared))
            for number, time in sorted(enumerate(workload.times), key=lambda pair: pair[1]):
                if (wait := start + time - self._clock.read()) > 0:
                    await asyncio.sleep(wait / self._clock.speed)
                tasks.create_task(self._take_turns(iter([workload.sessions[number]])))

    async def _take_turns(self, sessions: Iterator[Sequence[Ask]]) -> None:
        for session in sessions:
            for ask in session:
                body = body_of(ask.pieces, stream=self._workload.is_streamed)
                async with asyncio.TaskGroup() as tasks:
                    for visit in visits_of(ask):
                        tasks.create_task(self._client.send(body, visit))
