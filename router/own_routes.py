"""Answers the routes that the router serves itself. The data path has checked the key."""

import asyncio
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any
from urllib.parse import unquote

from multidict import CIMultiDict
from prometheus_client import CONTENT_TYPE_LATEST

from .admin.api import Admin
from .clients.client import Client
from .clients.registry import ClientRegistry
from .fleet.adapter_history import unmarked
from .fleet.fleet import Fleet
from .fleet.listing import Listings
from .http.errors import Refusal
from .http.headers import for_lookup
from .http.routes import ONE_MODEL, PAGE_FILES, PAGE_PATHS, is_for_operators
from .messages import AdminReply, AdminRequest
from .scheduler.scheduler import Scheduler
from .telemetry.metrics import Metrics
from .telemetry.status import StatusReporter
from .telemetry.status_schema import encode_status
from .upstream.call import fetch
from .upstream.pool import ConnectionPool

_LIST_TIMEOUT = 5  # seconds
_CONTENT_TYPES = {
    "html": "text/html",
    "svg": "image/svg+xml",
    "css": "text/css",
    "js": "text/javascript",
}
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_PAGE_HEADERS = (
    ("Content-Security-Policy", _PAGE_POLICY),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
)


@dataclass(frozen=True)
class OwnRoutes:
    """Answers in the scheduler's process, so that the answer is the same through every worker."""

    scheduler: Scheduler
    clients: ClientRegistry
    pool: ConnectionPool
    admin: Admin
    status: StatusReporter
    metrics: Metrics
    is_ready: Callable[[], bool]
    _page: Mapping[str, AdminReply] = field(default_factory=lambda: _load_page(), init=False)

    async def answer(self, request: AdminRequest) -> AdminReply:
        fleet = self.scheduler.fleet
        match request.path:
            case "/health":
                return _json({"status": "alive"})
            case "/ready" | "/ping":  # SageMaker asks for `/ping`.
                self._require_ready()
                return _json({"status": "ready"})
            case "/load":  # This is vLLM's route, with the load of the whole fleet.
                in_flight = sum(engine.in_flight for engine in fleet.engines)
                return _json({"server_load": in_flight + self.scheduler.waiting})
            case "/metrics" if not request.base_model:
                return AdminReply(
                    self.metrics.render(request.viewer), content_type=CONTENT_TYPE_LATEST
                )
            case "/status.json":
                return AdminReply(encode_status(self.status.report(request.viewer)))
            case path if path in PAGE_PATHS and request.method in ("GET", "HEAD"):
                return self._page[path]
            case path if is_for_operators(request.method, path) or path == "/metrics":
                answer = await self.admin.answer(request)
                return answer if isinstance(answer, AdminReply) else _json(*answer)
            case path if request.viewer.client and request.headers is not None:
                self._require_ready()
                client = request.viewer.client
                cards = await _list_models(
                    fleet, self.pool, request.headers, client, self.clients.aliases
                )
                if request.base_model:
                    cards = self.admin.cards_under(request.base_model, cards)
                if path == "/v1/models":
                    return _json({"object": "list", "data": list(cards.values())})
                name = unquote(path.removeprefix(ONE_MODEL))
                if card := cards.get(name) or cards.get(f"{name}:latest"):
                    return _json(card)
                raise Refusal(404, "model_not_found", f"No engine lists the model {name[:200]!r}.")
        raise Refusal(404, "unknown_path", "Limpet does not forward this path.")

    def _require_ready(self) -> None:
        if not self.is_ready():
            raise Refusal(503, "not_ready", "No engine can serve.", {"Retry-After": "2"})


async def _list_models(
    fleet: Fleet,
    pool: ConnectionPool,
    given: CIMultiDict[str],
    client: Client,
    aliases: Mapping[str, str],
) -> dict[str, Any]:
    """Returns the entry in `/v1/models` of each model and alias that `client` may use, by name.

    A server that refuses to list its models for the router is asked with the client's own key.
    """
    cards: dict[str, Any] = {}
    for listing in dict.fromkeys(engine.listing for engine in fleet.engines if engine.listing):
        cards |= listing.cards()
    calls = [
        fetch(pool, engine, "/v1/models", _LIST_TIMEOUT, for_lookup(given))
        for engine, *_ in fleet.servers.values()
        if engine.listing and engine.listing.needs_clients_key and engine.healthy
    ]

    statuses = set()
    for answer in await asyncio.gather(*calls, return_exceptions=True):
        if not isinstance(answer, BaseException):  # One dead engine must not break the list.
            status, body = answer
            statuses.add(status)
            cards |= Listings().read(body).cards()
    if not cards and statuses & {401, 403}:
        message = "The engines refuse this key."
        raise Refusal(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})
    for card in cards.values():
        if card.get("parent") and isinstance(card.get("root"), str):
            card["root"] = unmarked(card["root"])
    allowed = {name: card for name, card in cards.items() if client.may_use(name)}
    listed = {name: card for name, card in allowed.items() if name not in aliases}
    for alias, model in aliases.items():
        if card := allowed.get(model) or allowed.get(f"{model}:latest"):
            listed[alias] = card | {"id": alias}
    return listed


def _load_page() -> dict[str, AdminReply]:
    """Returns the reply for each of `PAGE_PATHS`. The page holds no data, so it needs no key."""
    replies = {f"/status/{name}": _page_file(name) for name in PAGE_FILES}
    replies["/status"] = _page_file("index.html")
    # Like every URL in the page, these are relative, so a proxy may put the router under a prefix.
    for path, location in (("/", "status"), ("/status/", "../status")):
        replies[path] = AdminReply(b"", 302, "text/plain", (("Location", location),))
    return replies


def _page_file(name: str) -> AdminReply:
    body = (files(__package__) / "telemetry" / "page" / name).read_bytes()
    content_type = _CONTENT_TYPES[name.rpartition(".")[2]]
    return AdminReply(body, 200, f"{content_type}; charset=utf-8", _PAGE_HEADERS)


def _json(document: object, status: int = 200) -> AdminReply:
    return AdminReply(json.dumps(document).encode(), status)
