"""Puts the router together, and sends each path to its handler."""

import asyncio
import os
import ssl
from contextlib import AsyncExitStack, closing
from typing import Self

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from .clients.budget import Budget
from .clients.intake import Intake
from .clients.listener import Listener
from .clients.routes import INFERENCE_PATHS, STORED_RESPONSE
from .errors import Refusal
from .exchange import Exchange
from .fleet.prober import Prober
from .fleet.roster import Fleet
from .forwarding import headers
from .forwarding.dispatcher import Dispatcher
from .forwarding.pool import Pool
from .forwarding.proxy import Proxy
from .forwarding.response_owners import ResponseOwners
from .operations.metrics import Metrics
from .placement.policies import make_policy
from .settings import MIB, RouterSettings


class Router:
    """Serves for as long as its `async with` block lasts.

    With `await_all`, it is not ready until every engine has been up once.
    """

    def __init__(self, settings: RouterSettings, *, await_all: bool = False) -> None:
        self.fleet = Fleet(settings.engine, settings.max_in_flight)
        self._settings = settings
        self._await_all = await_all
        self._budget = Budget(int(settings.max_buffered_mb * MIB))
        self._dispatcher = Dispatcher(self.fleet, settings.queue_timeout)
        self._metrics = Metrics(self.fleet, self._dispatcher, self._budget)
        self._listener = Listener(self._handle, settings)
        self._paths = INFERENCE_PATHS.union(settings.extra_path)

    @property
    def url(self) -> str:
        return self._listener.url

    @property
    def ready(self) -> bool:
        if self._await_all and not all(engine.has_started for engine in self.fleet.engines):
            return False
        return self.fleet.can_serve and not self._listener.is_draining

    async def drain(self) -> None:
        """Fails `/ready`, and returns when the work in hand is done or the grace period is over."""
        await self._listener.drain()

    async def __aenter__(self) -> Self:
        settings = self._settings
        async with AsyncExitStack() as stack:
            pool = stack.enter_context(closing(Pool(ssl.create_default_context())))
            self._proxy = Proxy(
                budget=self._budget,
                intake=Intake(settings),
                policy=make_policy(settings.policy),
                owners=ResponseOwners(pool),
                fleet=self.fleet,
                dispatcher=self._dispatcher,
                pool=pool,
                request_timeout=settings.request_timeout,
                metrics=self._metrics,
            )
            prober = Prober(self.fleet, pool, settings.health_interval)
            for engine in self.fleet.engines:
                stack.callback(asyncio.create_task(prober.watch(engine)).cancel)
            await stack.enter_async_context(self._listener)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(
            request, request.headers.get(headers.REQUEST_ID) or os.urandom(16).hex()
        )
        try:
            return await self._answer(exchange)
        except Refusal as refusal:
            exchange.status, response = refusal.status, refusal.response()
            headers.describe(response.headers, exchange)
            if not request.content.is_eof():
                response.force_close()
            return response
        except ConnectionError:
            return web.Response(status=exchange.status)  # to nobody: the client has left
        finally:
            if exchange.route:
                self._metrics.count(exchange)

    async def _answer(self, exchange: Exchange) -> web.StreamResponse:
        path = exchange.request.rel_url.raw_path
        if path in self._paths:
            exchange.route = path
        elif stored := STORED_RESPONSE.fullmatch(path):
            exchange.route, exchange.stored_response = "/v1/responses/{id}", stored[1]
        elif path == "/health":
            return web.json_response({"status": "alive"})
        elif path == "/metrics":
            body = self._metrics.render()
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
        elif path not in ("/ready", "/v1/models"):
            raise Refusal(404, "unknown_path", "Limpet does not forward this path.")
        elif not self.ready:
            raise Refusal(503, "not_ready", "No engine can serve.", {"Retry-After": "2"})
        elif path == "/ready":
            return web.json_response({"status": "ready"})
        else:
            exchange.route = path
        return await self._proxy.forward(exchange)
