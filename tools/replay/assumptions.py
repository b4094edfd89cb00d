"""Says what the figures rest on."""

from collections.abc import Iterable, Iterator, Sequence

from limpet.router.media.sizes import UNSEEN

from .calibration import Calibration
from .fleets import Fleet
from .gain import Gain
from .job import OPEN_PER_ENGINE
from .scenario import Scenario
from .sizes import QUESTION_TOKENS
from .workload import ANSWER_TOKENS, logged_seconds

_NAMES_SHOWN = 5
_IN_WORDS = {
    "kv_tokens": "the size of the prefix cache",
    "encoder_tokens": "the size of the encoder cache",
    "processor_tokens": "the size of the processor cache",
    "encode": "the vision encoder's speed",
    "decode_image": "the time to decode an image",
    "decode_video": "the time to decode a video",
    "context": "the speed of long answers",
}


def list_assumptions(fleets: Sequence[Fleet], routers: int) -> Iterator[str]:
    """Those of the image hit rates."""
    requests = [request for fleet in fleets for request in fleet.requests]
    logged = sum(request.stay is not None for request in requests)
    yield from _on_fleets(fleets, routers)
    yield "Caches start empty and drop the image used longest ago. All images take equal room."
    if logged:
        yield "Logged requests start and end when they did in the log."
    if logged < len(requests):
        clients = _span(fleet.clients for fleet in fleets)
        which = "The other requests follow" if logged else "The input has no times: requests go"
        yield f"{which} in the file's order, {clients} at once (--clients)."
    yield "A hit does not shorten a request, so it does not lower an engine's load."


def list_gain_assumptions(scenarios: Sequence[Scenario], routers: int, gain: Gain) -> Iterator[str]:
    fleets = [scenario.fleet for scenario in scenarios]
    requests = [request for fleet in fleets for request in fleet.requests]
    logged = [request for request in requests if request.stay]
    has_rate = any(scenario.senders.rate for scenario in scenarios)
    yield from _on_fleets(fleets, routers)
    yield from dict.fromkeys(line for each in scenarios for line in _on_engines(each.calibration))
    yield (
        "GPU time is that spent on prompts. Answers take more, which Limpet does not save, so the "
        "share that it saves of a whole bill is smaller."
    )
    yield "An API server decodes each file that it is sent. Only Limpet sends repeats by name."
    if gain.requests < len(requests):
        yield (
            f"Only {gain.requests:,} requests in a row are simulated: in a log, the busiest. "
            "The hours saved are scaled up from those."
        )
    if logged:
        times = "their bursts, at the given --rate," if has_rate else "their times"
        yield f"Logged requests keep {times} and their routers, however long the others wait."
        stretch = [request for each in scenarios for request in each.stretch if request.stay]
        if seconds := logged_seconds(stretch):
            rate = (len(stretch) - 1) / seconds
            yield f"As logged, they came at {rate:,.2f} a second on average, for {seconds:,.1f} s."
    if len(logged) < len(requests):
        shortest, longest = ANSWER_TOKENS
        clients = f"{_span(fleet.clients for fleet in fleets)} at once (--clients)"
        yield (
            "Requests with no times go in the file's order, "
            f"{'at random times (--rate)' if has_rate else clients}. "
            f"Answers are {shortest} to {longest} tokens, or max_tokens if less."
        )
    if gain.batch:
        yield (
            "`limpet batch` has all the requests at the start, sends them in its own order, and "
            f"keeps {OPEN_PER_ENGINE} open for each engine."
        )
        if gain.requests < len(requests):
            yield "It plans them all. Its row is a sample of that plan, of as many tokens."
    else:
        yield "A log is live traffic, which cannot be sorted, so `limpet batch` has no row."
    if any(scenario.sizer.has_counts for scenario in scenarios):
        yield "Sizes are scaled to the engines' own counts of tokens."
    elif any(request.hints.blocks for request in requests):
        yield "A token is 4 bytes of text, or 28 by 28 pixels."
    if unsized := sum(not request.hints.blocks for request in logged):
        yield (
            f"{unsized:,} log lines have no order or sizes. Each is taken as its images, of "
            f"{UNSEEN.tokens:,} tokens each, and then {QUESTION_TOKENS} tokens of new text. "
            "A new log would show shared text, and questions that come before an image."
        )


def _on_engines(calibration: Calibration) -> Iterator[str]:
    profile = calibration.profile
    yield (
        f"Each has {profile.kv_tokens:,} tokens of prefix cache and {profile.encoder_tokens:,} of "
        "encoder cache, both empty at first."
    )
    if profile.shares_core:
        yield "Its times fit best if the model and the API server share one core, as on a CPU."
    if unknown := [words for name, words in _IN_WORDS.items() if name in calibration.assumed]:
        yield f"The times do not settle these, so they are guesses: {'; '.join(unknown)}."


def _on_fleets(fleets: Sequence[Fleet], routers: int) -> Iterator[str]:
    requests = (request for fleet in fleets for request in fleet.requests)
    engines = _span(len(fleet.engines) for fleet in fleets)
    models = sorted({request.hints.model for request in requests if request.hints.model})
    yield f"Engines: {engines}, equal and always up. Routers: {routers}."
    if len(models) > 1:
        names = ", ".join(map(repr, models[:_NAMES_SHOWN])) + ", ..." * (len(models) > _NAMES_SHOWN)
        sharing = (
            "share those engines, as in the log"
            if len(fleets) == 1
            else f"run on {len(fleets)} such fleets, and their figures are added up"
        )
        yield f"{len(models)} models ({names}) {sharing}. --only-model picks one."


def _span(numbers: Iterable[int]) -> str:
    ordered = sorted(set(numbers))
    return f"{ordered[0]} to {ordered[-1]}" if len(ordered) > 1 else str(ordered[0])
