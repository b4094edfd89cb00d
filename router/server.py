"""Puts the router together, and listens."""

import asyncio
import os
from contextlib import AsyncExitStack
from typing import Self

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST
from yarl import URL

from . import headers
from .errors import Refusal
from .fleet import Fleet
from .metrics import Metrics
from .prober import Prober
from .proxy import Proxy
from .routes import INFERENCE_PATHS, STORED_RESPONSE
from .settings import RouterSettings


class Router:
    """Serves for as long as its `async with` block lasts.

    With `await_all`, it is not ready until every engine has been up once.
    """

    url: str

    def __init__(self, settings: RouterSettings, *, await_all: bool = False) -> None:
        self.fleet = Fleet(settings.engine)
        self._settings = settings
        self._await_all = await_all
        self._metrics = Metrics(self.fleet)
        self._paths = INFERENCE_PATHS.union(settings.extra_path)

    @property
    def ready(self) -> bool:
        if self._await_all and not all(engine.has_started for engine in self.fleet.engines):
            return False
        return bool(self.fleet.healthy())

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(
                aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
                    timeout=aiohttp.ClientTimeout(),
                    cookie_jar=aiohttp.DummyCookieJar(),
                    skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
                    auto_decompress=False,
                )
            )
            self._proxy = Proxy(self._settings, self.fleet, session, self._metrics)
            prober = Prober(self.fleet, session, self._settings.health_interval)
            for engine in self.fleet.engines:
                stack.callback(asyncio.create_task(prober.watch(engine)).cancel)
            server = web.Server(
                self._handle, handler_cancellation=True, auto_decompress=False, access_log=None
            )
            runner = web.ServerRunner(server)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            host = self._settings.host
            await web.TCPSite(runner, host, self._settings.port, backlog=4096).start()
            self.url = str(URL.build(scheme="http", host=host, port=runner.addresses[0][1]))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        request_id = request.headers.get(headers.REQUEST_ID) or os.urandom(16).hex()
        try:
            return await self._answer(request, request_id)
        except Refusal as refusal:
            response = refusal.response()
            response.headers[headers.REQUEST_ID] = request_id
            return response

    async def _answer(self, request: web.BaseRequest, request_id: str) -> web.StreamResponse:
        path = request.rel_url.raw_path
        if path in self._paths:
            return await self._proxy.forward(request, request_id, path)
        if stored := STORED_RESPONSE.fullmatch(path):
            return await self._proxy.forward(request, request_id, "/v1/responses/{id}", stored[1])
        if path == "/health":
            return web.json_response({"status": "alive"})
        if path == "/metrics":
            body = self._metrics.render()
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
        if path not in ("/ready", "/v1/models"):
            raise Refusal(404, "unknown_path", "Limpet does not forward this path.")
        if not self.ready:
            raise Refusal(503, "not_ready", "No engine can serve yet.", {"Retry-After": "2"})
        if path == "/ready":
            return web.json_response({"status": "ready"})
        return await self._proxy.forward(request, request_id, path)
