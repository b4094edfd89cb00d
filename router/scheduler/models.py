"""Resolves the name in a request to a model's pool, and follows an alias that moves."""

import asyncio
from collections.abc import Awaitable, Callable

from ..fleet.catalog import Catalog
from ..fleet.pool import ModelPool
from ..http.errors import Refusal
from ..media.hints import RoutingHints
from ..placement.plans import PinnedToEngine
from .record import Request


class NameResolver:
    """Has the last word on what a name stands for. A worker's aliases may be a moment out of date.

    `relist` asks every engine for its models again.
    """

    def __init__(
        self, catalog: Catalog, aliases: dict[str, str], relist: Callable[[], Awaitable[None]]
    ) -> None:
        self.aliases = aliases
        # This is clear while a rollout cannot yet tell which model its aliases will stand for.
        self.settled = asyncio.Event()
        self.settled.set()
        self.retired: dict[str, float] = {}  # models that take no request which arrives after then
        self._catalog = catalog
        self._relist = relist

    async def resolve(self, request: Request, hints: RoutingHints) -> ModelPool:
        """Raises a Refusal if the client may not use the model, or no engine serves it."""
        if not self.settled.is_set():
            await self._wait_until_settled(request)
        if request.alias in self.aliases:
            _rename(request, hints, self.aliases[request.alias])
        model = hints.model
        if not (request.stored_response or request.route == "/version"):  # These name no model.
            request.client.require_model(model, request.alias)
        if model in self.retired and request.arrived > self.retired[model]:
            raise Refusal(404, "model_not_found", f"The model {model!r} is no longer served.")
        if hints.is_unread and self._catalog.is_mixed:
            message = "The fleet has several models, and this body's `model` cannot be read."
            raise Refusal(400, "unreadable_body", message)

        if request.base_model:
            return await self._resolve_under(request.base_model, hints)

        # An engine may take any name for its own model, which a key with `models` may not reach.
        may_guess = request.client.models is None
        if pool := self._catalog.find(model, may_guess=may_guess):
            return pool
        await self._relist()  # An adapter may have been loaded a moment ago.
        pool = self._catalog.find(model, may_guess=may_guess) or self._catalog.find_resolvers(model)
        if pool is None:
            raise self._catalog.not_found(model)
        return pool

    def follow_alias(self, request: Request) -> ModelPool | None:
        """Renames a request that is on no engine, if its alias has moved. Returns its new pool.

        It stays with its old model until the new one has an engine.
        """
        ticket = request.ticket
        model = self.aliases.get(request.alias or "")
        if not (ticket and request.hints and model) or model == ticket.model or ticket.choice:
            return None
        is_bound = isinstance(ticket.plan, PinnedToEngine)  # to a response that is stored there
        if is_bound or not request.client.may_use(model, request.alias):
            return None
        if pool := self._catalog.find(model, may_guess=False):
            _rename(request, request.hints, model)
        return pool

    async def _resolve_under(self, base_model: str, hints: RoutingHints) -> ModelPool:
        """A trainer must never get rollouts from a model other than the one that it updates."""
        catalog = self._catalog
        hints.model = hints.model or base_model
        if not catalog.find(hints.model, may_guess=False):
            await self._relist()
        if (base := catalog.find(base_model, may_guess=False)) is None:
            raise catalog.not_found(base_model)
        pool = catalog.find(hints.model, may_guess=False)
        if pool is None or not set(pool.engines).issubset(base.engines):
            message = (
                f"{hints.model[:200]!r} is not {base_model[:200]!r}, nor an adapter of its own."
            )
            raise Refusal(404, "model_not_found", message)
        return pool

    async def _wait_until_settled(self, request: Request) -> None:
        began = request.clock.now()
        request.awaits_aliases = True
        try:
            await self.settled.wait()
        finally:
            request.awaits_aliases = False
            request.queued_for += request.clock.now() - began


def _rename(request: Request, hints: RoutingHints, model: str) -> None:
    """The data path changes the body to match, when it gets its next assignment."""
    if hints.model != model:
        hints.model = model
        if request.prefix:
            request.prefix.set_model(model)
