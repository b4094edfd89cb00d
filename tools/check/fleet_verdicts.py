"""Judges the engines as a fleet: their ranks, their likeness, and the router before them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from limpet.router.placement.policy import Reason

from .findings import Finding, Level, some_of
from .measurements import EngineRecord, Routing, Sample
from .timing import best, duration

_MOVED_BY_LOAD = (Reason.SPILLED, Reason.SPREAD, Reason.DRAINED, Reason.FAILOVER)
_SLOWER_BY_TIMES, _SLOWER_BY_SECONDS = 2, 0.05
_VALUES_SHOWN = 4


def judge_ranks(engines: Sequence[EngineRecord]) -> Iterator[Finding]:
    found = {engine.server: engine.ranks_found for engine in engines if engine.ranks_found}
    for engine in engines:
        given, actual, server = engine.ranks_given, found.get(engine.server), (engine.server,)
        if actual is None:
            if given and engine.at_once:
                message = f"Ranks 0 to {given - 1} are in use. It did not show if it has more."
                remedy = "Give --admin-key or --engine, so that its metrics can be read."
                yield Finding(Level.UNCLEAR, "data-parallel-size", message, remedy, server)
        elif (given or 1) != actual:
            remedy = f"Set --data-parallel-size to {actual}."
            if actual == 1:
                remedy = "Leave out --data-parallel-size."
            message = _wrong_size(given, actual)
            yield Finding(Level.FAULT, "data-parallel-size", message, remedy, server)


def _wrong_size(given: int | None, actual: int) -> str:
    has = "The server has " + ("one rank" if actual == 1 else f"{actual} ranks")
    if given is None:
        return f"{has} but is treated as one engine, so it scatters an image's repeats over them."
    effect = "the others get no work" if given < actual else "requests go to ranks that it lacks"
    return f"{has} but --data-parallel-size is {given}, so {effect}."


def judge_likeness(engines: Sequence[EngineRecord]) -> Iterator[Finding]:
    if spread := _spread(engines, lambda engine: engine.model):
        remedy = "If that is intended, name one with --model. An image is cached for one model."
        yield Finding(Level.WARNING, "models", f"The engines' models differ: {spread}.", remedy)
    by_model = defaultdict(list)
    for engine in engines:
        by_model[engine.model].append(engine)
    for peers in by_model.values():
        yield from _judge_peers(peers)
        yield from _judge_speed(peers)


def _judge_peers(peers: Sequence[EngineRecord]) -> Iterator[Finding]:
    alike = "Start them all with the same model and flags."
    if spread := _spread(peers, _prompt_tokens):
        message = (
            f"The same request comes to different numbers of prompt tokens: {spread}. "
            "So an answer depends on which engine gives it."
        )
        remedy = f"{alike} Compare --mm-processor-kwargs and --chat-template."
        yield Finding(Level.FAULT, "prompt-tokens", message, remedy)
    if spread := _spread(peers, lambda engine: engine.max_model_len):
        message = f"--max-model-len differs: {spread}. So a long request fails on only some."
        yield Finding(Level.FAULT, "max-model-len", message, alike)
    if spread := _spread(peers, lambda engine: engine.weights):
        message = f"One model name is loaded from different places: {spread}."
        yield Finding(Level.WARNING, "weights", message, "See that they hold the same weights.")
    if spread := _spread(peers, lambda engine: engine.version):
        message = f"The engines' versions differ: {spread}."
        yield Finding(Level.WARNING, "versions", message, "Run one version, outside an upgrade.")


def _prompt_tokens(engine: EngineRecord) -> int | None:
    return engine.at_once.new_image[0].prompt_tokens if engine.at_once else None


def _spread(engines: Sequence[EngineRecord], value_of: Callable[[EngineRecord], object]) -> str:
    """Which engines have which value, or nothing if all that have one agree."""
    names = defaultdict(list)
    for engine in engines:
        if (value := value_of(engine)) is not None:
            names[value].append(engine.name)
    if len(names) < 2:
        return ""
    groups = [f"{value} on {some_of(group)}" for value, group in names.items()]
    return "; ".join(groups[:_VALUES_SHOWN]) + ("; and others" if groups[_VALUES_SHOWN:] else "")


def _judge_speed(peers: Sequence[EngineRecord]) -> Iterator[Finding]:
    """Slow means that an engine's best time is far above a typical engine's worst."""
    times = {engine.name: engine.at_once.new_image for engine in peers if engine.at_once}
    if not times:
        return
    typical = sorted(times.values(), key=best)[(len(times) - 1) // 2]
    worst = max(sample.seconds for sample in typical)
    limit = max(_SLOWER_BY_TIMES * worst, worst + _SLOWER_BY_SECONDS)
    if slow := {name: best(samples) for name, samples in times.items() if best(samples) > limit}:
        message = (
            f"A new image takes at least {duration(min(slow.values()))}, "
            f"against {duration(best(typical))} on a typical engine."
        )
        remedy = "If that is slower hardware and not a passing load, lower the engine's weight."
        yield Finding(Level.WARNING, "speed", message, remedy, tuple(slow))


def judge_routing(routing: Routing) -> Iterator[Finding]:
    if routing.engines < 2:
        return
    moved = [visit for visit in routing.visits if len({sample.engine for sample in visit}) > 1]
    seen = f"Repeats of {len(moved)} of {len(routing.visits)} pictures reached another engine"
    if routing.policy != "sticky":
        message = f"The router's policy is {routing.policy}, which ignores images. {seen}."
        yield Finding(Level.FAULT, "routing", message, "Start it with --policy sticky.")
    elif not all(map(_was_moved_by_load, moved)):
        remedy = "If several routers share this address, give them the same engines and weights."
        yield Finding(Level.FAULT, "routing", f"{seen}, and not because of load.", remedy)
    elif moved:
        message = f"{seen}, because engines were busy or down."
        yield Finding(Level.UNCLEAR, "routing", message, "Check again when they are quieter.")
    elif not routing.visits:
        message = "The requests that test where the router sends a repeat all failed."
        yield Finding(Level.UNCHECKED, "routing", message)


def _was_moved_by_load(visit: Sequence[Sample]) -> bool:
    return any(sample.reason in _MOVED_BY_LOAD for sample in visit)
