"""An engine with no model: it has a cache, takes time like one, and says what it was sent."""

import asyncio
import hashlib
import json
import re
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Self

from aiohttp import web

from limpet.tools.simulator.image_engine import Costs, ImageCache

_BASE64 = re.compile(rb'base64,([^"]*)')


class StandInServer(ABC):
    """Serves an engine's routes on loopback, for as long as its `async with` block lasts."""

    owner = "limpet"  # A router tells the kind of an engine by the owner of its models.

    def __init__(self, port: int = 0) -> None:
        self.port = port

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=2**30)
        app.add_routes(self._routes())
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    def _routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/v1/models", self._models),
            web.post("/v1/chat/completions", self._chat),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({})

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": "stand-in", "object": "model", "created": 0, "owned_by": self.owner}
        return web.json_response({"object": "list", "data": [model]})

    @abstractmethod
    async def _chat(self, request: web.Request) -> web.StreamResponse: ...


class StandIn(StandInServer):
    """An engine with an image cache and no model. It answers with each image's fingerprint."""

    def __init__(self, capacity: int, costs: Costs, port: int = 0) -> None:
        super().__init__(port)
        self.cache = ImageCache(capacity)
        self._costs = costs
        self._prefilling_until = 0.0

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        images = [fingerprint(payload) for payload in _BASE64.findall(body)]
        options, now = json.loads(body), time.monotonic()
        prefill = self._costs.of_prefill(self.cache.count_misses(images))
        self._prefilling_until = max(now, self._prefilling_until) + prefill
        await asyncio.sleep(self._prefilling_until - now)

        decode = options.get("max_tokens", 0) * self._costs.per_token
        message = {"role": "assistant", "content": " ".join(images)}
        if not options.get("stream"):
            await asyncio.sleep(decode)
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            return web.json_response({"object": "chat.completion", "choices": [choice]})
        chunk = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": message}]}
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await asyncio.sleep(decode)
            await response.write_eof(b"data: [DONE]\n\n")
        return response


def fingerprint(base64: bytes) -> str:
    return hashlib.sha256(base64).hexdigest()[:16]
