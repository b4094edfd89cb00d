"""Judges one engine's caches: by what it reports where it can, and else by its times."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .findings import Finding, Level
from .measurements import AtOnce, EngineRecord, Later, Sample
from .timing import Threshold, best, duration, threshold

_WHEN_QUIET = "Check again when the engine is quieter."
_LAST_WITHOUT_THE_FLAG, _FIRST_WITH_THE_FLAG = (0, 32), (0, 35)  # of the versions that were read
# For each kind of engine, by its `owned_by`.
_TURN_ON_PREFIX_CACHE = {
    "vllm": "Start vLLM with --enable-prefix-caching, and without --no-enable-prefix-caching.",
    "limpet": "Set --prefix-cache-gb above 0.",
}
_TURN_ON_IMAGE_CACHE = {
    "vllm": "Set --mm-processor-cache-gb above 0.",
    "limpet": "Set --mm-cache-gb above 0.",
}


def judge_caches(engine: EngineRecord) -> Iterator[Finding]:
    # Where the server scatters repeats over its ranks, misses say nothing of the caches.
    if engine.at_once and not engine.hides_ranks:
        for finding in _judge(engine, engine.at_once):
            yield replace(finding, engines=(engine.name,))


def _judge(engine: EngineRecord, times: AtOnce) -> Iterator[Finding]:
    if engine.cache_hits.get("mm") == 0:
        yield _image_cache_off(engine)
    elif engine.why_no_names:  # Names need that cache, so its fault says enough.
        message = f"Repeated images go whole and are decoded again, because {engine.why_no_names}."
        yield Finding(Level.WARNING, "by-name", message)
    has_hits = has_prefix_hits(engine, times)
    limit = threshold(engine.new_images, times)
    if has_hits is False:
        yield _prefix_cache_unused(engine, times)
    elif limit is None:
        yield _no_saving_seen(has_hits)
    else:
        if has_hits is None:
            message = "Repeats are quicker, but the engine does not say which cache served them."
            remedy = (
                "Give --admin-key or --engine, or start vLLM with --enable-prompt-tokens-details."
            )
            yield Finding(Level.UNCLEAR, "prefix-cache", message, remedy)
        if finding := _judge_encoder(engine, times, limit):
            yield finding


def has_prefix_hits(engine: EngineRecord, times: AtOnce) -> bool | None:
    """None if the engine gives no count that would show it."""
    if engine.prefix_caching is False:
        return False
    if _reports_cached_tokens(times.same_request):
        # A new image's request can hit too, on the chat template's opening.
        return _most_cached(times.same_request) > _most_cached(times.new_image)
    hits = engine.cache_hits.get("prefix")
    return None if hits is None else hits > 0


def _reports_cached_tokens(samples: Sequence[Sample]) -> bool:
    return any(sample.cached_tokens is not None for sample in samples)


def _most_cached(samples: Sequence[Sample]) -> int:
    return max(sample.cached_tokens or 0 for sample in samples)


def _image_cache_off(engine: EngineRecord) -> Finding:
    cache, work = ("processor", "preprocessed") if engine.owner == "vllm" else ("image", "encoded")
    message = f"The {cache} cache counted no hit, so a repeated image can be {work} again."
    remedy = _TURN_ON_IMAGE_CACHE.get(engine.owner or "", "Turn it on.")
    return Finding(Level.FAULT, "image-cache", message, remedy)


def _prefix_cache_unused(engine: EngineRecord, times: AtOnce) -> Finding:
    remedy = _TURN_ON_PREFIX_CACHE.get(engine.owner or "", "Turn it on.")
    longest = max(sample.prompt_tokens for sample in times.same_request)
    if engine.prefix_caching is False:
        message = "The prefix cache is turned off, so every repeat is prefilled again."
    elif engine.block_size and engine.block_size >= longest:
        message = (
            f"The prefix cache keeps whole blocks of {engine.block_size} tokens, "
            f"so it keeps nothing of a prompt of {longest}."
        )
        remedy = "If your prompts are as short, lower --block-size."
        return Finding(Level.WARNING, "block-size", message, remedy)
    else:
        message = "The prefix cache served none of a repeated image, so it is prefilled again."
        if engine.prefix_caching:
            remedy = "It is on. See whether a balancer spreads this address over several engines."
        elif engine.owner == "vllm":
            remedy += f" If it is on, --block-size may be above this prompt's {longest} tokens."
    return Finding(Level.FAULT, "prefix-cache", message, remedy)


def _no_saving_seen(has_hits: bool | None) -> Finding:
    message = "A new image and a repeat are too close in time to show when the encoder runs. "
    if has_hits:
        return Finding(Level.UNCLEAR, "timing", message + "The prefix cache does hit.", _WHEN_QUIET)
    remedy = "See that its prefix cache is on. " + _WHEN_QUIET
    return Finding(Level.UNCLEAR, "timing", message + "The engine reports no hits.", remedy)


def _judge_encoder(engine: EngineRecord, times: AtOnce, limit: Threshold) -> Finding | None:
    """No counter shows the encoder. Each new question must be slow, and each control quick."""
    if limit.all_slow(times.new_question) and limit.all_quick(times.same_request):
        message = "A new question runs the vision encoder again, even straight after the first."
        return Finding(Level.FAULT, "encoder", message, _encoder_remedy(engine, limit))
    if (later := engine.later) is None:
        return None

    others = f"{later.other_images:,} other images (about {later.other_tokens:,} tokens)"
    if limit.all_quick(later.new_question):
        if not later.was_cut_short:
            return None
        message = (
            f"A new question was still quick after {others}, which was all there was time for. "
            "vLLM's encoder cache holds 2,048 to 16,384 tokens by default, so it may not be full."
        )
        return Finding(Level.UNCLEAR, "encoder", message, "Raise --other-seconds to send more.")
    if _lost_its_prefix(times, later):
        message = f"After {others}, the prefix cache no longer held the image."
        remedy = "Give the KV cache more memory, or add engines, if repeats come that far apart."
        return Finding(Level.WARNING, "evicted", message, remedy)
    is_steady = limit.all_quick(later.same_request) or limit.all_quick(later.after_fixed_text)
    if limit.all_slow(later.new_question) and is_steady:
        message = (
            f"After {others}, a new question runs the vision encoder again: it takes "
            f"{duration(best(later.new_question))}, against {duration(best(times.new_question))} "
            "at once."
        )
        return Finding(Level.FAULT, "encoder", message, _encoder_remedy(engine, limit))
    message = f"After {others}, the times do not show whether the vision encoder ran again."
    return Finding(Level.UNCLEAR, "encoder", message, _WHEN_QUIET)


def _lost_its_prefix(times: AtOnce, later: Later) -> bool:
    if not _reports_cached_tokens(times.new_question):
        return False
    return _most_cached(later.new_question) < _most_cached(times.new_question) / 2


def _encoder_remedy(engine: EngineRecord, limit: Threshold) -> str:
    remedy = _enlarge_encoder_cache(engine)
    if (later := engine.later) is None:
        return remedy
    text = f"{later.fixed_words} words of fixed text between the image and the question"
    if limit.all_slow(later.after_fixed_text):
        return f"{remedy} Putting {text} did not help."
    return f"{remedy} Or put {text}: here it then took {duration(best(later.after_fixed_text))}."


def _enlarge_encoder_cache(engine: EngineRecord) -> str:
    if engine.owner == "limpet":
        return "Raise --mm-cache-gb."
    if engine.owner != "vllm":
        return "Enlarge the engine's cache of image embeddings."
    goal = "to the tokens of all the images that an engine should keep"
    release = re.match(r"(\d{1,9})\.(\d{1,9})", engine.version or "")
    version = (int(release[1]), int(release[2])) if release else None
    if version and version >= _FIRST_WITH_THE_FLAG:
        return f"Set --encoder-cache-size {goal}."
    if version and version <= _LAST_WITHOUT_THE_FLAG:
        return (
            f"Raise --max-num-batched-tokens, which sizes this version's encoder cache, {goal}, "
            "or move to vLLM 0.35 and its --encoder-cache-size."
        )
    return f"Set --encoder-cache-size (vLLM 0.35), or else --max-num-batched-tokens, {goal}."
