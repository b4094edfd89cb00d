"""The router's part in replacing engines one at a time. Whoever runs the engines does the rest."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..clients.registry import ClientRegistry
from ..config.address import EngineAddress
from ..fleet.engine import Engine
from ..fleet.membership import Membership
from ..scheduler.record import Request
from ..scheduler.scheduler import Scheduler
from .inventory import Inventory

_POLL_INTERVAL = 0.05


@dataclass(frozen=True)
class RolloutProgress:
    """How far a rollout has come. The state `undone` is shown until the next edit."""

    state: Literal["waiting", "rolling", "undoing", "undone"]
    done: int = 0
    total: int = 0
    engine: str | None = None  # This engine is being replaced now.
    cause: str | None = None  # This says why the rollout is being undone.
    command: str | None = None  # The operator runs this to confirm a `waiting` rollout.


@dataclass
class Changeover:
    """All that `limpet up` may ask of the router, or change in it, during a rollout."""

    scheduler: Scheduler
    membership: Membership
    clients: ClientRegistry
    inventory: Inventory
    publish: Callable[[], None]  # It tells the data path of a change in `clients`.
    client_timeout: float
    progress: RolloutProgress | None = None
    _aliases: dict[str, str] | None = None
    _coming: dict[str, str] | None = None

    def configure(self, aliases: dict[str, str]) -> None:
        """Applies the config file's aliases, unless `set_aliases` has taken charge of them."""
        in_force = aliases if self._aliases is None else self._aliases
        self.clients.set_aliases(in_force, self._coming)
        self.publish()
        self.scheduler.set_aliases(in_force, are_settled=self._coming is None)

    def set_aliases(self, aliases: dict[str, str], coming: dict[str, str] | None = None) -> None:
        """While other aliases are `coming`, a new request waits to learn its alias's model."""
        self._aliases = aliases
        self._coming = coming
        self.configure(aliases)

    def set_engines(self, addresses: Sequence[EngineAddress]) -> None:
        self.membership.configure(addresses, "flag")

    @property
    def awaits_confirmation(self) -> bool:
        return self.progress is not None and self.progress.state == "waiting"

    def confirm(self) -> bool:
        """Lets the waiting rollout go on, but no later one. Returns False if none waits."""
        if not (self.progress and self.awaits_confirmation):
            return False
        self.progress = replace(self.progress, state="rolling", command=None)
        return True

    def has_served(self, engine: Engine, since: float) -> bool:
        """Whether a client has had an answer, or part of one, from the engine since then."""
        return self.scheduler.outliers.records[engine].served_at > since

    async def read_weights(self, server: Engine) -> None:
        """Reads the server now, as a trainer may have updated it since the last reading."""
        await self.inventory.refresh(server)

    def holds_update(self, models: Collection[str]) -> bool:
        """Whether any of these models has trained weights, even if every server has lost them."""
        served = self.inventory.models.values()
        return any(each.is_updated and not each.names.isdisjoint(models) for each in served)

    def forget_weight_updates(self) -> None:
        """Accepts the loss of trained weights. An update stops counting once no server holds it."""
        for model in self.inventory.models.values():
            model.may_lose_update = True
            model.judge()

    async def retire(self, models: Collection[str]) -> None:
        """Refuses new requests for these models, and returns when earlier ones are answered."""
        scheduler = self.scheduler
        since = time.monotonic()
        scheduler.models.retired |= dict.fromkeys(models, since)

        def is_awaited(request: Request) -> bool:
            if request.arrived > since or request.awaits_aliases:
                return False
            if request.hints:
                return request.hints.model in models
            # Its body is still on its way, so its model is not known yet.
            return time.monotonic() < since + self.client_timeout

        while any(map(is_awaited, scheduler.requests)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL)

    def reinstate(self, models: Collection[str]) -> None:
        for model in models:
            self.scheduler.models.retired.pop(model, None)
