"""POST /v1/chat/completions."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing

from aiohttp import web

from ..engine import Engine
from ..errors import RequestError
from ..records import Delta
from .failures import report_fault
from .replies import Json, Reply
from .schema import parse_request

MAX_BODY_BYTES = 256 * 2**20


async def complete_chat(
    engine: Engine, request: web.Request, defaults: Mapping[str, object] | None = None
) -> web.StreamResponse:
    outcome = "failed"
    try:
        response, outcome = await _complete(engine, request, defaults or {})
    except RequestError:
        outcome = "refused"
        raise
    except asyncio.CancelledError:
        outcome = "abandoned"
        raise
    finally:
        engine.metrics.requests.labels(outcome).inc()
    return response


async def _complete(
    engine: Engine, request: web.Request, defaults: Mapping[str, object]
) -> tuple[web.StreamResponse, str]:
    asked = await asyncio.to_thread(parse_request, await _read_body(request))
    names = engine.settings.served_names
    if asked.model and asked.model not in names:
        raise RequestError(
            f"the model {asked.model[:200]!r} is not served here; use {names[0]!r}",
            param="model",
            code="model_not_found",
            status=404,
        )
    reply = Reply(names[0], asked)
    chat = await asyncio.to_thread(asked.with_defaults(defaults).to_chat)
    async with aclosing(engine.generate(chat)) as deltas:
        if asked.stream:
            return await _stream(request, reply, deltas)
        return web.json_response(reply.whole([delta async for delta in deltas])), "completed"


async def _read_body(request: web.Request) -> bytes:
    too_large = RequestError(f"the request body is over {MAX_BODY_BYTES >> 20} MiB", status=413)
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise RequestError("the request body is cut short or wrongly encoded") from None


async def _stream(
    request: web.Request, reply: Reply, deltas: AsyncIterator[Delta]
) -> tuple[web.StreamResponse, str]:
    # The status line waits for the first token, so that bad input can still get its 400.
    delta: Delta | None = await anext(deltas)
    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )
    try:
        await response.prepare(request)
        while delta:
            for chunk in reply.chunks(delta):
                await response.write(_event(chunk))
            delta = await anext(deltas, None)
        await response.write_eof(b"data: [DONE]\n\n")
    except ConnectionError:
        return response, "abandoned"
    except Exception as error:
        # Send an error event: if the stream just ended, an SDK would take the answer as complete.
        await response.write_eof(_event(report_fault(error)))
        return response, "failed"
    return response, "completed"


def _event(body: Json) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()
