"""Sends a request that no client waits for, and says how the engine did."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from ..dialects.answers import BUSY, FAILED, OK, failure_in
from ..http.headers import REQUEST_ID
from ..http.sse import EventSplitter
from ..media.template import Template
from ..messages import CLIENT_LEFT, RequestEnd, Scheduling, TrialOffer
from ..upstream.call import Call, Outgoing, Upstream, true_status
from ..upstream.errors import Died, Symptom, Unreachable
from ..upstream.pool import ConnectionPool

_MOST_HELD = 32 * 2**20  # bytes of copies, which are outside the budget. One may always be held.
_ENOUGH_OF_A_REPLY = 64 * 1024
_TIMED_OUT = 504


class TrialSender:
    """The data path's part in trials. Each has its own task, so that no client waits for it."""

    def __init__(self, scheduler: Scheduling, connections: ConnectionPool) -> None:
        self._scheduler = scheduler
        self._connections = connections
        self._sizes: dict[asyncio.Task[None], int] = {}

    async def aclose(self) -> None:
        for task in self._sizes:
            task.cancel()
        await asyncio.gather(*self._sizes, return_exceptions=True)

    def offer(self, offer: TrialOffer, head: Outgoing, template: Template) -> None:
        """Sends a copy of this request, if an engine is due a trial."""
        size = len(template.source) + template.written
        if self._sizes and sum(self._sizes.values()) + size > _MOST_HELD:
            return
        copy = replace(head, headers=head.headers.copy())
        if REQUEST_ID in copy.headers:  # The ranks of one server may not share an id.
            copy.headers[REQUEST_ID] += "-trial"
        task = asyncio.create_task(self._send(offer, copy, template))
        self._sizes[task] = size
        task.add_done_callback(self._sizes.pop)

    async def _send(self, offer: TrialOffer, copy: Outgoing, template: Template) -> None:
        trial = self._scheduler.open_trial(offer)
        status = CLIENT_LEFT
        symptom = None
        try:
            if placed := await trial.place():
                assignment, timeout = placed
                copy.prefix = assignment.prefix
                copy.body = await asyncio.to_thread(template.write, assignment.naming)
                status, symptom = await try_out(self._connections, assignment, copy, timeout)
        finally:
            trial.close(RequestEnd(status, symptom=symptom))


async def try_out(
    connections: ConnectionPool, engine: Upstream, request: Outgoing, timeout: float
) -> tuple[int, Symptom | None]:
    """Returns the status that the reply stands for, and what was wrong with the engine.

    A status other than 200 with no symptom says nothing of the engine's health.
    """
    try:
        with Call(connections, engine, request, timeout) as call:
            async with asyncio.timeout(timeout):
                await call.begin()
                status = await true_status(call)
            if status != OK:
                is_at_fault = status == 404 or (status >= FAILED and status != BUSY)
                return status, Symptom.ERRORS if is_at_fault else None
            return status, await _read_on(call, timeout)
    except Unreachable:
        return FAILED, None  # That is for the health check to judge.
    except Died:
        return FAILED, Symptom.ERRORS
    except TimeoutError:
        return _TIMED_OUT, Symptom.SILENCE


async def _read_on(call: Call, timeout: float) -> Symptom | None:
    """A reply passes if it ends whole, or still flows in the second half of the timeout."""
    began = time.monotonic()
    flowed_at = 0.0
    splitter = EventSplitter()
    piece = call.start
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while piece and len(call.start) < _ENOUGH_OF_A_REPLY:
                    if b"data:" in (events := splitter.feed(piece)):
                        flowed_at = time.monotonic()
                    if failure_in(events):
                        return Symptom.CUTS
                    piece = await call.extend()
                return None
    except Died:
        return Symptom.CUTS
    if flowed_at > began + timeout / 2:
        return None
    return Symptom.STALLS if call.start.count(b"data:") > call.opening_events else Symptom.SILENCE
