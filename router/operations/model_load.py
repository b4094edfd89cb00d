"""How full each model's engines are, and how many requests wait for them: what to scale on."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

from ..fleet.engine import Engine
from ..fleet.fleet import Fleet
from ..placement.priority import Priority
from ..queue.dispatcher import Dispatcher
from .cache_stats import FleetCacheStats

OTHER_MODEL = "(other)"  # stands for every name that no engine lists, and for none


@dataclass(frozen=True)
class ModelLoad:
    """One model at one moment, as this router sees it."""

    engines_up: int
    waiting: dict[Priority, int]
    saturation: float  # from 0 to 1


def engines_by_model(fleet: Fleet) -> dict[str, list[Engine]]:
    """An engine that is down keeps the models that it last listed."""
    engines = defaultdict(list)
    for engine in fleet.engines:
        for model in engine.listing.cards if engine.listing else ():
            engines[model].append(engine)
    return dict(engines)


def model_loads(
    fleet: Fleet, dispatcher: Dispatcher, caches: FleetCacheStats
) -> dict[str, ModelLoad]:
    """Has every listed model, even an idle one, and `OTHER_MODEL` for engines that list none."""
    engines = engines_by_model(fleet)
    # With one model, a request waits for its engines whatever name it gives.
    unlisted = next(iter(engines)) if len(engines) == 1 else OTHER_MODEL
    waiting = Counter(
        (ticket.model if ticket.model in engines else unlisted, ticket.priority)
        for ticket in dispatcher.tickets
    )
    engines[OTHER_MODEL] = [e for e in fleet.engines if e.listing and not e.listing.cards]
    saturations = {
        engine: 1.0 if dispatcher.is_full(engine) else _fullness(engine, caches)
        for engine in fleet.engines
        if engine.healthy
    }

    def load(model: str) -> ModelLoad:
        up = [saturations[engine] for engine in engines[model] if engine.healthy]
        queue = {priority: waiting[model, priority] for priority in Priority}
        return ModelLoad(len(up), queue, fmean(up) if up else float(any(queue.values())))

    return {model: load(model) for model in sorted(engines)}


def _fullness(engine: Engine, caches: FleetCacheStats) -> float:
    """Of its KV memory or of `--max-in-flight`. The router's own limit only follows the load."""
    stats = caches.stats.get(engine)
    kv_usage = (stats and stats.latest.kv_usage) or 0.0
    return min(1.0, max(kv_usage, engine.in_flight / engine.capacity))
