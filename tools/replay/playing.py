"""Plays traffic through one kind of router to simulated engines, and totals what it cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from limpet.router.placement.sticky import PolicyName
from limpet.tools.simulator.api_server import ApiServer
from limpet.tools.simulator.clock import SimulatedClock
from limpet.tools.simulator.limpet_router import LimpetRouter
from limpet.tools.simulator.profile import EngineProfile
from limpet.tools.simulator.traffic import Traffic
from limpet.tools.simulator.world import Timing, World

_LONG_QUEUE = 0.05  # of all the requests
_LONG_BACKLOG = 5  # seconds


class Router(NamedTuple):
    """Which of Limpet's means a simulated router uses."""

    policy: PolicyName
    in_order: bool
    sends_names: bool


PLAIN_BALANCER = Router("least-loaded", in_order=True, sends_names=False)
LIMPET = Router("sticky", in_order=False, sends_names=True)


@dataclass(frozen=True)
class Run:
    """The totals of one router on one fleet."""

    work: list[float]  # seconds on prompts, by engine
    cpu_seconds: float  # of the API servers
    hits: int
    tokens: int
    distinct_tokens: int
    re_encoding_seconds: float
    waits: list[float]
    seconds: float  # until the last answer
    is_overloaded: bool


def play(traffic: Traffic, router: Router, names: Sequence[str], profile: EngineProfile) -> Run:
    clock = SimulatedClock()
    servers = [ApiServer(clock, profile) for _ in names]
    last_router = max((arrival.router or 0 for arrival in traffic.arrivals), default=0)
    policy, in_order, sends_names = router
    routers = [
        LimpetRouter(clock, policy, names, sends_names=sends_names, in_order=in_order)
        for _ in range(last_router + 1)
    ]
    timings = World(clock, servers, routers).play(traffic)

    requests = [arrival.request for arrival in traffic.arrivals]
    requests += (each for bursts in traffic.sessions for burst in bursts for each in burst.requests)
    parts = {part for request in requests for part in request.parts}
    files = {part.media: part.tokens for part in parts if part.media is not None}
    engines = [server.engine for server in servers]
    encoded_again = sum(engine.encoded for engine in engines) - sum(files.values())
    return Run(
        work=[engine.work_seconds for engine in engines],
        cpu_seconds=sum(server.cpu_seconds for server in servers),
        hits=sum(engine.hits for engine in engines),
        tokens=sum(engine.queries for engine in engines),
        distinct_tokens=sum(part.tokens for part in parts),
        re_encoding_seconds=max(0, encoded_again) * profile.encode,
        waits=[timing.first_token - timing.sent for timing in timings],
        seconds=max(timing.ended for timing in timings),
        is_overloaded=not traffic.sessions and _falls_behind(timings),
    )


def _falls_behind(timings: Sequence[Timing]) -> bool:
    """Whether a long queue is left when the last request arrives.

    Clients that wait for their answers slow down with the fleet, so they cannot overload it.
    """
    last_sent = timings[-1].sent
    unserved = sum(timing.first_token > last_sent for timing in timings)
    backlog = max(timing.first_token for timing in timings) - last_sent
    return unserved > _LONG_QUEUE * len(timings) and backlog > _LONG_BACKLOG
