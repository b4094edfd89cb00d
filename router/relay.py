"""Passes an engine's reply on to the client. A reply that is cut never looks complete."""

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from .errors import Refusal
from .events import EventSplitter
from .upstream import Reply

WAS_CUT = Refusal(502, "stream_cut", "The engine stopped part-way through its answer.")
WENT_SILENT = Refusal(504, "engine_timeout", "The engine went silent part-way through its answer.")


async def relay(
    request: web.BaseRequest, reply: Reply, headers: CIMultiDict[str]
) -> tuple[web.StreamResponse, Refusal | None]:
    """Returns the response, and what went wrong with it on the engine's side."""
    http = reply.http
    if http.content_length == len(reply.start):
        return web.Response(status=http.status, headers=headers, body=reply.start), None

    is_events = http.content_type == "text/event-stream" and not (
        "content-length" in http.headers or "content-encoding" in http.headers
    )
    events = EventSplitter() if is_events else None
    response = web.StreamResponse(status=http.status, headers=headers)
    await response.prepare(request)
    fault = await _copy(reply, response, events)
    if fault and events:
        await response.write(events.error_event(fault))
    if fault and request.transport:
        request.transport.close()  # without the last chunk, for clients that read no events
    return response, fault


async def _copy(
    reply: Reply, response: web.StreamResponse, events: EventSplitter | None
) -> Refusal | None:
    chunk, content = reply.start, reply.http.content
    while chunk:
        if ready := events.feed(chunk) if events else chunk:
            await response.write(ready)
        try:
            chunk = await content.readany()
        except aiohttp.SocketTimeoutError:
            return WENT_SILENT
        except aiohttp.ClientError:
            return WAS_CUT
    if events:
        rest = events.finish(is_framed="transfer-encoding" in reply.http.headers)
        if rest is None:
            return WAS_CUT
        await response.write(rest)
    return None
