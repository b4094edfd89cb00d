"""Passes an engine's reply on to the client. A reply that is cut never looks complete."""

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from ..http.errors import Refusal
from ..http.sse import EventSplitter
from ..http.usage import SEARCHED
from ..upstream.call import BROKEN, Call

WAS_CUT = Refusal(502, "stream_cut", "The engine stopped part-way through its answer.")
WENT_SILENT = Refusal(504, "engine_timeout", "The engine went silent part-way through its answer.")
_END_OF_STREAM = 4096  # bytes kept for its usage, which is in one of its last events


async def relay(
    request: web.BaseRequest, call: Call, headers: CIMultiDict[str]
) -> tuple[web.StreamResponse, Refusal | None]:
    """Returns the response, and what went wrong with it on the engine's side."""
    if "content-length" in headers and call.content.at_eof():
        call.end = call.start
        return web.Response(status=call.status, headers=headers, body=call.start), None

    is_events = headers.get("content-type", "").startswith("text/event-stream") and not (
        "content-length" in headers or "content-encoding" in headers
    )
    events = EventSplitter() if is_events else None
    response = web.StreamResponse(status=call.status, headers=headers)
    await response.prepare(request)
    fault = await _copy(call, response, events)
    if fault and events:
        await response.write(events.error_event(fault))
    if fault and request.transport:
        request.transport.close()  # without the last chunk, for clients that read no events
    return response, fault


async def _copy(
    call: Call, response: web.StreamResponse, events: EventSplitter | None
) -> Refusal | None:
    chunk, content = call.start, call.content
    end, kept = bytearray(), _END_OF_STREAM if events else SEARCHED
    while chunk:
        end += chunk
        if len(end) > 2 * kept:
            del end[:-kept]
        if ready := events.feed(chunk) if events else chunk:
            call.events += ready.count(b"data:") if events else 0
            await response.write(ready)
        try:
            chunk = await content.readany()
        except aiohttp.SocketTimeoutError:
            return WENT_SILENT
        except BROKEN:
            return WAS_CUT
    call.end = bytes(end[-kept:])
    if events:
        rest = events.finish(is_framed="transfer-encoding" in call.headers)
        if rest is None:
            return WAS_CUT
        await response.write(rest)
    return None
