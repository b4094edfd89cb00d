"""Answers the routes that the router serves itself. The data path has checked the key."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import unquote

from prometheus_client import CONTENT_TYPE_LATEST

from ..clients.registry import ClientRegistry
from ..http.errors import Refusal
from ..http.routes import FLEET_CALLS, ONE_MODEL
from ..messages import Page, Question
from ..scheduler.scheduler import Scheduler
from ..upstream.pool import Pool
from .admin import Admin
from .metrics import Metrics
from .model_list import gather_cards
from .status import Status


@dataclass(frozen=True)
class OwnRoutes:
    """These are in the scheduler's process, so every worker gives the same answer."""

    scheduler: Scheduler
    clients: ClientRegistry
    pool: Pool
    admin: Admin
    status: Status
    metrics: Metrics
    is_ready: Callable[[], bool]

    async def answer(self, question: Question) -> Page:
        fleet = self.scheduler.fleet
        match question.path:
            case "/health":
                return _json({"status": "alive"})
            case "/ready" | "/ping":  # the second is SageMaker's
                self._require_ready()
                return _json({"status": "ready"})
            case "/load":  # as vLLM has it, but for the whole fleet
                in_flight = sum(engine.in_flight for engine in fleet.engines)
                return _json({"server_load": in_flight + self.scheduler.waiting})
            case "/metrics":
                return Page(self.metrics.render(question.viewer), content_type=CONTENT_TYPE_LATEST)
            case "/status.json":
                return _json(self.status.document(question.viewer))
            case path if path.startswith("/admin/") or FLEET_CALLS.get(path) == question.method:
                answer = await self.admin.answer(question)
                return answer if isinstance(answer, Page) else _json(*answer)
            case path if question.viewer.client and question.headers is not None:
                self._require_ready()
                client = question.viewer.client
                cards = await gather_cards(
                    fleet, self.pool, question.headers, client, self.clients.aliases
                )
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


def _json(document: object, status: int = 200) -> Page:
    return Page(json.dumps(document).encode(), status)
