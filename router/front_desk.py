"""Checks each request's key, and sends its path to the right handler."""

import os
from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from .clients import cors
from .clients.keys import Keys
from .clients.routes import INFERENCE_PATHS, STORED_RESPONSE
from .errors import Refusal
from .exchange import Exchange
from .forwarding import headers
from .forwarding.model_list import list_models
from .forwarding.proxy import Proxy
from .operations.access_log import AccessLog
from .operations.admin import Admin
from .operations.status import Status
from .operations.status_page import PAGE_PATHS, StatusPage
from .settings import RouterSettings


class FrontDesk:
    def __init__(
        self,
        settings: RouterSettings,
        proxy: Proxy,
        admin: Admin,
        status: Status,
        access_log: AccessLog | None,
        is_ready: Callable[[], bool],
    ) -> None:
        self._proxy = proxy
        self._admin = admin
        self._status = status
        self._page = StatusPage()
        self._access_log = access_log
        self._is_ready = is_ready
        self._paths = INFERENCE_PATHS.union(settings.extra_path)
        self._origins = settings.allowed_origins
        self._client_keys, self._admin_key = Keys(settings.api_key), Keys([settings.admin_key])

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(
            request, request.headers.get(headers.REQUEST_ID) or os.urandom(16).hex()
        )
        if self._origins:
            exchange.permissions = cors.permissions(request, self._origins)
        try:
            if self._is_for_an_engine(exchange):
                self._admit(exchange)
                return await self._proxy.forward(exchange)
            response = await self._answer(exchange)
        except Refusal as refusal:
            exchange.status, response = refusal.status, refusal.response()
        except ConnectionError:
            return web.Response(status=exchange.status)  # to nobody: the client has left
        finally:
            if exchange.route:
                self._proxy.metrics.count(exchange)
                if self._access_log:
                    self._access_log.record(exchange)
        headers.describe(response.headers, exchange)
        if not request.content.is_eof():
            response.force_close()
        return response

    def _is_for_an_engine(self, exchange: Exchange) -> bool:
        path = exchange.request.rel_url.raw_path
        if cors.is_preflight(exchange.request):
            return False
        if path in self._paths:
            exchange.route = path
        elif stored := STORED_RESPONSE.fullmatch(path):
            exchange.route, exchange.stored_response = "/v1/responses/{id}", stored[1]
        return bool(exchange.route)

    def _admit(self, exchange: Exchange) -> None:
        given = exchange.request.headers
        if self._client_keys:
            self._client_keys.require(given)
            exchange.has_our_key = True
        elif self._admin_key:
            exchange.has_our_key = self._admin_key.are_in(given)

    async def _answer(self, exchange: Exchange) -> web.Response:
        request, proxy = exchange.request, self._proxy
        match request.rel_url.raw_path:
            case _ if cors.is_preflight(request):
                return web.Response(status=204)
            case "/health":
                return web.json_response({"status": "alive"})
            case "/ready":
                self._require_ready()
                return web.json_response({"status": "ready"})
            case "/metrics":
                kind = {"Content-Type": CONTENT_TYPE_LATEST}
                return web.Response(body=proxy.metrics.render(), headers=kind)
            case "/v1/models":
                self._admit(exchange)
                self._require_ready()
                return await list_models(proxy.fleet, proxy.pool, headers.for_engine(exchange))
            case "/status.json":
                if not self._admin_key.are_in(request.headers):
                    self._client_keys.require(request.headers)
                document = {"ready": self._is_ready()} | self._status.document()
                return web.json_response(document, headers={"Cache-Control": "no-store"})
            case path if path in PAGE_PATHS and request.method in ("GET", "HEAD"):
                return self._page.answer(path)
            case path if path.startswith("/admin/"):
                if not self._admin_key:
                    raise Refusal(404, "unknown_path", "The admin API is off without --admin-key.")
                self._admin_key.require(request.headers)
                return await self._admin.answer(request)
        raise Refusal(404, "unknown_path", "Limpet does not forward this path.")

    def _require_ready(self) -> None:
        if not self._is_ready():
            raise Refusal(503, "not_ready", "No engine can serve.", {"Retry-After": "2"})
