"""What an engine has computed for a request, where it does not say so itself."""

from math import inf

from ..http.usage import Usage
from ..media.demand import Demand
from ..media.sizes import BYTES_PER_TEXT_TOKEN

_ENVELOPE = 512  # bytes that an event or a reply may take, beside any token after its first


def estimate_usage(demand: Demand, paced: float, events: int = 0, size: int | None = None) -> Usage:
    """`paced` is how many tokens an answer usually gains on that engine, in the time that it had.

    `size` is that of the reply, unless the engine may have written more than the router has seen.
    """
    output = demand.answers * min(paced, demand.longest_answer or inf)
    if size is not None:
        # An event is one token, unless the client has asked for several in each.
        output = min(output, (size - _ENVELOPE * max(1, events)) / BYTES_PER_TEXT_TOKEN)
    return Usage(demand.prompt, output=max(events, int(output)))
