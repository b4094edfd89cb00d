"""Sends an engine on trial a copy of a client's request, when the scheduler wants one."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..dialects.answers import BUSY, FAILED, OK, failure_in
from ..http.headers import REQUEST_ID
from ..http.sse import EventSplitter
from ..messages import Offer, Scheduling
from ..upstream.call import Call, Outgoing, Upstream, true_status
from ..upstream.errors import Died, Symptom, Unreachable
from ..upstream.pool import ConnectionPool

# Part: Sends a request that no client waits for, and says how the engine did.
_ENOUGH_OF_A_REPLY = 64 * 1024
_TIMED_OUT = 504


async def try_out(
    pool: ConnectionPool, engine: Upstream, request: Outgoing, timeout: float
) -> tuple[int, Symptom | None]:
    """A status other than 200 with no symptom says nothing of the engine's health."""
    try:
        with Call(pool, engine, request, timeout) as call:
            async with asyncio.timeout(timeout):
                await call.begin()
                status = await true_status(call)
            if status != OK:
                is_at_fault = status == 404 or (status >= FAILED and status != BUSY)
                return status, Symptom.ERRORS if is_at_fault else None
            return status, await _read_on(call, timeout)
    except Unreachable:
        return FAILED, None  # that is for the health check to judge
    except Died:
        return FAILED, Symptom.ERRORS
    except TimeoutError:
        return _TIMED_OUT, Symptom.SILENCE


async def _read_on(call: Call, timeout: float) -> Symptom | None:
    """A reply passes if it ends whole, or still flows in the second half of `timeout`."""
    began, flowed, splitter, piece = time.monotonic(), 0.0, EventSplitter(), call.start
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while piece and len(call.start) < _ENOUGH_OF_A_REPLY:
                    if b"data:" in (events := splitter.feed(piece)):
                        flowed = time.monotonic()
                    if failure_in(events):
                        return Symptom.CUTS
                    piece = await call.extend()
                return None
    except Died:
        return Symptom.CUTS
    if flowed > began + timeout / 2:
        return None
    return Symptom.STALLS if call.start.count(b"data:") > call.opening_events else Symptom.SILENCE


_MOST_HELD = 32 * 2**20  # bytes of bodies, which are outside the budget; one may always be held


class Copies:
    """Each copy has a task of its own, so that no client waits for it."""

    def __init__(self, scheduler: Scheduling[Any], pool: ConnectionPool) -> None:
        self._scheduler, self._pool = scheduler, pool
        self._sizes: dict[asyncio.Task[None], int] = {}

    async def aclose(self) -> None:
        for task in self._sizes:
            task.cancel()
        await asyncio.gather(*self._sizes, return_exceptions=True)

    def offer(self, offer: Offer, outgoing: Outgoing) -> None:
        if self._sizes and sum(self._sizes.values()) + outgoing.size > _MOST_HELD:
            return
        copy = replace(outgoing, headers=outgoing.headers.copy())
        if REQUEST_ID in copy.headers:  # the ranks of one server may not share an id
            copy.headers[REQUEST_ID] += "-trial"
        self._sizes[task := asyncio.create_task(self._send(offer, copy))] = copy.size
        task.add_done_callback(self._sizes.pop)

    async def _send(self, offer: Offer, copy: Outgoing) -> None:
        if trial := await self._scheduler.begin_trial(offer):
            copy.prefix, status, symptom = trial.order.prefix, None, None
            try:
                status, symptom = await try_out(self._pool, trial.order, copy, trial.timeout)
            finally:
                self._scheduler.end_trial(trial.order.engine, status, symptom)
