"""How full each model's engines are, and how many requests wait for them: what to scale on."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from ..fleet.engine import Engine
from ..http.headers import Priority
from ..scheduler.scheduler import Scheduler
from .cache_stats import FleetCacheStats

OTHER_MODEL = "(other)"  # stands for every name that no engine lists, and for none


@dataclass(frozen=True)
class ModelLoad:
    """One model at one moment, as this router sees it."""

    engines_up: int
    waiting: dict[Priority, int]
    saturation: float  # from 0 to 1


def model_loads(scheduler: Scheduler, caches: FleetCacheStats) -> dict[str, ModelLoad]:
    """Has every listed model, even an idle one, and `OTHER_MODEL` for engines that list none."""
    fleet, queue = scheduler.fleet, scheduler.queue
    engines = dict(scheduler.catalog.listed)
    # With one model, a request waits for its engines whatever name it gives.
    unlisted = next(iter(engines)) if len(engines) == 1 else OTHER_MODEL
    waiting = Counter(
        (ticket.model if ticket.model in engines else unlisted, ticket.priority)
        for ticket in queue.tickets
    )
    engines[OTHER_MODEL] = [e for e in fleet.engines if e.listing and not e.listing.models]
    saturations = {
        engine: 1.0 if queue.is_full(engine) else _fullness(engine, caches)
        for engine in fleet.engines
        if engine.healthy
    }
    groups = {id(each): each for each in engines.values()}  # adapters share theirs
    ups = {key: [saturations[e] for e in each if e.healthy] for key, each in groups.items()}

    def load(model: str) -> ModelLoad:
        up = ups[id(engines[model])]
        queue = {priority: waiting[model, priority] for priority in Priority}
        return ModelLoad(len(up), queue, fmean(up) if up else float(any(queue.values())))

    return {model: load(model) for model in sorted(engines)}


def _fullness(engine: Engine, caches: FleetCacheStats) -> float:
    """Of its KV memory, its seats or `--max-in-flight`. The router's limit only follows load."""
    stats = caches.stats.get(engine)
    kv_usage = (stats and stats.latest.kv_usage) or 0.0
    seats = stats and stats.latest.seats
    seated = (stats.latest.running or 0) / seats if stats and seats else 0.0
    return min(1.0, max(kv_usage, seated, engine.in_flight / engine.capacity))
