"""Adds up the requests, waiting time and tokens of each client, for each model."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from ..dialects.usage import Usage
from ..sliding_counter import SlidingCounter
from .client import ANONYMOUS
from .scoped_body import Uncached

# A removed client or model keeps its totals this many seconds, so that Prometheus can scrape them.
_KEPT_AFTER_REMOVAL = 300
_MOST_UNUSED_PAIRS = 500

ClientAndModel = tuple[str, str]


@dataclass(slots=True)
class UsageTotals:
    """One client's finished requests for one model, since the router started."""

    requests: int = 0
    wait_seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    replies_without_usage: int = 0

    def add_tokens(self, usage: Usage) -> None:
        self.prompt_tokens += usage.prompt
        self.cached_tokens += usage.cached
        self.output_tokens += usage.output


class UsageLedger:
    """Keeps the totals. Any model that no engine lists counts as `other_model`, to bound them."""

    def __init__(self, other_model: str) -> None:
        self.uncached = {cause: SlidingCounter() for cause in Uncached}  # requests, by client
        self._other_model = other_model
        self._clients = {ANONYMOUS.name}
        self._models: set[str] = set()
        self._totals: dict[ClientAndModel, UsageTotals] = {}
        self._last_used: dict[ClientAndModel, float] = {}

    def set_clients(self, names: Iterable[str]) -> None:
        self._clients = {ANONYMOUS.name, *names}
        self._forget_removed()

    def set_models(self, names: Iterable[str]) -> None:
        self._models = set(names)
        self._forget_removed()

    def add_request(self, client: str, model: str | None, wait_seconds: float) -> UsageTotals:
        """Counts a finished request, and returns the totals to which its tokens belong."""
        if not model or model not in self._models:
            model = self._other_model
        pair = (client, model)
        if pair not in self._totals:
            self._totals[pair] = UsageTotals()
        self._last_used[pair] = time.monotonic()
        totals = self._totals[pair]
        totals.requests += 1
        totals.wait_seconds += wait_seconds
        return totals

    def used(self) -> dict[ClientAndModel, UsageTotals]:
        self._forget_removed()
        return dict(sorted(self._totals.items()))

    def unused(self) -> list[ClientAndModel]:
        """Returns the pairs with no request yet, or none if too many would each need a series."""
        if len(self._clients) * len(self._models) > _MOST_UNUSED_PAIRS:
            return []
        pairs = {(client, model) for client in self._clients for model in self._models}
        return sorted(pairs - self._totals.keys())

    def _forget_removed(self) -> None:
        models = {*self._models, self._other_model}
        cutoff = time.monotonic() - _KEPT_AFTER_REMOVAL
        for (client, model), last_used in list(self._last_used.items()):
            if last_used <= cutoff and not (client in self._clients and model in models):
                del self._totals[client, model], self._last_used[client, model]
