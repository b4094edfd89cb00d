"""Who a request is from, and what that client may use and see."""

from dataclasses import dataclass

from ..http.errors import Refusal
from ..http.headers import RANKS, Priority
from .scope import Scope, model_not_allowed


@dataclass(frozen=True, slots=True)
class Client:
    """The holder of a key, and what it is entitled to. Its name is safe in a label or a log."""

    name: str
    priority: Priority = Priority.NORMAL  # the default, and the highest that it may ask for
    weight: float = 1
    models: frozenset[str] | None = None  # None allows any model.
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None
    scope: Scope | None = None  # This is None on a router with no named clients.
    has_rivals: bool = False  # Another client has the same priority, or a higher one.

    def may_be_passed(self, priority: Priority) -> bool:
        """Whether the queue may have to put another request before this client's at `priority`."""
        return self.has_rivals or priority is not self.priority or priority is Priority.LOW

    def may_use(self, model: str | None, alias: str | None = None) -> bool:
        """Whether the key allows `model`, or the `alias` by which the request asked for it.

        A request that names no model could reach any, so it needs a key that allows all.
        """
        if self.models is None or model in self.models or alias in self.models:
            return True
        # Ollama lists `eye` as `eye:latest`.
        return model is not None and model.removesuffix(":latest") in self.models

    def require_model(self, model: str | None, alias: str | None = None) -> None:
        if not self.may_use(model, alias):
            raise model_not_allowed(self.models or ())

    def require_response(self, response_id: str) -> None:
        """Raises a 404 for another client's stored response, as if it did not exist."""
        if self.scope and not self.scope.owns_response(response_id, self.models):
            raise Refusal(404, "response_not_found", "This key has no response with that id.")

    def grant_priority(self, asked: str | None) -> Priority:
        """Returns the priority that `x-limpet-priority` asks for, capped at the client's own."""
        if not asked:
            return self.priority
        try:
            return max(Priority(asked.strip().lower()), self.priority, key=RANKS.__getitem__)
        except ValueError:
            message = "x-limpet-priority must be high, normal or low."
            raise Refusal(400, "invalid_priority", message) from None


ANONYMOUS = Client("anonymous")  # everyone without a named key


@dataclass(frozen=True, slots=True)
class Viewer:
    """Who asks for the status or metrics. Operators see all clients' figures, others their own."""

    sees_all: bool = False
    client: Client | None = None

    def sees(self, client: str) -> bool:
        return self.sees_all or bool(self.client and self.client.name == client)
