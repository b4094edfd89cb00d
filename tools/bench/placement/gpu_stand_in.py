"""An engine model behind a socket, where it answers and reports on itself as vLLM does."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import inf

import msgspec
from aiohttp import web

from limpet.router.http.headers import PROBE_ID
from limpet.router.media.hints import RoutingHints
from limpet.tools.simulator.engine import EngineModel, Job
from limpet.tools.simulator.traffic import Part, Request

from ..stand_in import StandInServer
from .scaled_clock import ScaledClock

ID_HEADER = "X-Request-Id"  # one that every router passes on
_AS_GOOD_AS_HUNG = 60  # seconds
_PROBE = Request([Part(prefix=0, tokens=16, media=None)], 8, RoutingHints())
_MESSAGE = {"role": "assistant", "content": "OK"}


@dataclass(slots=True)
class Visit:
    """A request's true sizes, and its times on the model's clock. One still to come is infinite.

    The stand-in fills in the first three times, and the client the others.
    """

    request: Request
    received: float = inf
    first_token: float = inf
    ended: float = inf
    sent: float = inf
    first_token_seen: float = inf
    end_seen: float = inf


class _StreamOptions(msgspec.Struct):
    """The part of `stream_options` that changes a reply."""

    include_usage: bool = False


class _Options(msgspec.Struct):
    """The fields of a body that change a reply. The prompt is skipped, which is far cheaper."""

    stream: bool = False
    stream_options: _StreamOptions | None = None


class GpuStandIn(StandInServer):
    """Serves the requests in `visits`, which it knows by their `ID_HEADER`."""

    def __init__(
        self,
        clock: ScaledClock,
        engine: EngineModel,
        visits: Mapping[str, Visit],
        metrics_delay: float = 0,
    ) -> None:
        super().__init__()
        self.engine = engine
        self._metrics_delay = metrics_delay
        self._clock = clock
        self._visits = visits

    def _routes(self) -> list[web.RouteDef]:
        return [*super()._routes(), web.get("/metrics", self._metrics)]

    async def _metrics(self, _: web.Request) -> web.Response:
        self._clock.catch_up()
        engine, gauges = self.engine, self.engine.gauges()
        if self._metrics_delay:
            await asyncio.sleep(min(self._metrics_delay, _AS_GOOD_AS_HUNG))
        if gauges is None:
            raise web.HTTPNotFound
        values = {
            "num_requests_running": gauges.running,
            "num_requests_waiting": gauges.waiting,
            "kv_cache_usage_perc": gauges.kv_usage,
            "prompt_tokens_total": engine.queries,
            "prompt_tokens_cached_total": engine.hits,
            "prefix_cache_queries_total": engine.queries,
            "prefix_cache_hits_total": engine.hits,
            "generation_tokens_total": gauges.tokens,
        }
        labels = 'engine="0",model_name="stand-in"'
        config = f'enable_prefix_caching="True",kv_cache_size_tokens="{gauges.kv_tokens}"'
        lines = [f"{name}{{{labels}}} {n}" for name, n in values.items() if n is not None]
        lines += [
            f'num_requests_waiting_by_reason{{{labels},reason="deferred"}} {gauges.deferred}',
            f'cache_config_info{{engine="0",{config}}} 1.0',
        ]
        return web.Response(text="".join(f"vllm:{line}\n" for line in lines))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        options = msgspec.json.decode(await request.read(), type=_Options)
        key = request.headers.get(ID_HEADER, "")
        if (visit := Visit(_PROBE) if key == PROBE_ID else self._visits.get(key)) is None:
            raise web.HTTPBadRequest(text=f"the request's {ID_HEADER} did not reach the engine")
        has_begun, has_ended = self._submit(visit)
        prompt, answer = visit.request.prompt_tokens, visit.request.answer_tokens
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
        }
        if not options.stream:
            await has_ended.wait()
            choices = [{"index": 0, "message": _MESSAGE, "finish_reason": "length"}]
            reply = {"object": "chat.completion", "choices": choices, "usage": usage}
            return web.json_response(reply)
        wants_usage = options.stream_options and options.stream_options.include_usage
        counts = _event(choices=[], usage=usage) if wants_usage else b""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            await has_begun.wait()
            await response.write(_FIRST_EVENTS)
            await has_ended.wait()
            await response.write_eof(_LAST_EVENT + counts + b"data: [DONE]\n\n")
        return response

    def _submit(self, visit: Visit) -> tuple[asyncio.Event, asyncio.Event]:
        has_begun, has_ended = asyncio.Event(), asyncio.Event()

        def on_first_token() -> None:
            visit.first_token = self._clock.now
            has_begun.set()

        def on_end() -> None:
            visit.ended = self._clock.now
            has_ended.set()

        self._clock.catch_up()
        visit.received = self._clock.now
        self.engine.submit(Job(visit.request, on_first_token, on_end))
        return has_begun, has_ended


def _event(**fields: object) -> bytes:
    return f"data: {json.dumps({'object': 'chat.completion.chunk', **fields})}\n\n".encode()


_FIRST_EVENTS = b"".join(
    _event(choices=[{"index": 0, "delta": delta}])
    for delta in ({"role": "assistant", "content": ""}, {"content": "OK"})
)
_LAST_EVENT = _event(choices=[{"index": 0, "delta": {}, "finish_reason": "length"}])
