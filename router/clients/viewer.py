"""Who asks for the status or the metrics, and so whose figures they may show."""

from dataclasses import dataclass

from .client import Client


@dataclass(frozen=True, slots=True)
class Viewer:
    """An operator sees all, a client sees its own, and one without a key sees no client's."""

    sees_all: bool = False
    client: Client | None = None

    def sees(self, client: str) -> bool:
        return self.sees_all or bool(self.client and self.client.name == client)
