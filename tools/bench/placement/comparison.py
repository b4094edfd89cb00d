"""Runs each contender on each workload and trace, with GPU engines, and finds its lead."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from random import Random

import uvloop

from limpet.router.media.hints import RoutingHints, read_hints
from limpet.router.placement.sticky import POLICY_NAMES
from limpet.tools.reporting.tables import progress_bar
from limpet.tools.simulator.api_server import ApiServer
from limpet.tools.simulator.clock import SimulatedClock
from limpet.tools.simulator.engine import Server
from limpet.tools.simulator.gpu_engine import GpuEngine
from limpet.tools.simulator.limpet_router import LimpetRouter, numbered_engines
from limpet.tools.simulator.profile import ESTIMATE
from limpet.tools.simulator.rivals import RULES, RivalRouter, least_loaded
from limpet.tools.simulator.routers import RouterModel
from limpet.tools.simulator.traffic import Arrival, Burst, Part, Request, Traffic
from limpet.tools.simulator.world import Timing, World

from .gpu_live import Overhead, affordable_speed, play_workload_live
from .prompts import Piece, body_of, parts_of
from .score import Score
from .settings import PlacementSettings
from .traces import read_trace, workload_of
from .workloads import WORKLOADS, Ask, Workload

RIVALS = {"least-loaded": least_loaded, **RULES}
_TRACE_CLIENTS_PER_ENGINE = 4


@dataclass(frozen=True)
class Result:
    """One contender's run. A rival has no lead, and only a live run has an overhead."""

    workload: str
    contender: str
    routers: int
    score: Score
    lead: float | None = None  # over the best rival
    overhead: Overhead | None = None
    lead_at_equal_delay: float | None = None  # if that rival had this run's delay too


def compare(settings: PlacementSettings) -> list[Result]:
    results: list[Result] = []
    runs = (len(settings.workload) + len(settings.trace)) * len(settings.routers)
    with progress_bar() as progress:
        task = progress.add_task("", total=runs)
        for name, workload in _workloads(settings):
            progress.update(task, description=name)
            contest = _Contest(name, _fitted(workload, settings), settings)
            for routers in settings.routers:
                results += contest.run(routers)
                progress.advance(task)
    return results


def _workloads(settings: PlacementSettings) -> Iterator[tuple[str, Workload]]:
    # Read first, so that a bad file does not wait for the runs before it.
    traces = [(path, read_trace(path, settings.if_given("requests"))) for path in settings.trace]
    for name in settings.workload:
        yield name, WORKLOADS[name](Random(f"{settings.seed} {name}"), settings.engines / 8)
    clients = _TRACE_CLIENTS_PER_ENGINE * settings.engines
    for path, lines in traces:
        rng = Random(f"{settings.seed} trace")
        yield path.name, workload_of(lines, rng, settings.trace_speed, clients)


def _fitted(workload: Workload, settings: PlacementSettings) -> Workload:
    """With the number of requests, the clients and the pace that the flags ask for."""
    sessions = workload.sessions
    if most := settings.if_given("requests"):
        sizes = (sum(len(ask.answers) for ask in session) for session in sessions)
        sessions = sessions[: 1 + sum(total < most for total in accumulate(sizes))]
    times = [time / settings.engine_speed for time in workload.times[: len(sessions)]]
    clients = 0 if times else settings.if_given("clients") or workload.clients
    return Workload(sessions, times, clients, workload.is_streamed)


class _Contest:
    """One workload, which every contender meets alike. The rivals are always simulated."""

    def __init__(self, name: str, workload: Workload, settings: PlacementSettings) -> None:
        self._name = name
        self._workload = workload
        self._settings = settings
        self._traffic = _traffic_of(workload, has_hints=not settings.live)

    def run(self, routers: int) -> Iterator[Result]:
        contenders = self._settings.contender
        rivals = {name: self._score(name, routers) for name in contenders if name in RIVALS}
        best = max(rivals, key=lambda name: rivals[name].merit, default=None)
        for name in contenders:
            if name in rivals:
                yield Result(self._name, name, routers, rivals[name])
                continue
            score, overhead = self._play(name, routers)
            lead = at_equal_delay = None
            if best:
                lead = score.merit / rivals[best].merit
            if best and overhead:
                delayed = self._delayed(rivals[best], best, routers, overhead)
                at_equal_delay = score.merit / delayed.merit
            yield Result(self._name, name, routers, score, lead, overhead, at_equal_delay)

    def _play(self, contender: str, routers: int) -> tuple[Score, Overhead | None]:
        workload, settings = self._workload, self._settings
        if not settings.live:
            return self._score(contender, routers), None
        if not (speed := settings.if_given("speed")):
            pilot, _ = self._simulate("lmetric", routers, self._traffic)
            speed = affordable_speed(workload, pilot, routers * settings.engines)
        gc.freeze()  # or a collection would stall the loop while it walks the whole workload
        try:
            return uvloop.run(play_workload_live(workload, contender, routers, speed, settings))
        finally:
            gc.unfreeze()

    def _delayed(self, score: Score, rival: str, routers: int, overhead: Overhead) -> Score:
        """A wait grows by the real delay. A client that waits loses it at the clock's speed."""
        if score.p90_wait is not None:
            return replace(score, p90_wait=score.p90_wait + overhead.delay)
        pause = overhead.delay * overhead.clock_speed
        sessions = [[Burst(one.requests, pause) for one in each] for each in self._traffic.sessions]
        paused = replace(self._traffic, sessions=sessions)
        return Score.of(*self._simulate(rival, routers, paused), is_timed=False)

    def _score(self, contender: str, routers: int) -> Score:
        timings, engines = self._simulate(contender, routers, self._traffic)
        return Score.of(timings, engines, is_timed=bool(self._workload.times))

    def _simulate(
        self, contender: str, routers: int, traffic: Traffic
    ) -> tuple[list[Timing], list[GpuEngine]]:
        settings, clock = self._settings, SimulatedClock()
        names = numbered_engines(settings.engines)
        profile = ESTIMATE.faster(settings.engine_speed)
        ties = Random(settings.seed + 1)  # not the world's seed, which picks the routers

        def router() -> RouterModel:
            if contender in RIVALS:
                return RivalRouter(RIVALS[contender], len(names), profile.kv_tokens, ties)
            if contender == "send-whole":
                return LimpetRouter(clock, "sticky", names)
            assert contender in POLICY_NAMES, "a peer runs only live"
            return LimpetRouter(clock, contender, names, sends_names=not settings.live)

        servers: Sequence[Server]
        if settings.live:  # A live run's stand-ins decode nothing.
            servers = engines = [GpuEngine(clock, profile) for _ in names]
        else:
            servers = api_servers = [ApiServer(clock, profile) for _ in names]
            engines = [each.engine for each in api_servers]
        world = World(clock, servers, [router() for _ in range(routers)], settings.seed)
        return world.play(traffic), engines


def _traffic_of(workload: Workload, *, has_hints: bool) -> Traffic:
    """Hints take a real body each, so they are read only if a simulated Limpet needs them."""
    no_hints = RoutingHints()

    @cache
    def read(pieces: tuple[Piece, ...]) -> tuple[Sequence[Part], RoutingHints]:
        hints = read_hints(body_of(pieces, stream=workload.is_streamed)) if has_hints else no_hints
        return parts_of(pieces), hints

    def burst_of(ask: Ask) -> Burst:
        parts, hints = read(tuple(ask.pieces))
        return Burst([Request(parts, tokens, hints) for tokens in ask.answers])

    sessions = [list(map(burst_of, session)) for session in workload.sessions]
    if not workload.times:
        return Traffic(sessions=sessions, clients=workload.clients)
    timed = zip(workload.times, sessions, strict=True)
    return Traffic([Arrival(time, each) for time, (burst,) in timed for each in burst.requests])
