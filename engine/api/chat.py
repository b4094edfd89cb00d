"""POST /v1/chat/completions."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing

from aiohttp import web

from ..engine import Engine
from ..errors import RequestError
from ..records import Delta
from .admission import Admission, Ticket
from .bodies import read_body
from .failures import report_fault
from .replies import Json, Reply
from .schema import parse_request

MAX_BODY_BYTES = 256 * 2**20


async def complete_chat(
    engine: Engine,
    request: web.Request,
    defaults: Mapping[str, object] | None = None,
    admission: Admission | None = None,
) -> web.StreamResponse:
    outcome = "failed"
    try:
        response, outcome = await _complete(
            engine, request, defaults or {}, admission or Admission()
        )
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
    engine: Engine, request: web.Request, defaults: Mapping[str, object], admission: Admission
) -> tuple[web.StreamResponse, str]:
    # From its first token on, a request has let go of its body, and the batch's size bounds it.
    with Ticket(admission) as ticket:
        with engine.metrics.waiting.track_inprogress():  # until `generate` counts it
            reply, deltas = await _read_chat(engine, request, defaults, ticket)
        # The status line waits for the first token, so that bad input can still get its 400.
        first = await anext(deltas)
    async with aclosing(deltas):
        if reply.is_streamed:
            return await _stream(request, reply, first, deltas)
        rest = [delta async for delta in deltas]
        return web.json_response(reply.whole([first, *rest])), "completed"


async def _read_chat(
    engine: Engine, request: web.Request, defaults: Mapping[str, object], ticket: Ticket
) -> tuple[Reply, AsyncGenerator[Delta]]:
    """Only the generator keeps the chat's data URLs, and it drops them once they are read."""
    asked = await asyncio.to_thread(parse_request, await read_body(request, ticket, MAX_BODY_BYTES))
    names = engine.settings.served_names
    if asked.model and asked.model not in names:
        raise RequestError(
            f"the model {asked.model[:200]!r} is not served here; use {names[0]!r}",
            param="model",
            code="model_not_found",
            status=404,
        )
    chat = await asyncio.to_thread(asked.with_defaults(defaults).to_chat)
    return Reply(names[0], asked), engine.generate(chat)


async def _stream(
    request: web.Request, reply: Reply, first: Delta, deltas: AsyncIterator[Delta]
) -> tuple[web.StreamResponse, str]:
    delta: Delta | None = first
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
