"""Reads as much of a reply as it takes to know whether the engine is really answering."""

import asyncio

from ..http.answers import BUSY, OK, status_of_answer, status_of_events, status_of_refusal
from ..http.sse import EventSplitter
from .call import Call

# A request can move until a byte is relayed, so what has no output is held back. An abort follows
# the event that names the role at once, if at all, so a slow first token need not be waited for.
# Comments are there to keep proxies from timing out, which few do within half a minute.
_LONGEST_HOLD, _LONGEST_HOLD_OF_COMMENTS, _MOST_HELD = 1.0, 25.0, 2**20


async def true_status(call: Call, *, is_kept_alive: bool = True) -> int:
    """The reply's status, or the one that it stands for.

    It may add to `call.start`, and raises as `call.begin` does. An engine's comments are held back
    for any length of time, unless nothing else keeps the client's connection alive.
    """
    if "content-encoding" in call.headers:
        return call.status
    if call.status != OK:
        return status_of_refusal(call.status, call.start)
    if not call.has_events:
        return status_of_answer(call.start)
    splitter = EventSplitter()
    return status_of_events(splitter.feed(call.start)) or await _hold(call, splitter, is_kept_alive)


async def _hold(call: Call, splitter: EventSplitter, is_kept_alive: bool) -> int:
    loop, has_events = asyncio.get_running_loop(), False
    try:
        async with asyncio.timeout(None if is_kept_alive else _LONGEST_HOLD_OF_COMMENTS) as hold:
            while len(call.start) < _MOST_HELD:
                if not has_events and (has_events := b"data:" in call.start):
                    hold.reschedule(loop.time() + _LONGEST_HOLD)
                if not (more := await call.extend()):
                    # A paused vLLM ends a Responses stream after its opening events.
                    return BUSY if b"response.created" in call.start else OK
                if status := status_of_events(splitter.feed(more)):
                    return status
    except TimeoutError:
        if not hold.expired():
            raise
    call.opening_events = call.start.count(b"data:")
    return OK
