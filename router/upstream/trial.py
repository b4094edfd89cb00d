"""Sends a request that no client waits for, and says how the engine did."""

import asyncio
import time
from contextlib import suppress

from ..http.answers import BUSY, FAILED, OK, failure_in
from ..http.sse import EventSplitter
from .call import Call, Outgoing, Upstream
from .errors import Died, Symptom, Unreachable
from .pool import Pool
from .true_status import true_status

_ENOUGH_OF_A_REPLY = 64 * 1024
_TIMED_OUT = 504


async def try_out(
    pool: Pool, engine: Upstream, request: Outgoing, patience: float
) -> tuple[int, Symptom | None]:
    """A status other than 200 with no symptom says nothing of the engine's health."""
    try:
        with Call(pool, engine, request, patience) as call:
            async with asyncio.timeout(patience):
                await call.begin()
                status = await true_status(call)
            if status != OK:
                is_at_fault = status == 404 or (status >= FAILED and status != BUSY)
                return status, Symptom.ERRORS if is_at_fault else None
            return status, await _read_on(call, patience)
    except Unreachable:
        return FAILED, None  # that is for the health check to judge
    except Died:
        return FAILED, Symptom.ERRORS
    except TimeoutError:
        return _TIMED_OUT, Symptom.SILENCE


async def _read_on(call: Call, patience: float) -> Symptom | None:
    """A reply passes if it ends whole, or still flows in the second half of `patience`."""
    began, flowed, splitter, piece = time.monotonic(), 0.0, EventSplitter(), call.start
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while piece and len(call.start) < _ENOUGH_OF_A_REPLY:
                    if b"data:" in (events := splitter.feed(piece)):
                        flowed = time.monotonic()
                    if failure_in(events):
                        return Symptom.CUTS
                    piece = await call.extend()
                return None
    except Died:
        return Symptom.CUTS
    if flowed > began + patience / 2:
        return None
    return Symptom.STALLS if call.start.count(b"data:") > call.opening_events else Symptom.SILENCE
