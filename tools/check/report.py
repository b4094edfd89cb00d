"""Says what a repeat saves, in sentences and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import median, median_low
from typing import Any

from .findings import Finding, Level, exit_status
from .measurements import AtOnce, EngineRecord, Measurements, Sample
from .skips import list_skips
from .timing import best, duration, saving


@dataclass(frozen=True)
class Saving:
    """What repeats cost on the engines of one model. The rows go under `COLUMNS`."""

    title: str
    rows: list[tuple[str, str, str, str]]


COLUMNS = ("Request", "Time", "Saves", "Cached tokens")


def savings(measured: Measurements) -> Iterator[Saving]:
    by_model = defaultdict(list)
    for engine in measured.engines:
        if engine.at_once:
            by_model[engine.model].append((engine, engine.at_once))
    for model, engines in by_model.items():
        # The engine that got other images, so that all rows are of one engine.
        engine, times = next((pair for pair in engines if pair[0].later), engines[0])
        title = f"{model or 'The model'} on {engine.name}"
        if len(engines) > 1:
            fastest, slowest = (each(best(e.new_images) for e, _ in engines) for each in (min, max))
            title += (
                f", one of {len(engines)} engines that take {duration(fastest)} to "
                f"{duration(slowest)} for a new image"
            )
        rows = [("A new image", duration(best(engine.new_images)), "", _cached(times.new_image))]
        for name, samples in _repeats(times, engine):
            share = saving(engine.new_images, samples)
            saved = "unclear" if share is None else _percent(share)
            rows.append((name, duration(best(samples)), saved, _cached(samples)))
        yield Saving(title, rows)


def _repeats(times: AtOnce, engine: EngineRecord) -> Iterator[tuple[str, list[Sample]]]:
    yield "The same request again", times.same_request
    if engine.both_ways:
        yield "  with the image's name alone", engine.both_ways.by_name
    yield "A new question", times.new_question
    if later := engine.later:
        after = f"after {later.other_images:,} other images"
        yield f"The same request, {after}", later.same_request
        yield f"A new question, {after}", later.new_question
        yield f"  with {later.fixed_words} fixed words before it", later.after_fixed_text


def _cached(samples: Sequence[Sample]) -> str:
    shares = [
        sample.cached_tokens / sample.prompt_tokens
        for sample in samples
        if sample.cached_tokens is not None and sample.prompt_tokens
    ]
    return _percent(median(shares)) if shares else "-"


def _percent(share: float) -> str:
    return f"{min(share, 0.99):.0%}"  # a repeat always costs something


def summary(measured: Measurements, findings: Sequence[Finding]) -> str:
    """Says what a repeat saves, what its name adds to that, and the outcome."""
    timed = [engine for engine in measured.engines if engine.at_once]
    faults = sum(finding.level is Level.FAULT for finding in findings)
    outcome = "1 fault" if faults == 1 else f"{faults} faults"
    if not timed:
        nothing = "No engine was timed, so this says nothing of the caches."
        return f"{outcome}. {nothing}" if faults else nothing
    if not faults:
        outcome = "No fault found" + " in the tests that ran" * bool(list_skips(measured))
    counted = f"{outcome}, with {len(timed)} of {len(measured.engines)} engines timed."
    return " ".join(filter(None, [_what_is_saved(timed), _what_names_save(timed), counted]))


def _what_is_saved(timed: Sequence[EngineRecord]) -> str:
    at_once = [saving(e.new_images, e.at_once.new_question) for e in timed if e.at_once]
    later = [saving(e.new_images, e.later.new_question) for e in timed if e.later]

    def saved(shares: list[float | None]) -> str:
        share = median_low(each or 0 for each in shares)
        return f"{_percent(share)} of the wait" if share else "no clear part of the wait"

    sentence = f"A new question on a known image saves {saved(at_once)} at once"
    return sentence + (f", and {saved(later)} after other images." if later else ".")


def _what_names_save(timed: Sequence[EngineRecord]) -> str | None:
    if tried := [engine.both_ways for engine in timed if engine.both_ways]:
        whole = duration(median_low(best(each.whole) for each in tried))
        by_name = duration(median_low(best(each.by_name) for each in tried))
        return f"A repeat takes {whole} with its image, and {by_name} by name."
    if any(engine.repeats_went_by_name for engine in timed):
        return "The router sent repeats by name."
    return None


def document(measured: Measurements, findings: Sequence[Finding]) -> dict[str, Any]:
    return {
        "exit_status": exit_status(findings),
        "summary": summary(measured, findings),
        "findings": list(map(asdict, findings)),
        "skipped": list(map(asdict, list_skips(measured))),
        **asdict(measured),
    }
