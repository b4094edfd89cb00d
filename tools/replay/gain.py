"""Plays the requests on the GPU engine model, under least-loaded and under Limpet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from limpet.router.media.hints import RoutingHints
from limpet.router.placement.sticky import PolicyName
from limpet.tools.reporting.statistics import percentile
from limpet.tools.simulator.api_server import ApiServer
from limpet.tools.simulator.clock import SimulatedClock
from limpet.tools.simulator.engine import Job
from limpet.tools.simulator.gpu_engine import GpuEngine
from limpet.tools.simulator.limpet_router import LimpetRouter
from limpet.tools.simulator.traffic import Part, Request, Traffic
from limpet.tools.simulator.world import World

from .fleets import Fleet
from .job import OPEN_PER_ENGINE, plan, sample
from .prompts import Sizer, put_images_first
from .records import Request as Recorded
from .workload import build_traffic, peak_rate, pick_stretch

_MOST_BUSY = 0.5  # the share of an engine's time that prompts may take at a log's peak


@dataclass(frozen=True)
class Outcome:
    """One policy's simulated figures, over all fleets."""

    gpu_seconds: float  # on prompts: no policy changes how many tokens the answers have
    cached_share: float  # of prompt tokens
    p90_wait_seconds: float  # for a first token
    imbalance: float  # the busiest engines' GPU-seconds over the mean
    re_encoding_seconds: float


@dataclass(frozen=True)
class Gain:
    """Limpet against least-loaded, on the same requests and engines."""

    requests: int
    speed: float  # of the fastest fleet's engines, as a multiple of the model's
    repeated_share: float  # of prompt tokens: what an endless cache would hit
    least_loaded: Outcome
    sticky: Outcome
    image_first: Outcome | None  # under sticky, if images repeat after text that differs
    batch: Outcome | None  # as `limpet batch` would send them, unless some come from a log
    is_reordered: bool  # whether that is another order than the file's

    @property
    def gpu_seconds_saved(self) -> float:
        return self.least_loaded.gpu_seconds - self.sticky.gpu_seconds


@dataclass
class _Run:
    """The totals of one policy on one fleet."""

    work: list[float]  # by engine
    hits: int
    tokens: int
    distinct_tokens: int
    re_encoding_seconds: float
    waits: list[float]


def measure_gain(
    fleets: Sequence[Fleet], routers: Mapping[int, int], on_progress: Callable[[float], None]
) -> Gain:
    """`on_progress` is told each further share of the work that is done."""
    blind, sticky, reordered, speeds = [], [], [], []
    # A log's requests came when their senders wanted them, so nobody could have sorted them.
    is_job = not any(request.stay for fleet in fleets for request in fleet.requests)
    as_job, is_reordered = [], False
    for fleet in fleets:
        stretch = pick_stretch(fleet.requests)
        speeds.append(speed := _fit_speed(Fleet(fleet.engines, stretch, fleet.clients), routers))
        traffic = build_traffic(stretch, routers, fleet.clients, speed)
        blind.append(_play(traffic, "least-loaded", fleet.engines, speed))
        on_progress(0.3 / len(fleets))
        sticky.append(run := _play(traffic, "sticky", fleet.engines, speed))
        if moved := put_images_first(stretch):
            traffic = build_traffic(moved, routers, fleet.clients, speed)
            run = _play(traffic, "sticky", fleet.engines, speed)
        reordered.append(run)
        on_progress(0.4 / len(fleets))
        if is_job:
            planned = plan(fleet.requests)
            is_reordered |= planned != fleet.requests
            as_job.append(_play_job(sample(planned, len(stretch)), fleet.engines, blind[-1].tokens))
        on_progress(0.3 / len(fleets))
    return Gain(
        requests=sum(len(run.waits) for run in blind),
        speed=max(speeds),
        repeated_share=1 - sum(r.distinct_tokens for r in blind) / sum(r.tokens for r in blind),
        least_loaded=_add_up(blind),
        sticky=_add_up(sticky),
        image_first=None if reordered == sticky else _add_up(reordered),
        batch=_add_up(as_job) if is_job else None,
        is_reordered=is_reordered,
    )


def _play_job(planned: Sequence[Recorded], names: Sequence[str], tokens: int) -> _Run:
    """A sample of a long job is not the other rows' requests, so it is scaled to their `tokens`."""
    run = _play(build_traffic(planned, {}, OPEN_PER_ENGINE * len(names), 1), "sticky", names, 1)
    scale = tokens / run.tokens
    return replace(
        run,
        work=[seconds * scale for seconds in run.work],
        hits=round(run.hits * scale),
        tokens=tokens,
        re_encoding_seconds=run.re_encoding_seconds * scale,
    )


def _fit_speed(fleet: Fleet, routers: Mapping[int, int]) -> float:
    """The log's engines carried its load, so the model's must. Or waits would grow without end."""
    if not (rate := peak_rate(fleet.requests)):
        return 1
    sizer = Sizer(fleet.requests)
    speed_per_second = rate / len(fleet.requests) / len(fleet.engines) / _MOST_BUSY
    speed = speed_per_second * sum(
        part.tokens * _seconds_per_token(part.media is not None)
        for request in fleet.requests
        for part in sizer.parts(request)
    )
    if speed <= 1:
        return 1
    # That speed would do with no cache. A trial shows how much work is left with one.
    traffic = build_traffic(fleet.requests, routers, fleet.clients, speed)
    trial = _play(traffic, "least-loaded", fleet.engines, speed)
    return max(1, speed_per_second * sum(trial.work) * speed)


def _play(traffic: Traffic, policy: PolicyName, names: Sequence[str], speed: float) -> _Run:
    clock = SimulatedClock()
    engines = [GpuEngine(clock, speed) for _ in names]
    last_router = max((arrival.router or 0 for arrival in traffic.arrivals), default=0)
    # The other policy stands for a plain balancer, which sends every file whole.
    is_limpet = policy == "sticky"
    routers = [
        LimpetRouter(clock, policy, names, sends_names=is_limpet) for _ in range(last_router + 1)
    ]
    servers = [ApiServer(clock, engine, speed) for engine in engines]
    timings = World(clock, servers, routers).play(traffic)

    requests = [arrival.request for arrival in traffic.arrivals]
    requests += (each for bursts in traffic.sessions for burst in bursts for each in burst.requests)
    parts = {part for request in requests for part in request.parts}
    images = {part.media: part.tokens for part in parts if part.media is not None}
    work = [engine.work_seconds for engine in engines]
    hits, tokens = sum(e.hits for e in engines), sum(e.queries for e in engines)
    text, image = _seconds_per_token(False), _seconds_per_token(True)
    without_re_encoding = ((tokens - hits) * text + sum(images.values()) * (image - text)) / speed
    return _Run(
        work,
        hits,
        tokens,
        distinct_tokens=sum(part.tokens for part in parts),
        re_encoding_seconds=max(0, sum(work) - without_re_encoding) if images else 0,
        waits=[timing.first_token - timing.sent for timing in timings],
    )


@cache
def _seconds_per_token(is_image: bool) -> float:
    """What the model charges for a prompt's token that is in no cache."""
    engine = GpuEngine(clock := SimulatedClock())
    request = Request([Part(0, 1, 0 if is_image else None)], 1, RoutingHints())
    engine.submit(Job(request, lambda: None, lambda: None))
    clock.run()
    return engine.work_seconds


def _add_up(runs: Sequence[_Run]) -> Outcome:
    work = sum(sum(run.work) for run in runs)
    return Outcome(
        gpu_seconds=work,
        cached_share=sum(run.hits for run in runs) / sum(run.tokens for run in runs),
        p90_wait_seconds=percentile([wait for run in runs for wait in run.waits], 90),
        imbalance=sum(max(run.work) * len(run.work) for run in runs) / work,
        re_encoding_seconds=sum(run.re_encoding_seconds for run in runs),
    )
