"""Says what the figures rest on."""

from collections.abc import Iterable, Iterator, Sequence

from limpet.router.media.sizes import UNSEEN
from limpet.tools.simulator.gpu_engine import ENCODER_TOKENS, KV_TOKENS

from .fleets import Fleet
from .gain import Gain
from .job import OPEN_PER_ENGINE
from .prompts import QUESTION_TOKENS
from .workload import ANSWER_TOKENS

_NAMES_SHOWN = 5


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


def list_gain_assumptions(fleets: Sequence[Fleet], routers: int, gain: Gain) -> Iterator[str]:
    requests = [request for fleet in fleets for request in fleet.requests]
    logged = [request for request in requests if request.stay]
    yield from _on_fleets(fleets, routers)
    yield (
        f"Each is a model of vLLM on a GPU, not your hardware: {KV_TOKENS:,} tokens of prefix "
        f"cache and {ENCODER_TOKENS:,} of encoder cache, both empty at first."
    )
    yield "Its API server decodes each file that it is sent. Only Limpet sends repeats by name."
    if gain.requests < len(requests):
        yield f"Only {gain.requests:,} requests in a row are simulated: in a log, the busiest."
    if logged:
        yield "Logged requests keep their times and routers. Answers last about as long as then."
    if gain.speed > 1:
        yield f"To carry the log's load, engines run at {gain.speed:.1f} times the model's speed."
    if len(logged) < len(requests):
        shortest, longest = ANSWER_TOKENS
        yield (
            f"Requests with no times go in the file's order, "
            f"{_span(fleet.clients for fleet in fleets)} at once (--clients). "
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
    if any(request.prompt_tokens for request in logged):
        yield "Sizes are scaled to the engines' own counts of tokens."
    elif any(request.hints.blocks for request in requests):
        yield "A token is 4 bytes of text, or 28 by 28 pixels."
    if unsized := sum(not request.hints.blocks for request in logged):
        yield (
            f"{unsized:,} log lines have no order or sizes. Each is taken as its images, of "
            f"{UNSEEN.tokens:,} tokens each, and then {QUESTION_TOKENS} tokens of new text. "
            "A new log would show shared text, and questions that come before an image."
        )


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
