"""An engine that does nothing, so that only the router is measured."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

EVENTS_PER_STREAM = 60
_EVENT_INTERVAL = 0.05
_SHORT_BODY = 1024

_MODELS = {"object": "list", "data": [{"id": "idle", "object": "model"}]}
_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "OK"}, "finish_reason": "stop"}
_ANSWER = json.dumps({"object": "chat.completion", "choices": [_CHOICE]}).encode()
_CHUNK = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": "a"}}]}
_EVENT = f"data: {json.dumps(_CHUNK)}\n\n".encode()


@asynccontextmanager
async def idle_engine() -> AsyncIterator[str]:
    """Yields its URL."""
    runner = web.ServerRunner(web.Server(_answer, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def _answer(request: web.BaseRequest) -> web.StreamResponse:
    if request.method != "POST":
        is_known = request.path in ("/health", "/v1/models")
        return web.json_response(_MODELS, status=200 if is_known else 404)
    is_short = (request.content_length or 0) < _SHORT_BODY
    if is_short and json.loads(await request.read()).get("stream"):
        return await _stream(request)
    while not request.content.at_eof():
        await request.content.readchunk()
    return web.Response(body=_ANSWER, content_type="application/json")


async def _stream(request: web.BaseRequest) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        for _ in range(EVENTS_PER_STREAM - 1):
            await response.write(_EVENT)
            await asyncio.sleep(_EVENT_INTERVAL)
        await response.write_eof(b"data: [DONE]\n\n")
    return response
