"""The admin API. What it changes is this router's alone, and lasts until the router stops."""

import asyncio
import json
import logging
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from multidict import CIMultiDict
from pydantic import ValidationError

from ..clients.registry import ClientRegistry
from ..config.address import EngineAddress
from ..config.file import shown
from ..fleet.engine import Engine
from ..fleet.membership import Membership
from ..http.errors import Refusal
from ..http.headers import RANK
from ..http.routes import FLEET_CALLS
from ..messages import AdminReply, AdminRequest
from ..scheduler.scheduler import Scheduler
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import ConnectionPool, Endpoint
from .broadcast import Answer, FleetCall
from .calls import ModelCalls
from .changeover import Changeover

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.02
_DIRECT = re.compile(r"/admin/engines/([^/]+)/direct(/.+)")
# `limpet check` needs these from each engine, and may be able to reach only the router.
_DIRECT_ROUTES = {
    ("GET", "/metrics"),
    ("GET", "/version"),
    ("GET", "/v1/models"),
    ("POST", "/v1/chat/completions"),
}
_DIRECT_TIMEOUT = 300


class Admin:
    """Answers `/admin/…` and the calls for a whole model. The data path has checked the key."""

    def __init__(
        self,
        scheduler: Scheduler,
        membership: Membership,
        pool: ConnectionPool,
        clients: ClientRegistry,
        calls: ModelCalls,
        changeover: Changeover,
    ) -> None:
        self._scheduler = scheduler
        self._fleet = scheduler.fleet
        self._queue = scheduler.queue
        self._catalog = scheduler.catalog
        self._membership = membership
        self._pool = pool
        self._clients = clients
        self._calls = calls
        self._inventory = calls.inventory
        self._changeover = changeover

    async def answer(self, request: AdminRequest) -> Answer | AdminReply:
        if FLEET_CALLS.get(request.path) == request.method:
            call = FleetCall(
                request.method, request.path, request.query, request.body, request.base_model
            )
            return await self._calls.answer(call)
        if request.base_model and request.path == "/metrics":
            text = await self._calls.metrics(request.base_model)
            return AdminReply(text, 200, "text/plain; version=0.0.4; charset=utf-8")
        if direct := _DIRECT.fullmatch(request.path):
            return await self._ask_engine(self._named(unquote(direct[1]))[0], direct[2], request)
        return await self._answer_own_call(request)

    def cards_under(self, base_model: str, cards: dict[str, Any]) -> dict[str, Any]:
        """Keeps that model's names and adapters. It comes first, since TRL uses the first name."""
        model = self._calls.model_named(base_model)
        aliases = self._clients.aliases
        names = [name for name in cards if model.answers_to(aliases.get(name, name))]
        return {name: cards[name] for name in sorted(names, key=lambda name: name != base_model)}

    async def _answer_own_call(self, request: AdminRequest) -> Answer:
        """Answers a call that the router carries out itself, and does not pass on."""
        call = (request.method, *map(unquote, request.path.split("/")[2:]))
        model = None
        for name, value in parse_qsl(request.query, keep_blank_values=True):
            # If it were ignored, `pause?modle=x` would pause the whole fleet.
            if name != "model" or model is not None or call[1:] not in (("pause",), ("resume",)):
                message = f"This call of the admin API has no parameter {shown(name)}."
                raise Refusal(400, "unknown_parameter", message)
            model = self._clients.aliases.get(value, value)
        if call != ("POST", "engines") and request.body.strip() not in (b"", b"{}"):
            raise Refusal(400, "unknown_parameter", "This call of the admin API takes no body.")
        match call:
            case "GET", "engines":
                return self._list()
            case "POST", "engines":
                self._add(request.body)
                return self._list(status=201)
            case "DELETE", "engines", name:
                self._remove(name)
                return self._list()
            case "POST", "engines", name, "drain" | "resume" as verb:
                await self._set_drained(name, verb == "drain")
                return self._list()
            case "POST", "engines", name, "vouch":
                server = self._inventory.servers[self._server_of(name)]
                log.info("The admin API vouches for the weights of %s", server.name)
                await self._inventory.weights.vouch_for(server)
                return self._list()
            case "POST", "confirm-edit":
                if not self._changeover.confirm():
                    raise Refusal(409, "nothing_to_confirm", "No edit waits to be confirmed.")
                return self._list()
            case "GET", "adapters":
                return self._list_adapters()
            case "POST", "reset-caches":
                return await self._calls.reset_caches()
            case "POST", "pause" if model is not None:
                return await self._pause_model(model)
            case "POST", "resume" if model is not None:
                return self._resume_model(model)
            case "POST", "pause":
                return await self._pause_fleet()
            case "POST", "resume":
                log.info("The admin API resumes the fleet")
                self._queue.resume()
                return {"paused": False}, 200
        raise Refusal(404, "unknown_path", "The admin API has no such method and path.")

    async def _ask_engine(self, engine: Engine, route: str, request: AdminRequest) -> AdminReply:
        """Calls one engine without waiting in the queue, so that the engine alone is timed."""
        if (request.method, route) not in _DIRECT_ROUTES:
            raise Refusal(404, "unknown_path", "The admin API has no such method and path.")
        if request.method == "POST" and (self._queue.is_paused or not engine.capacity):
            raise Refusal(409, "engine_is_out", f"{engine.name} takes no requests now.")
        given = request.headers or CIMultiDict()
        own = {RANK: given[RANK]} if RANK in given else {}
        key = {"Authorization": given["Authorization"]} if "Authorization" in given else {}
        target = _Target(engine.endpoint, engine.base_path, key | engine.headers | own)
        try:
            status, body = await fetch(
                self._pool, target, route, _DIRECT_TIMEOUT, method=request.method, body=request.body
            )
        except (Unreachable, Died, TimeoutError) as error:
            message = str(error) or "It did not answer in time."
            raise Refusal(502, "engine_failed", message) from None
        # As plain text, a page from an engine cannot run as one of the router's own.
        return AdminReply(body, status, "text/plain; charset=utf-8")

    def _list(self, status: int = 200) -> Answer:
        engines = [*self._fleet.engines, *self._fleet.leaving]
        return {"engines": list(map(_describe_fully, engines))}, status

    def _list_adapters(self) -> Answer:
        adapters: dict[tuple[str, str], list[str]] = {}
        for name, (server, *_) in self._fleet.servers.items():
            for card in server.listing.cards().values() if server.listing else ():
                if card.get("parent"):
                    adapters.setdefault((card["id"], str(card["parent"])), []).append(name)
        rows = [{"name": n, "model": m, "engines": e} for (n, m), e in sorted(adapters.items())]
        return {"adapters": rows}, 200

    def _add(self, body: bytes) -> None:
        try:
            address = EngineAddress.model_validate(json.loads(body))
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*(shown(str(part)) for part in first["loc"]), first["msg"]])
            raise Refusal(400, "invalid_engine", cause.replace("Value error, ", "")) from None
        except (ValueError, RecursionError):
            raise Refusal(400, "invalid_engine", "The body is not JSON.") from None
        if address.name in self._membership:
            raise Refusal(409, "engine_exists", f"There is already an engine {address.name}.")
        log.info("The admin API adds %s", address.name)
        self._membership.add(address)

    def _remove(self, name: str) -> None:
        if name not in self._membership:
            server = self._named(name)[0].location.name
            raise Refusal(409, "engine_is_a_rank", f"Drain this rank, or remove all of {server}.")
        log.info("The admin API removes %s", name)
        self._membership.remove(name)

    async def _set_drained(self, name: str, is_drained: bool) -> None:
        engines = self._named(name)
        if not is_drained and any(engine.is_drained for engine in engines):
            await self._inventory.refresh(self._server_of(name))
        with self._fleet.one_change():
            for engine in engines:
                self._fleet.set_drained(engine, is_drained)

    def _server_of(self, name: str) -> Engine:
        return self._fleet.ranks_of(self._named(name)[0])[0]

    def _named(self, name: str) -> list[Engine]:
        if engines := [e for e in self._fleet.engines if name in (e.name, e.location.name)]:
            return engines
        raise Refusal(404, "unknown_engine", f"There is no engine {name[:200]!r}.")

    async def _pause_fleet(self) -> Answer:
        log.info("The admin API pauses the fleet")
        if not await self._queue.pause():
            raise Refusal(409, "resumed", "The fleet was resumed before it was idle.")
        return {"paused": True, "queued_requests": self._scheduler.waiting}, 200

    async def _pause_model(self, model: str) -> Answer:
        if model not in self._catalog.listed:
            raise self._catalog.not_found(model)
        log.info("The admin API pauses %r", model)
        self._fleet.set_paused(model, True)
        engines = self._catalog.listed[model].listed_by
        while any(engine.in_flight for engine in engines):
            await asyncio.sleep(_POLL_INTERVAL)
            if model not in self._fleet.paused_models:
                raise Refusal(409, "resumed", "The model was resumed before it was idle.")
        return {"paused": True, "model": model}, 200

    def _resume_model(self, model: str) -> Answer:
        if model not in self._fleet.paused_models and model not in self._catalog.listed:
            raise self._catalog.not_found(model)
        log.info("The admin API resumes %r", model)
        self._fleet.set_paused(model, False)
        return {"paused": False, "model": model}, 200


def _describe_fully(engine: Engine) -> dict[str, Any]:
    return {
        "name": engine.name,
        "state": engine.state,
        "trouble": engine.trouble or None,
        "drained": engine.is_withdrawn,
        "weight": engine.weight,
        "in_flight": engine.in_flight,
        "models": list(engine.listing.models) if engine.listing else [],
        "url": str(engine.location.url),
        "source": engine.location.source,
    }


class _Target(NamedTuple):
    """An engine's address, with the headers for one direct call."""

    endpoint: Endpoint
    base_path: str
    headers: dict[str, str]
