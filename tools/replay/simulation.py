"""Counts each policy's hits in plain caches of images, at several sizes.

A hit does not shorten a request here. So placement is the same at every size, and is done once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import heapreplace
from random import Random

from limpet.router.placement.sticky import PolicyName
from limpet.tools.simulator.clock import SimulatedClock
from limpet.tools.simulator.engine import Job
from limpet.tools.simulator.image_engine import ImageCache
from limpet.tools.simulator.limpet_router import LimpetRouter
from limpet.tools.simulator.traffic import Arrival, Part, Request, Traffic
from limpet.tools.simulator.world import World

from .fleets import Fleet
from .sizes import Sizer

POLICIES: tuple[PolicyName, ...] = ("round-robin", "least-loaded", "sticky")
POOLED = "pooled"
LABELS = {
    "round-robin": "round robin",
    "least-loaded": "least-loaded",
    "sticky": "sticky",
    POOLED: "one pooled cache",
}

HitRates = dict[int, dict[str, float]]  # by cache size, then by policy
_Images = tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class _TimedRequest(Request):
    """A request that takes as long on any engine."""

    first_token: float
    end: float


class _TimedEngine:
    """Keeps each request for its given time, and notes its images."""

    def __init__(self, clock: SimulatedClock) -> None:
        self.work_seconds = 0.0
        self.hits = self.queries = 0
        self.uses: list[_Images] = []
        self._clock = clock

    def submit(self, job: Job) -> None:
        request, now = job.request, self._clock.now
        assert isinstance(request, _TimedRequest)
        self.uses.append(request.hints.media)
        self._clock.call_at(max(now, min(request.first_token, request.end)), job.on_first_token)
        self._clock.call_at(max(now, request.end), job.on_end)

    def gauges(self) -> None:
        return None


def simulate(
    fleets: Sequence[Fleet],
    routers: Mapping[int, int],
    sizes: Sequence[int],
    on_progress: Callable[[float], None],
) -> HitRates:
    """`on_progress` is told each further share of the work that is done."""
    images = sum(len(request.hints.media) for fleet in fleets for request in fleet.requests)
    if not images:
        return {}
    hits = {size: dict.fromkeys([*POLICIES, POOLED], 0) for size in sizes}
    for fleet in fleets:
        arrivals = _schedule(fleet, routers)
        for name, by_cache, scale in _placements(arrivals, fleet.engines):
            share = sum(len(used) for uses in by_cache for used in uses) / images
            for size in sizes:
                hits[size][name] += sum(_count_hits(uses, size * scale) for uses in by_cache)
                on_progress(share / len(sizes) / len(hits[size]))
    return {size: {name: n / images for name, n in row.items()} for size, row in hits.items()}


def _schedule(fleet: Fleet, routers: Mapping[int, int]) -> list[Arrival]:
    """Logged requests keep their times. The rest follow, each sent by the next free client."""
    sizer, rng = Sizer(fleet.requests), Random(0)
    last_end = max((request.stay.end for request in fleet.requests if request.stay), default=0)
    free_at = [last_end] * fleet.clients
    arrivals = []
    for request in fleet.requests:
        if stay := request.stay:
            start, end, router = stay.start, stay.end, routers[stay.file]
        else:  # with equal lengths, least-loaded would fall into step with round robin
            end = free_at[0] + rng.uniform(0.5, 1.5)
            start, router = heapreplace(free_at, end), 0
        tokens = request.prompt_tokens or sum(part.tokens for part in sizer.parts(request))
        first_token = (stay and stay.first_token) or start
        timed = _TimedRequest(
            (Part(0, tokens),), 0, request.hints, first_token=first_token, end=end
        )
        arrivals.append(Arrival(start, timed, router))
    return sorted(arrivals, key=lambda arrival: arrival.time)


def _placements(
    arrivals: Sequence[Arrival], engines: Sequence[str]
) -> Iterator[tuple[str, list[list[_Images]], int]]:
    """For each policy: what each cache is asked for, and how many engines' room a cache has."""
    for policy in POLICIES:
        yield policy, _place(arrivals, policy, engines), 1
    yield POOLED, [[arrival.request.hints.media for arrival in arrivals]], len(engines)


def _place(
    arrivals: Sequence[Arrival], policy: PolicyName, names: Sequence[str]
) -> list[list[_Images]]:
    clock = SimulatedClock()
    engines = [_TimedEngine(clock) for _ in names]
    last_router = max(arrival.router or 0 for arrival in arrivals)
    routers = [LimpetRouter(clock, policy, names) for _ in range(last_router + 1)]
    World(clock, engines, routers).play(Traffic(arrivals))
    return [engine.uses for engine in engines]


def _count_hits(uses: Iterable[_Images], capacity: int) -> int:
    cache = ImageCache(capacity)
    for images in uses:
        cache.count_misses(images)
    return cache.hits
