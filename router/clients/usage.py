"""Who used what: requests, wait and tokens for each client and model."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from ..fleet.catalog import Catalog
from ..fleet.fleet import Fleet
from ..scheduler.record import Request
from ..telemetry.model_load import OTHER_MODEL
from ..telemetry.sliding_counter import SlidingCounter
from .client import ANONYMOUS
from .scoped_body import Uncached

KEPT_AFTER_REMOVAL = 300  # seconds, so that the last requests are still scraped
_MOST_ZEROED = 500

Account = tuple[str, str]  # a client's name and a model's


@dataclass(slots=True)
class Totals:
    """One client's finished requests for one model, since the router started."""

    requests: int = 0
    wait_seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    replies_without_usage: int = 0


class UsageLedger:
    """Owns the `Totals`. No request can add a name: they come from the config and the engines."""

    def __init__(self, fleet: Fleet, catalog: Catalog) -> None:
        self.uncached = {cause: SlidingCounter() for cause in Uncached}  # requests, by client
        self._catalog = catalog
        self._clients = {ANONYMOUS.name}
        self._models = set(catalog.listed)
        self._totals: dict[Account, Totals] = {}
        self._last_used: dict[Account, float] = {}
        fleet.observers.append(self._on_fleet_change)

    def set_clients(self, names: Iterable[str]) -> None:
        self._clients = {ANONYMOUS.name, *names}
        self._forget_removed()

    def record(self, request: Request) -> None:
        model = request.hints.model if request.hints else None
        account = request.client.name, model if model and model in self._models else OTHER_MODEL
        if (totals := self._totals.get(account)) is None:
            totals = self._totals[account] = Totals()
        self._last_used[account] = time.monotonic()
        totals.requests += 1
        totals.wait_seconds += request.queued_for
        if request.uncached:
            self.uncached[request.uncached].add(request.client.name)
        if not request.runs_model:
            return  # any usage in the reply is that of another request
        if usage := request.usage:
            totals.prompt_tokens += usage.prompt
            totals.cached_tokens += usage.cached
            totals.output_tokens += usage.output
        elif request.first_byte_after is not None and request.engine_status == 200:
            totals.replies_without_usage += 1

    def used(self) -> dict[Account, Totals]:
        self._forget_removed()
        return dict(sorted(self._totals.items()))

    def unused(self) -> list[Account]:
        """Those with no request yet, unless there are too many to be worth a series each."""
        if len(self._clients) * len(self._models) > _MOST_ZEROED:
            return []
        accounts = {(client, model) for client in self._clients for model in self._models}
        return sorted(accounts - self._totals.keys())

    def _on_fleet_change(self) -> None:
        self._models = set(self._catalog.listed)
        self._forget_removed()

    def _forget_removed(self) -> None:
        clients, models = self._clients, {*self._models, OTHER_MODEL}
        long_ago = time.monotonic() - KEPT_AFTER_REMOVAL
        for (client, model), when in list(self._last_used.items()):
            if when <= long_ago and not (client in clients and model in models):
                del self._totals[client, model], self._last_used[client, model]
