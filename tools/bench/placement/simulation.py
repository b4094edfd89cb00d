"""Plays a shape through the router's own policies to image engines, on a simulated clock."""

from xxhash import xxh3_64_intdigest

from limpet.router.placement.sticky import PolicyName
from limpet.tools.simulator.clock import Clock, SimulatedClock
from limpet.tools.simulator.engine import Job
from limpet.tools.simulator.image_engine import ImageCache, ImageEngine
from limpet.tools.simulator.limpet_router import LimpetRouter, numbered_engines
from limpet.tools.simulator.traffic import Burst, Part, Request, Traffic
from limpet.tools.simulator.world import World

from .outcome import Outcome
from .settings import PlacementSettings
from .workload import Step


class _PooledEngine(ImageEngine):
    """Shows each request to `pooled` too, to learn what one cache for the fleet would hit."""

    def __init__(self, clock: Clock, settings: PlacementSettings, pooled: ImageCache) -> None:
        super().__init__(clock, settings.engine_speed, settings.cache_images)
        self._pooled = pooled

    def submit(self, job: Job) -> None:
        self._pooled.count_misses(part.media for part in job.request.parts)
        super().submit(job)


def simulate(
    sessions: list[list[Step]], policy: PolicyName, routers: int, settings: PlacementSettings
) -> Outcome:
    clock, pooled = SimulatedClock(), ImageCache(settings.cache_images * settings.engines)
    names = numbered_engines(settings.engines)
    engines = [_PooledEngine(clock, settings, pooled) for _ in names]
    models = [LimpetRouter(clock, policy, names) for _ in range(routers)]
    bursts = [list(map(burst_of, session)) for session in sessions]
    traffic = Traffic(sessions=bursts, clients=settings.clients)
    timings = World(clock, engines, models, settings.seed).play(traffic)
    waits = [timing.first_token - timing.sent for timing in timings]
    return Outcome.of([engine.cache for engine in engines], pooled, waits, clock.now)


def burst_of(step: Step) -> Burst:
    """An image engine makes a token in a millisecond, and cares for no prefix or size."""
    keys = (xxh3_64_intdigest(image.encode()) for image in step.images)
    parts = [Part(prefix=key, tokens=1, media=key) for key in keys]
    return Burst([Request(parts, tokens, step.hints) for tokens in step.decode_ms], step.pause)
