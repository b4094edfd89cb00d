"""Checks each request's key, and sends it on: to an engine, or to the router's own routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from random import getrandbits
from socket import socket
from urllib.parse import unquote

from aiohttp import web
from multidict import CIMultiDict

from ..clients.client import Viewer
from ..clients.registry import ClientRegistry, wrong_key
from ..clients.scope import model_not_allowed
from ..clients.scoped_body import ADAPTER_HEADER
from ..config.settings import MIB, RouterSettings
from ..health.trial_sender import TrialSender
from ..http import browsers as cors
from ..http.browsers import refuse_foreign_pages
from ..http.errors import Refusal, own_fault
from ..http.headers import KEY_HEADERS, PRIORITY, RANK, REQUEST_ID
from ..http.routes import (
    BATCH_PATH,
    FLEET_CALLS,
    INFERENCE_PATHS,
    ONE_MODEL,
    PAGE_PATHS,
    READ_ONLY_PATHS,
    STORED_RESPONSE,
    is_for_operators,
    under_a_model,
    without_stray_slashes,
)
from ..messages import AdminReply, AdminRequest, Arrival, RequestEnd, Scheduling
from ..upstream.pool import ConnectionPool
from . import headers
from .batch_relay import relay_batch_call
from .body_reader import read_unbudgeted
from .exchange import Exchange
from .fan_out import FanOut
from .forwarder import Forwarder
from .headers import query_for_engine
from .listener import Listener
from .preparation import Preparer
from .relay import end_with, relay

_LARGEST_ADMIN_BODY = 16 * 1024
_LARGEST_BODY_FOR_ENGINES = 64 * MIB  # for an admin's call that is passed on to them


class DataPath(Listener):
    """Answers every request, errors included, and closes each handle that it opens.

    `answer_own` answers the router's own routes, in the scheduler's process.
    """

    def __init__(
        self,
        settings: RouterSettings,
        sockets: list[socket],
        count_engines: Callable[[], int],
        *,
        scheduler: Scheduling,
        answer_own: Callable[[AdminRequest], Awaitable[AdminReply]],
        clients: ClientRegistry,
        connections: ConnectionPool,
    ) -> None:
        super().__init__(settings, sockets, count_engines)
        self._scheduler = scheduler
        self._answer_own = answer_own
        self._clients = clients
        self._pool = connections
        self._preparer = Preparer(settings)
        self._trials = TrialSender(scheduler, connections)
        self._timeout = settings.request_timeout
        self._paths = INFERENCE_PATHS.union(settings.extra_path)
        self._under_a_model = under_a_model(self._paths)
        self._origins = settings.allowed_origins

    async def __aexit__(self, *_: object) -> None:
        async with aclosing(self._trials):
            await super().__aexit__()

    @property
    def is_held_up(self) -> bool:
        """Whether requests wait here, for lack of sockets."""
        return self._pool.is_short

    def set_clients(self, clients: ClientRegistry) -> None:
        self._clients = clients

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = self._new_exchange(request)
        forwarder = self._new_forwarder(exchange)
        handle = None
        was_abandoned = False
        try:
            if not self._clients.requires_key:
                refuse_foreign_pages(request, self._origins)
            # TRL would wait for ever if `/health` refused a wrong key, so that route needs none.
            if (
                exchange.base_model
                and exchange.path != "/health"
                and not cors.is_preflight(request)
            ):
                _require_admin(request, self._clients)
            if not self._is_for_an_engine(exchange):
                if BATCH_PATH.fullmatch(exchange.path) and not cors.is_preflight(request):
                    self._identify(exchange)
                    return await relay_batch_call(exchange, self._settings)
                return _described(await self._own_route(exchange), exchange)
            try:
                self._identify(exchange)
                exchange.priority = exchange.client.grant_priority(request.headers.get(PRIORITY))
            except Refusal:
                exchange.former_client = self._clients.former_holder(request.headers)
                raise
            finally:  # A request that is refused here is counted too.
                arrival = _arrival(exchange, self._clients)
                handle = await self._scheduler.open(arrival, forwarder)
            self._check_rights(exchange)
            if (is_short := self.is_nearly_full) or exchange.client.scope:
                await handle.admit(is_short)
            aliases = self._clients.known_aliases
            prepared = await self._preparer.prepare(
                exchange, handle, arrival.headers, aliases, self._scheduler.may_have_vllm
            )
            if prepared.parts:
                reply = await FanOut(exchange, handle, prepared, self._new_forwarder).answer()
                if reply is not None:
                    return reply
            head, template, contents, _ = prepared
            return await forwarder.forward(handle, head, template, contents, relay)
        except Refusal as error:
            refusal = error
            exchange.status = refusal.status
        except asyncio.CancelledError:
            was_abandoned = True
            if not self.is_out_of_grace or exchange.is_answered:
                raise
            refusal = _stopped(exchange)
            exchange.status = refusal.status
        except ConnectionError:
            was_abandoned = True
            return web.Response(status=exchange.status)  # It is never sent: the client has left.
        except Exception as error:
            refusal = own_fault(error)
            exchange.status = refusal.status
            if exchange.is_answered and request.writer.output_size and request.transport:
                request.transport.abort()  # A reply has begun, and must not look complete.
        finally:
            if handle is not None:
                ending = exchange.status, exchange.id, exchange.relayed, exchange.symptom
                handle.close(RequestEnd(*ending, was_abandoned, forwarder.output))
        # The traceback and this frame would keep each other alive, and the body with them.
        refusal.__traceback__ = None
        if exchange.opened is None:
            return _described(refusal.response(), exchange)
        await end_with(refusal, exchange, exchange.opened)
        return exchange.opened

    def _new_forwarder(self, exchange: Exchange) -> Forwarder:
        return Forwarder(exchange, self._pool, self._timeout, self._trials)

    def _new_exchange(self, request: web.BaseRequest) -> Exchange:
        request_id = request.headers.get(REQUEST_ID)
        if not request_id or self._clients.holds_own_key(request_id):  # An id is logged.
            request_id = f"{getrandbits(128):032x}"
        path = request.rel_url.raw_path
        base_model = None
        if path not in self._paths and path not in PAGE_PATHS:
            if parts := self._under_a_model.fullmatch(path):
                name = unquote(parts[1])
                base_model = self._clients.aliases.get(name, name)
                path = f"/{parts[2]}"
            path = without_stray_slashes(path)
        exchange = Exchange(request, request_id, path, base_model)
        if self._origins:
            exchange.cors_headers = cors.permissions(request, self._origins)
        return exchange

    def _is_for_an_engine(self, exchange: Exchange) -> bool:
        path = exchange.path
        if cors.is_preflight(exchange.request):
            return False
        if path in self._paths or (path in READ_ONLY_PATHS and exchange.request.method == "GET"):
            exchange.route = path
        elif stored := STORED_RESPONSE.fullmatch(path):
            exchange.route = "/v1/responses/{id}"
            exchange.stored_response = stored[1]
        return bool(exchange.route)

    def _identify(self, exchange: Exchange) -> None:
        given = exchange.request.headers
        if self._clients.requires_key:
            exchange.client = self._clients.identify(given, exchange.path)
            exchange.has_our_key = True
        else:
            offered = (value for name in KEY_HEADERS for value in given.getall(name, ()))
            exchange.has_our_key = any(map(self._clients.holds_own_key, offered))
        exchange.query = headers.query_for_engine(exchange.request, self._clients)

    def _check_rights(self, exchange: Exchange) -> None:
        """Refuses a request that its key and its headers already rule out."""
        if self.is_out_of_grace:
            raise _stopped(exchange)
        if (models := exchange.client.models) is not None:
            for model in exchange.request.query.getall("model", ()):
                exchange.client.require_model(model)
            for adapter in exchange.request.headers.getall(ADAPTER_HEADER, ()):
                # No alias is replaced in a header, so an engine would take it for another model.
                if adapter not in models or adapter in self._clients.aliases:
                    raise model_not_allowed(models)
        if exchange.stored_response:
            exchange.client.require_response(exchange.stored_response)

    async def _own_route(self, exchange: Exchange) -> web.Response:
        request = exchange.request
        method = request.method
        path = exchange.path
        if cors.is_preflight(request):
            return web.Response(status=204)
        if path in PAGE_PATHS:
            # The page's links are relative, so it is not served under a path with stray slashes.
            path = request.rel_url.raw_path

        own_request = AdminRequest(method, path)
        if path == "/v1/models" or (path.startswith(ONE_MODEL) and method == "GET"):
            self._identify(exchange)
            viewer = Viewer(client=exchange.client)
            own_request = AdminRequest(
                method, path, viewer, headers.for_engine(exchange, self._clients)
            )
        elif path in ("/metrics", "/status.json"):
            is_operator = self._clients.is_operator(request.headers)
            if path == "/status.json" and not is_operator:
                self._clients.identify(request.headers, path)
            viewer = Viewer(sees_all=True)
            if self._clients.has_named and not is_operator:
                viewer = Viewer(client=self._clients.find(request.headers, path))
            own_request = AdminRequest(method, path, viewer)
        elif is_for_operators(method, path):
            own_request = await _read_admin_request(request, path, self._clients)
        reply = await self._answer_own(own_request._replace(base_model=exchange.base_model))
        about = {"Content-Type": reply.content_type, "Cache-Control": "no-store"}
        about.update(reply.headers)
        return web.Response(body=reply.body, status=reply.status, headers=about)


def _described(response: web.Response, exchange: Exchange) -> web.Response:
    headers.describe(response.headers, exchange)
    if not exchange.request.content.is_eof():
        response.force_close()
    return response


def _arrival(exchange: Exchange, clients: ClientRegistry) -> Arrival:
    request = exchange.request
    return Arrival(
        exchange.id,
        time.monotonic(),
        exchange.route,
        exchange.client,
        exchange.priority,
        headers.for_engine(exchange, clients),
        request.method,
        request.scheme,
        request.remote,
        exchange.stored_response,
        exchange.former_client,
        exchange.base_model,
    )


def _stopped(exchange: Exchange) -> Refusal:
    """The refusal of a request that is still without a reply when the grace period ends."""
    advice = {"Retry-After": "1"}
    if exchange.assignment and exchange.is_background:
        advice["x-should-retry"] = "false"  # The engine may be at work on it.
    return Refusal(503, "router_stopped", "The router stopped before it could answer.", advice)


def _require_admin(request: web.BaseRequest, clients: ClientRegistry) -> None:
    if not clients.has_admin_key:
        raise Refusal(404, "unknown_path", "The admin API is off without --admin-key.")
    if not clients.is_admin(request.headers):
        raise wrong_key()


async def _read_admin_request(
    request: web.BaseRequest, path: str, clients: ClientRegistry
) -> AdminRequest:
    _require_admin(request, clients)
    passed_on = [(RANK, rank) for rank in request.headers.getall(RANK, ())]
    # A router that asks clients for no key lets the caller give the engines' own.
    authorization = request.headers.get("Authorization", "")
    if authorization.startswith("Bearer ") and not clients.requires_key:
        passed_on.append(("Authorization", authorization))
    headers = CIMultiDict(each for each in passed_on if not clients.holds_own_key(each[1]))
    goes_on = path.endswith((*FLEET_CALLS, "/v1/chat/completions"))
    body = await read_unbudgeted(
        request, _LARGEST_BODY_FOR_ENGINES if goes_on else _LARGEST_ADMIN_BODY
    )
    query = query_for_engine(request, clients)
    return AdminRequest(request.method, path, headers=headers, query=query, body=body)
