"""What an engine has computed for a request, where it does not say so itself."""

import time
from math import inf

from ..http.usage import Usage
from ..media.demand import Demand
from ..media.sizes import BYTES_PER_TEXT_TOKEN
from ..messages import Relayed
from .request import Request

_ENVELOPE = 512  # bytes that an event or a reply may take, beside any token after its first


def count_tokens(request: Request, relayed: Relayed) -> None:
    """For an engine's answer. It also learns from it how fast that engine writes."""
    request.usage = usage = relayed.usage
    # A background response's first reply only echoes the request, whatever it seems to count.
    is_unfinished = request.at_most_once and not relayed.saw_last_event
    # Only a quota, or a share of a fleet for which others wait, needs a count.
    is_needed = request.demand or (request.ticket and request.ticket.charged)
    if is_unfinished or (is_needed and not (usage and relayed.is_whole)):
        size = relayed.size if relayed.is_whole else None
        request.estimate = estimate_usage(request, relayed.events, size)
    if relayed.is_whole and request.demand:
        attempt = request.attempt
        output = (usage.output if usage else relayed.events) / request.demand.answers
        attempt.engine.learn_pace(output, time.monotonic() - attempt.sent)


def estimate_usage(request: Request, events: int = 0, size: int | None = None) -> Usage:
    """By how many tokens an answer usually gains on its engine, in the time that it has had.

    `size` is that of the reply, unless the engine may have written more than the router has seen.
    """
    attempt = request.attempt
    demand = request.demand or Demand(request.hints.tokens if request.hints else 0)
    paced = attempt.engine.pace * (time.monotonic() - attempt.sent)
    output = demand.answers * min(paced, demand.longest_answer or inf)
    if size is not None:
        # An event is one token, unless the client has asked for several in each.
        output = min(output, (size - _ENVELOPE * max(1, events)) / BYTES_PER_TEXT_TOKEN)
    return Usage(demand.prompt, output=max(events, int(output)))
