"""How full each model's engines are, and how many requests wait for them: what to scale on."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean

from ..fleet.engine import Engine
from ..fleet.pool import ModelPool
from ..http.headers import Priority
from ..scheduler.scheduler import Scheduler
from .cache_stats import FleetCacheStats


@dataclass(frozen=True)
class ModelLoad:
    """One model at one moment, as this router sees it."""

    engines_up: int
    waiting: dict[Priority, int]
    saturation: float  # from 0 to 1


def model_loads(scheduler: Scheduler, caches: FleetCacheStats) -> dict[str, ModelLoad]:
    """Has every listed model, even an idle one, and `OTHER_MODEL` for engines that list none."""
    catalog = scheduler.catalog
    waiting = defaultdict[ModelPool, Counter[Priority]](Counter)
    for pool in catalog.pools:
        waiting[catalog.reported_as(pool)].update(each.priority for each in pool.waiting)
    saturations = {
        engine: 1.0 if scheduler.queue.is_full(engine) else _fullness(engine, caches)
        for engine in scheduler.fleet.engines
        if engine.healthy
    }

    def load(pool: ModelPool) -> ModelLoad:
        up = [saturations[engine] for engine in pool.listed_by if engine in saturations]
        queue = {priority: waiting[pool][priority] for priority in Priority}
        return ModelLoad(len(up), queue, fmean(up) if up else float(any(queue.values())))

    pools = sorted([*catalog.listed.values(), catalog.unlisted], key=attrgetter("name"))
    return {pool.name: load(pool) for pool in pools}


def _fullness(engine: Engine, caches: FleetCacheStats) -> float:
    """The share in use of its KV memory, its seats or `--max-in-flight`, whichever is most."""
    stats = caches.stats.get(engine)
    kv_usage = (stats and stats.latest.kv_usage) or 0.0
    seats = stats and stats.latest.seats
    seated = (stats.latest.running or 0) / seats if stats and seats else 0.0
    return min(1.0, max(kv_usage, seated, engine.in_flight / engine.capacity))
