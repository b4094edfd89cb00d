"""Checks that a router with no requests has let go of all that they held."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection

from prometheus_client.parser import text_string_to_metric_families

from .cluster import engines_of
from .processes import RouterProcess

MIB = 2**20
# The allocator keeps freed bodies' pages for the next ones, and placement's memories fill up.
_MEMORY_KEPT = 96 * MIB
_FILES_PER_ENGINE = 2  # the connections of a probe and of a scrape come and go
_ZERO_AT_REST = (
    "limpet_in_flight_requests",
    "limpet_queued_requests",
    "limpet_model_waiting_requests",
    "limpet_buffered_bytes",
    "limpet_buffer_waiting_requests",
    "limpet_paused",
)
_COUNTED = "limpet_client_requests_total"  # unlike the count by engine, it keeps those that left


async def unrest(router: RouterProcess, engines: Collection[str], timeout: float) -> list[str]:
    """What is still amiss after `timeout` seconds. Idle connections take a few to expire."""
    deadline = time.monotonic() + timeout
    while (amiss := await _amiss(router, engines)) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.25)
    return amiss


async def metrics_of(router: RouterProcess) -> dict[str, float]:
    """Each metric's sum over its labels."""
    totals: defaultdict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(await router.call("GET", "/metrics")):
        for sample in family.samples:
            totals[sample.name] += sample.value
    return dict(totals)


async def _amiss(router: RouterProcess, engines: Collection[str]) -> list[str]:
    metrics, target = await metrics_of(router), router.target
    amiss = [f"{name} is {metrics.get(name)}" for name in _ZERO_AT_REST if metrics.get(name) != 0]
    if not target.taken_up <= (counted := metrics.get(_COUNTED, 0)) <= target.sent:
        amiss.append(f"it counted {counted:.0f} requests, of {target.taken_up} to {target.sent}")
    if (known := sorted(await engines_of(router))) != sorted(engines):
        amiss.append(f"its engines are {', '.join(known)}")
    if (files := router.open_files()) > router.files_at_start + _FILES_PER_ENGINE * len(engines):
        amiss.append(f"it has {files} open files, and began with {router.files_at_start}")
    if (memory := router.memory()) > router.memory_at_start + _MEMORY_KEPT * max(
        1, len(router.workers)
    ):
        amiss.append(
            f"it holds {memory // MIB} MiB, and began with {router.memory_at_start // MIB}"
        )
    return amiss
