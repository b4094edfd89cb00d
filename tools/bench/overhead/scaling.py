"""Whether the router's work grows in step with the fleet, the queue and an event's length."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from limpet.router.clock import Clock
from limpet.router.config.address import EngineAddress
from limpet.router.config.settings import RouterSettings
from limpet.router.fleet.catalog import Catalog
from limpet.router.fleet.engine import locate
from limpet.router.fleet.fleet import Fleet
from limpet.router.fleet.listing import Listing
from limpet.router.http.sse import EventSplitter
from limpet.router.placement.plans import LeastLoaded
from limpet.router.scheduler.queue import RequestQueue
from limpet.router.scheduler.turns import Ticket

_READ = 16 * 1024


async def cpu_per_fleet_change(engines: int, waiting: int) -> float:
    """Half the engines leave at once, while every slot is taken and `waiting` requests queue."""
    fleet, settings = Fleet(max_in_flight=1), RouterSettings()
    catalog = Catalog(fleet)
    queue = RequestQueue(fleet, catalog, Clock(), settings.queue_timeout, budget=0)
    addresses = (EngineAddress.model_validate(f"engine-{number}") for number in range(engines))
    locations = [locate(address, "flag", settings) for address in addresses]

    async def hold_a_slot() -> None:
        ticket = Ticket(LeastLoaded(), "model", catalog.listed["model"], issued=time.monotonic())
        await queue.acquire(ticket)
        try:
            await asyncio.Future()
        finally:
            queue.release(ticket)

    with _without_logs():
        fleet.become(locations)
        for engine in fleet.engines:
            fleet.mark_listed(engine, Listing({"model": False}))
        requests = [asyncio.create_task(hold_a_slot()) for _ in range(engines + waiting)]
        await asyncio.sleep(0)
        cost = _cpu_of(lambda: fleet.become(locations[::2]))
    for request in reversed(requests):  # those that wait go first, so that none gets a slot
        request.cancel()
    await asyncio.wait(requests)
    return cost


def cpu_per_long_event(megabytes: int) -> float:
    """One event, in the small reads of a slow network."""
    splitter, piece = EventSplitter(), b"a" * _READ

    def split() -> None:
        for _ in range(megabytes * 10**6 // _READ):
            splitter.feed(piece)
        splitter.feed(b"\n\n")

    return _cpu_of(split)


def _cpu_of(work: Callable[[], None]) -> float:
    before = time.process_time()
    work()
    return time.process_time() - before


@contextmanager
def _without_logs() -> Iterator[None]:
    logging.disable(logging.INFO)  # a line for each engine's state would bury the tables
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
