"""Says which tests a check did not run, and why. A test has the name of its finding's code."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from .cache_verdicts import has_prefix_hits
from .measurements import AtOnce, EngineRecord, Measurements
from .timing import threshold

_AFTER_OTHERS = ("encoder-later", "evicted")
_ENCODER = ("encoder", *_AFTER_OTHERS)
_CACHES = ("prefix-cache", "image-cache", "block-size", "by-name", *_ENCODER)
_OF_AN_ENGINE = ("timing", *_CACHES)
_COMPARISONS = {  # each with what it compares
    "prompt-tokens": attrgetter("at_once"),
    "speed": attrgetter("at_once"),
    "max-model-len": attrgetter("max_model_len"),
    "weights": attrgetter("weights"),
    "versions": attrgetter("version"),
}
_ALONE = "No other engine of its model gave anything to compare it with."
_HIDDEN = "A router hides what these need. Give --admin-key, or check with --engine."

_Gap = tuple[Sequence[str], str]  # tests, and the reason


@dataclass(frozen=True)
class Skip:
    """Tests that one cause kept from running. With no engines, it is true of the whole check."""

    tests: tuple[str, ...]
    reason: str
    engines: tuple[str, ...] = ()


def list_skips(measured: Measurements) -> list[Skip]:
    if not measured.engines:
        tests = (*_OF_AN_ENGINE, "data-parallel-size", *_COMPARISONS, "routing")
        return [Skip(tests, "There is no engine.")]
    names: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
    peers = defaultdict(list)
    for engine in measured.engines:
        peers[engine.model].append(engine)
    for engine in measured.engines:
        by_reason = defaultdict[str, list[str]](list)
        for skipped, reason in _gaps(engine, peers[engine.model], measured):
            by_reason[reason] += skipped
        for reason, together in by_reason.items():
            names[tuple(together), reason].append(engine.name)
    skips = [Skip(*gap, tuple(engines)) for gap, engines in names.items()]
    if no_routing := _why_no_routing(measured):
        skips.append(Skip(("routing",), no_routing))
    return skips


def _gaps(
    engine: EngineRecord, peers: Sequence[EngineRecord], measured: Measurements
) -> Iterator[_Gap]:
    is_hidden = measured.through_router and not measured.has_admin_key
    untold = _HIDDEN if is_hidden else "The engine does not report what these need."
    if engine.at_once is None:
        yield _OF_AN_ENGINE, (untold := _why_not_timed(engine))
    elif engine.hides_ranks:
        yield _CACHES, "The server scatters repeats over its ranks. Give --data-parallel-size."
    else:
        yield from _cache_gaps(engine, engine.at_once, untold)
        yield from _encoder_gaps(engine, engine.at_once, measured)
    if not engine.ranks_found:
        yield ("data-parallel-size",), untold
    for test, fact_of in _COMPARISONS.items():
        if engine.at_once and len(peers) < 2:
            yield (test,), _ALONE
        elif fact_of(engine) is None:
            yield (test,), untold
        elif all(fact_of(peer) is None for peer in peers if peer is not engine):
            yield (test,), _ALONE


def _why_not_timed(engine: EngineRecord) -> str:
    if engine.is_left_out:
        return "It does not list that model."
    if engine.failure:
        return f"It was not timed: {engine.failure}."
    return "It was not timed: the server has no such rank."


def _cache_gaps(engine: EngineRecord, times: AtOnce, untold: str) -> Iterator[_Gap]:
    has_hits = has_prefix_hits(engine, times)
    if has_hits is None:
        yield ("prefix-cache",), untold
    if "mm" not in engine.cache_hits:
        yield ("image-cache",), untold
    if engine.owner == "vllm" and not (engine.both_ways or engine.why_no_names):
        yield ("by-name",), untold
    if not has_hits and engine.block_size is None:  # a hit shows that a block is short enough
        yield ("block-size",), untold


def _encoder_gaps(engine: EngineRecord, times: AtOnce, measured: Measurements) -> Iterator[_Gap]:
    if has_prefix_hits(engine, times) is False:
        yield _ENCODER, "These need a prefix cache that hits."
    elif threshold(engine.new_images, times) is None:
        yield _ENCODER, "A new image and a repeat are too close in time."
    elif engine.later:
        if all(sample.cached_tokens is None for sample in times.new_question):
            yield ("evicted",), "The engine's replies do not count cached tokens."
    elif engine.failure:
        yield _AFTER_OTHERS, f"Its check ended early: {engine.failure}."
    elif not measured.sends_other_images:
        yield _AFTER_OTHERS, "--other-tokens is 0."
    else:
        yield _AFTER_OTHERS, "Other images push real ones out, so few engines get them."


def _why_no_routing(measured: Measurements) -> str | None:
    if not measured.through_router:
        return "Engines were checked directly. Check through a router, with --router."
    if measured.lacks_client_key:
        return "The admin key cannot send a client's requests. Give --api-key too."
    if measured.routing is None:
        return "The router sends requests to ranks that a server lacks."
    if measured.routing.engines < 2:
        return "The router has fewer than two engines up for the model."
    return None if measured.routing.visits else "Its requests all failed."
