"""Work that must grow in step with its input. These count steps, and never time them."""

import asyncio
import sys
import time
import tracemalloc

import pytest

from limpet.router.clock import Clock
from limpet.router.fleet.catalog import Catalog
from limpet.router.fleet.fleet import Fleet
from limpet.router.http.sse import EventSplitter
from limpet.router.placement.plans import LeastLoaded, PinnedToKey
from limpet.router.scheduler.queue import RequestQueue
from limpet.router.scheduler.turns import Ticket
from tests.router.machines import listing, location

CHANGES = {
    "half leave": lambda fleet: fleet.become(each.location for each in fleet.engines[::2]),
    "one goes down": lambda fleet: fleet.mark_down(fleet.engines[0], "refused"),
    "one joins": lambda fleet: fleet.become(map(location, [*fleet.servers, "new"])),
}


def count_lines(work):
    lines, tracer = 0, sys.gettrace()

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(tracer)
    return lines


async def steps_of(change, plan, engines, waiting):
    fleet = Fleet(max_in_flight=1)
    catalog = Catalog(fleet)
    queue = RequestQueue(fleet, catalog, Clock(), queue_timeout=300, budget=0)
    fleet.become(location(f"e{number}") for number in range(engines))
    for engine in fleet.engines:
        fleet.mark_listed(engine, listing("m"))

    async def request():
        await queue.acquire(Ticket(plan, "m", catalog.listed["m"], issued=time.monotonic()))

    requests = [asyncio.create_task(request()) for _ in range(engines + waiting)]
    await asyncio.sleep(0)
    assert queue.waiting >= waiting
    try:
        return count_lines(lambda: change(fleet))
    finally:
        for each in reversed(requests):
            each.cancel()
        await asyncio.wait(requests)


@pytest.mark.parametrize(
    ("change", "plan"),
    [*((change, LeastLoaded()) for change in CHANGES), ("one joins", PinnedToKey(1))],
)
async def test_a_fleet_change_costs_engines_plus_waiting_requests(change, plan):
    small, large = [await steps_of(CHANGES[change], plan, 16 * n, 100 * n) for n in (1, 4)]
    assert large < 4.5 * small


def test_a_piece_of_a_long_event_is_not_copied_with_all_before_it():
    splitter, piece, allocated = EventSplitter(), b"a" * 1000, 0
    tracemalloc.start()
    for _ in range(2000):
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        assert splitter.feed(piece) == b""
        allocated += tracemalloc.get_traced_memory()[1] - before
    tracemalloc.stop()
    assert allocated < 20 * 2000 * len(piece)
    assert splitter.feed(b"\n\n") == piece * 2000 + b"\n\n"
