"""Plays traffic through one kind of router to simulated engines, and totals what it cost."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from limpet.router.placement.sticky import PolicyName
from limpet.tools.simulator.api_server import ApiServer
from limpet.tools.simulator.clock import SimulatedClock
from limpet.tools.simulator.limpet_router import LimpetRouter
from limpet.tools.simulator.profile import EngineProfile
from limpet.tools.simulator.traffic import Traffic
from limpet.tools.simulator.world import Timing, World

_LONGEST_BURST = 10  # seconds; traffic that ends sooner shows no trend
_GROWTH = 0.025  # of all the requests: what a queue gains in half the time if 5% are not served
_CHANCE = 5  # requests by which any queue may grow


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
    most_unanswered: int  # the most requests that had no first token yet, at any one moment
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

    parts = {part for request in traffic.requests for part in request.parts}
    files = {part.media: part.tokens for part in parts if part.media is not None}
    engines = [server.engine for server in servers]
    encoded_again = sum(engine.encoded for engine in engines) - sum(files.values())
    unanswered = _count_unanswered(timings)
    return Run(
        work=[engine.work_seconds for engine in engines],
        cpu_seconds=sum(server.cpu_seconds for server in servers),
        hits=sum(engine.hits for engine in engines),
        tokens=sum(engine.queries for engine in engines),
        distinct_tokens=sum(part.tokens for part in parts),
        re_encoding_seconds=max(0, encoded_again) * profile.encode,
        waits=[timing.first_token - timing.sent for timing in timings],
        seconds=max(timing.ended for timing in timings),
        most_unanswered=max(unanswered),
        is_overloaded=not traffic.sessions and _falls_behind(timings, unanswered, len(names)),
    )


def _count_unanswered(timings: Sequence[Timing]) -> list[int]:
    """How many requests have no first token yet, just after each is sent."""
    answered = sorted(timing.first_token for timing in timings)
    return [sent - bisect_left(answered, timing.sent) for sent, timing in enumerate(timings, 1)]


def _falls_behind(timings: Sequence[Timing], unanswered: Sequence[int], engines: int) -> bool:
    """Whether the queue keeps growing, from the second quarter of the time to the last.

    It goes by the queue at its shortest, so a burst that is worked off does not count, however
    long that takes. Clients that wait for their answers slow down, so they overload no fleet.
    """
    first = timings[0]
    quarter = (timings[-1].sent - first.sent) / 4
    # Even on idle engines, the queue grows for as long as the first request takes.
    if quarter < max(_LONGEST_BURST / 4, first.first_token - first.sent):
        return False

    def shortest_queue(since: float, until: float) -> int:
        # A prompt that has an engine to itself is not queued, however many the busy hour brings.
        queues = (
            max(0, count - engines)
            for count, timing in zip(unanswered, timings, strict=True)
            if since <= timing.sent - first.sent < until
        )
        return min(queues, default=0)

    growth = shortest_queue(3 * quarter, inf) - shortest_queue(quarter, 2 * quarter)
    return growth > max(_CHANCE, _GROWTH * len(timings))
