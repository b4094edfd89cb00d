"""An engine that does nothing, so that only the router is measured."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from aiohttp import web

EVENTS_PER_STREAM, EVENTS_PER_SECOND = 1000, 40
_SHORT_BODY = 1024

MODELS = {"object": "list", "data": [{"id": "idle", "object": "model"}]}
_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "OK"}, "finish_reason": "stop"}
ANSWER = json.dumps({"object": "chat.completion", "choices": [_CHOICE]}).encode()
_CHUNK = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": "a"}}]}
EVENT = f"data: {json.dumps(_CHUNK)}\n\n".encode()

# An idle vLLM's gauges, among as many lines of histograms as a router must search through there.
_AT_ZERO = (
    *("kv_cache_usage_perc", "prompt_tokens_total", "prompt_tokens_cached_total"),
    *("prefix_cache_queries_total", "prefix_cache_hits_total"),
)
_LABELS = 'engine="0",model_name="idle"'
_METRICS = "".join(
    [f"vllm:{name}{{{_LABELS}}} 0.0\n" for name in _AT_ZERO]
    + ['vllm:cache_config_info{engine="0",kv_cache_size_tokens="720000"} 1.0\n']
    + [f'vllm:request_latency_seconds_bucket{{{_LABELS},le="{n}"}} 0.0\n' for n in range(1000)]
).encode()


def metrics_of(running: int = 0, waiting: int = 0, tokens: int = 0) -> bytes:
    load = ("num_requests_running", running), ("num_requests_waiting", waiting)
    values = *load, ("generation_tokens_total", tokens)
    return "".join(f"vllm:{name}{{{_LABELS}}} {n}.0\n" for name, n in values).encode() + _METRICS


@asynccontextmanager
async def idle_engine(*, has_metrics: bool = False) -> AsyncIterator[str]:
    """Yields its URL."""
    server = web.Server(partial(_answer, has_metrics), access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def _answer(has_metrics: bool, request: web.BaseRequest) -> web.StreamResponse:
    if request.method != "POST":
        if has_metrics and request.path == "/metrics":
            return web.Response(body=metrics_of(), content_type="text/plain")
        is_known = request.path in ("/health", "/v1/models")
        return web.json_response(MODELS, status=200 if is_known else 404)
    is_short = (request.content_length or 0) < _SHORT_BODY
    if is_short and json.loads(await request.read()).get("stream"):
        return await _stream(request)
    while not request.content.at_eof():
        await request.content.readchunk()
    return web.Response(body=ANSWER, content_type="application/json")


async def _stream(request: web.BaseRequest) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        began = time.monotonic()
        for sent in range(1, EVENTS_PER_STREAM):
            await response.write(EVENT)
            await asyncio.sleep(began + sent / EVENTS_PER_SECOND - time.monotonic())
        await response.write_eof(b"data: [DONE]\n\n")
    return response
