"""The requests in the order that `limpet batch` would send them."""

from collections.abc import Sequence
from dataclasses import replace

from limpet.tools.batch.order import ALONE, Order

from .records import Request

OPEN_PER_ENGINE = 32  # where the window of `limpet batch` starts
_RUN = 1000  # requests: long enough that few groups are cut


def plan(requests: Sequence[Request]) -> list[Request]:
    """A group gets a session, by which the command keeps it on one engine."""
    order = Order()
    for request in requests:
        order.add(request.hints)
    return [_in_group(requests[number], order.groups[number]) for number in order.planned()]


def _in_group(request: Request, group: int) -> Request:
    if group == ALONE:
        return request
    return replace(request, hints=replace(request.hints, session=group))


def sample(planned: Sequence[Request], size: int) -> list[Request]:
    """Runs from all over a plan. Its start alone would flatter it, as the largest groups lead."""
    runs = max(1, size // _RUN)
    return [
        planned[len(planned) * run // runs + place]
        for run in range(runs)
        for place in range(size * (run + 1) // runs - size * run // runs)
    ]
