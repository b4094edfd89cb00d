"""The requests in the order that `limpet batch` would send them."""

from collections.abc import Sequence

from limpet.batch.order import Order

from .records import Request

OPEN_PER_ENGINE = 32  # where the window of `limpet batch` starts
_RUN = 1000  # requests: long enough that few groups are cut


def plan(requests: Sequence[Request]) -> list[Request]:
    order = Order()
    for request in requests:
        order.add(request.hints)
    return [requests[number] for number in order.planned()]


def sample(planned: Sequence[Request], size: int) -> list[Request]:
    """Runs from all over a plan. Its start alone would flatter it, as the largest groups lead."""
    runs = max(1, size // _RUN)
    return [
        planned[len(planned) * run // runs + place]
        for run in range(runs)
        for place in range(size * (run + 1) // runs - size * run // runs)
    ]
