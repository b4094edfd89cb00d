"""Who a request is from."""

from dataclasses import dataclass

from ..http.errors import Refusal
from ..placement.priority import Priority


@dataclass(frozen=True, slots=True)
class Client:
    """The holder of a key, and what it is entitled to. Its name is safe in a label or a log."""

    name: str
    priority: Priority = Priority.NORMAL  # its requests' own, and the most that one may ask for
    weight: float = 1
    models: frozenset[str] | None = None  # None allows any

    def require_model(self, model: str | None) -> None:
        if self.models is not None and model not in self.models:
            allowed = ", ".join(sorted(self.models))
            raise Refusal(403, "model_not_allowed", f"This key may use only: {allowed}.")


ANONYMOUS = Client("anonymous")  # everyone without a named key
