"""Starts and stops the two halves of the Batch API: its routes, and its jobs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from typing import NamedTuple

from ..clients.registry import ClientRegistry
from ..fleet.fleet import Fleet
from ..fleet.supervisor import supervise
from .api import BatchApi
from .runner import Runner
from .store import BatchStore


class BatchService(NamedTuple):
    """The base URL at which the routes are answered, and what runs the jobs."""

    url: str
    runner: Runner


@asynccontextmanager
async def serving_batches(
    store: BatchStore,
    clients: ClientRegistry,
    fleet: Fleet,
    router: str,
    is_ready: Callable[[], bool],
) -> AsyncIterator[BatchService]:
    """`router` is the URL at which a process on this machine reaches the router."""

    def engines_check_keys() -> bool:
        return any(each.listing and each.listing.needs_clients_key for each in fleet.engines)

    runner = Runner(store, clients, router, is_ready, fleet.time_unit)
    api = BatchApi(store, clients, engines_check_keys, runner.wake)
    with closing(store):
        async with api.listening() as url:
            running = supervise("batches", runner.run)
            try:
                yield BatchService(url, runner)
            finally:
                runner.stop()
                await asyncio.wait([running])
