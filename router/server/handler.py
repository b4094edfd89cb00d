"""Checks each request's key, and sends its path to the right handler."""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable
from random import getrandbits

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from ..clients.keys import Keys
from ..clients.registry import ClientRegistry
from ..config.settings import RouterSettings
from ..forwarding import headers
from ..forwarding.exchange import Exchange
from ..forwarding.model_list import list_models, show_model
from ..forwarding.proxy import Proxy
from ..forwarding.quotas import Quotas
from ..http import cors
from ..http.browsers import refuse_foreign_pages
from ..http.errors import Refusal
from ..http.headers import PRIORITY, REQUEST_ID
from ..http.routes import INFERENCE_PATHS, READ_ONLY_PATHS, STORED_RESPONSE
from ..operations.admin import Admin
from ..operations.metrics import Metrics
from ..operations.status import Status
from ..operations.status_page import PAGE_PATHS, StatusPage
from ..operations.viewer import Viewer

log = logging.getLogger(__name__)

_ONE_MODEL = "/v1/models/"


class RequestHandler:
    """Answers every request, errors included, and reports each one meant for an engine once."""

    def __init__(
        self,
        settings: RouterSettings,
        proxy: Proxy,
        admin: Admin,
        status: Status,
        metrics: Metrics,
        is_ready: Callable[[], bool],
        *,
        clients: ClientRegistry,
        quotas: Quotas,
        is_nearly_full: Callable[[], bool],
        is_out_of_grace: Callable[[], bool],
    ) -> None:
        self._proxy = proxy
        self._admin = admin
        self._status = status
        self._page = StatusPage()
        self._metrics = metrics
        self._is_ready = is_ready
        self._is_nearly_full = is_nearly_full
        self._is_out_of_grace = is_out_of_grace
        self._paths = INFERENCE_PATHS.union(settings.extra_path)
        self._origins = settings.allowed_origins
        self._clients = clients
        self._quotas = quotas
        self._admin_key = Keys([settings.admin_key])
        self._operator_keys = Keys([settings.admin_key, settings.metrics_key])

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        request_id = request.headers.get(REQUEST_ID) or f"{getrandbits(128):032x}"
        exchange = Exchange(request, request_id, arrived=time.monotonic())
        if self._origins:
            exchange.permissions = cors.permissions(request, self._origins)
        try:
            if not self._clients.requires_key:
                refuse_foreign_pages(request, self._origins)
            if self._is_for_an_engine(exchange):
                self._admit(exchange)
                return await self._proxy.forward(exchange)
            response = await self._answer(exchange)
        except Refusal as refusal:
            exchange.status, response = refusal.status, refusal.response()
        except asyncio.CancelledError:
            if not self._is_out_of_grace() or request.writer.output_size:
                raise
            exchange.status, response = 503, _stopped(exchange).response()
        except ConnectionError:
            return web.Response(status=exchange.status)  # never sent: the client has left
        except Exception as error:
            exchange.status, response = 500, _own_fault(request, error)
        finally:
            if exchange.route and not exchange.is_in_background:
                self._proxy.observer.on_finish(exchange)
        headers.describe(response.headers, exchange)
        if not request.content.is_eof():
            response.force_close()
        return response

    def _is_for_an_engine(self, exchange: Exchange) -> bool:
        path = exchange.request.rel_url.raw_path
        if cors.is_preflight(exchange.request):
            return False
        if path in self._paths or (path in READ_ONLY_PATHS and exchange.request.method == "GET"):
            exchange.route = path
        elif stored := STORED_RESPONSE.fullmatch(path):
            exchange.route, exchange.stored_response = "/v1/responses/{id}", stored[1]
        return bool(exchange.route)

    def _admit(self, exchange: Exchange) -> None:
        """Refuses all that can be refused before the body is read."""
        self._identify(exchange)
        if self._is_out_of_grace():
            raise _stopped(exchange)
        exchange.priority = exchange.client.grant_priority(exchange.request.headers.get(PRIORITY))
        if exchange.client.models is not None:
            for model in exchange.request.query.getall("model", ()):
                exchange.client.require_model(model)
        if exchange.stored_response:
            exchange.client.require_response(exchange.stored_response)
        if self._proxy.dispatcher.is_paused and self._is_nearly_full():
            # Held requests would take the last sockets, and `/admin/resume` could never connect.
            message = "The router is paused, and has too few open files to hold more requests."
            raise Refusal(503, "paused_and_full", message, {"Retry-After": "2"})
        self._quotas.admit(exchange)

    def _identify(self, exchange: Exchange) -> None:
        given = exchange.request.headers
        if self._clients.requires_key:
            exchange.client = self._clients.identify(given)
            exchange.has_our_key = True
        elif self._operator_keys:
            exchange.has_our_key = self._operator_keys.are_in(given)

    async def _answer(self, exchange: Exchange) -> web.Response:
        request, proxy = exchange.request, self._proxy
        match request.rel_url.raw_path:
            case _ if cors.is_preflight(request):
                return web.Response(status=204)
            case "/health":
                return web.json_response({"status": "alive"})
            case "/ready" | "/ping":  # the second is SageMaker's
                self._require_ready()
                return web.json_response({"status": "ready"})
            case "/load":  # as vLLM has it, but for the whole fleet
                in_flight = sum(engine.in_flight for engine in proxy.fleet.engines)
                return web.json_response({"server_load": in_flight + proxy.dispatcher.waiting})
            case "/metrics":
                kind = {"Content-Type": CONTENT_TYPE_LATEST}
                return web.Response(body=self._metrics.render(self._viewer(request)), headers=kind)
            case "/v1/models":
                self._identify(exchange)
                self._require_ready()
                given = headers.for_engine(exchange)
                return await list_models(proxy.fleet, proxy.pool, given, exchange.client)
            case path if path.startswith(_ONE_MODEL) and request.method == "GET":
                self._identify(exchange)
                self._require_ready()
                name, given = request.path.removeprefix(_ONE_MODEL), headers.for_engine(exchange)
                return await show_model(proxy.fleet, proxy.pool, given, name, exchange.client)
            case "/status.json":
                if not self._operator_keys.are_in(request.headers):
                    self._clients.identify(request.headers)
                document = self._status.document(self._viewer(request))
                return web.json_response(document, headers={"Cache-Control": "no-store"})
            case path if path in PAGE_PATHS and request.method in ("GET", "HEAD"):
                return self._page.answer(path)
            case path if path.startswith("/admin/"):
                if not self._admin_key:
                    raise Refusal(404, "unknown_path", "The admin API is off without --admin-key.")
                self._admin_key.require(request.headers)
                return await self._admin.answer(request)
        raise Refusal(404, "unknown_path", "Limpet does not forward this path.")

    def _viewer(self, request: web.BaseRequest) -> Viewer:
        if not self._clients.has_named or self._operator_keys.are_in(request.headers):
            return Viewer(sees_all=True)
        return Viewer(client=self._clients.find(request.headers))

    def _require_ready(self) -> None:
        if not self._is_ready():
            raise Refusal(503, "not_ready", "No engine can serve.", {"Retry-After": "2"})


def _stopped(exchange: Exchange) -> Refusal:
    """For a request that is still without a reply when the grace period ends."""
    advice = {"Retry-After": "1"}
    if exchange.engine and exchange.hints and exchange.hints.is_background:
        advice["x-should-retry"] = "false"  # the engine may be at work on it
    return Refusal(503, "router_stopped", "The router stopped before it could answer.", advice)


def _own_fault(request: web.BaseRequest, error: Exception) -> web.Response:
    """Logs a bug in the router without the error's text, which may quote a prompt or a key."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("A request failed with %s:\n%s", type(error).__name__, frames)
    if request.writer.output_size and request.transport:
        request.transport.abort()  # a reply has begun, and must not look complete
    return Refusal(500, "internal_error", "The router failed. Its log has the cause.").response()
