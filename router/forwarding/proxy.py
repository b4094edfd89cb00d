"""A request's way through the router: read it, find its media, plan, deliver."""

import time
from dataclasses import dataclass

from aiohttp import web

from ..clients.body_reader import BodyReader
from ..clients.budget import Budget, Reservation
from ..clients.inspection import Inspector
from ..clients.spool import Spool
from ..fleet.catalog import Catalog
from ..fleet.engine import Engine
from ..fleet.fleet import Fleet
from ..fleet.prober import Prober
from ..health.judge import Judge
from ..http.errors import Refusal
from ..http.headers import REQUEST_ID
from ..media.hints import RoutingHints
from ..placement.deferred import Deferred
from ..placement.pinned import PinnedToEngine
from ..placement.policy import Plan, Policy
from ..queue.dispatcher import Dispatcher
from ..queue.ticket import Ticket
from ..scoping.bodies import Opening
from ..upstream.call import Call, Outgoing
from ..upstream.pool import Pool
from . import headers
from .background import BackgroundResponses
from .delivery import Delivery
from .exchange import Exchange
from .observer import Observer
from .quotas import Quotas
from .response_owners import ResponseOwners
from .trials import Trials
from .uuid_owners import UuidOwners


@dataclass(frozen=True)
class Proxy:
    """Forwards a request, and holds its share of the byte budget until the reply begins."""

    budget: Budget
    body_reader: BodyReader
    inspector: Inspector
    quotas: Quotas
    policy: Policy
    owners: ResponseOwners
    fleet: Fleet
    catalog: Catalog
    prober: Prober
    dispatcher: Dispatcher
    judge: Judge
    pool: Pool
    request_timeout: float
    observer: Observer
    uuids: UuidOwners
    trials: Trials
    spool: Spool
    background: BackgroundResponses

    async def forward(self, exchange: Exchange) -> web.StreamResponse:
        request = exchange.request
        outgoing = Outgoing(
            request.method, request.rel_url.raw_path_qs, headers.for_engine(exchange)
        )

        def free_body() -> None:
            outgoing.body = ()
            reservation.shrink_to(0)
            self.spool.release(reservation)

        def on_answer(engine: Engine, call: Call) -> None:
            free_body()  # no retry can follow, and the reply may stream for long
            if exchange.route == "/v1/responses":
                self.owners.learn(call.start, engine)
            if hints.uuids and exchange.engine_status == 200:
                self.uuids.learn(hints, engine.name)

        with Reservation(self.budget, exchange.client.name, exchange.priority) as reservation:
            ticket = None
            try:
                hints, opening = await self._read(exchange, outgoing, reservation)
                await self._check_model(exchange, hints)
                self.observer.on_hints(exchange)
                if exchange.client.tokens_per_minute:
                    await self.quotas.take_advance(exchange)
                outgoing.at_most_once = hints.is_background and exchange.route == "/v1/responses"
                if hints.request_id and REQUEST_ID not in request.headers:
                    _defer_to_body_id(exchange, outgoing, hints.request_id)
                plan = await self._plan(exchange, hints, outgoing)
                ticket = _ticket(exchange, hints, plan, reservation.size)
                if self.spool.wants(outgoing.size) and self._may_delay_other_models(hints.model):
                    outgoing.body = await self.spool.move(outgoing.body, reservation)
                return await Delivery(
                    fleet=self.fleet,
                    dispatcher=self.dispatcher,
                    judge=self.judge,
                    pool=self.pool,
                    request_timeout=self.request_timeout,
                    observer=self.observer,
                    exchange=exchange,
                    outgoing=outgoing,
                    ticket=ticket,
                    opening=opening,
                    trials=self.trials,
                    background=self.background,
                    on_answer=on_answer,
                ).run()
            finally:
                free_body()  # or a traceback would keep it until the next collection
                exchange.queued_for += ticket.waited if ticket else 0

    async def _read(
        self, exchange: Exchange, outgoing: Outgoing, reservation: Reservation
    ) -> tuple[RoutingHints, Opening | None]:
        """Gives `outgoing` its body: the client's own bytes, or else those scoped to the client."""
        request, client = exchange.request, exchange.client
        body = await self.body_reader.read(request, reservation)
        if not (client.scope and body):
            outgoing.body = (body,)
            exchange.hints = await self.inspector.read_hints(request, body, reservation)
            return exchange.hints, None
        scoped = await self.inspector.scope(
            request, body, reservation, exchange.route, client.scope
        )
        outgoing.body, exchange.hints, exchange.demand = scoped.rest, scoped.hints, scoped.demand
        headers.describe_scoped_body(outgoing.headers, is_form=bool(scoped.opening.delimiter))
        for adapter in scoped.adapters:
            client.require_model(adapter)
        if scoped.hints.previous_response:
            client.require_response(scoped.hints.previous_response)
        return scoped.hints, scoped.opening

    async def _check_model(self, exchange: Exchange, hints: RoutingHints) -> None:
        client, catalog, model = exchange.client, self.catalog, hints.model
        if not (exchange.stored_response or exchange.route == "/version"):  # these name no model
            client.require_model(model)
        if hints.is_unread and catalog.is_mixed:
            message = "The fleet has several models, and this body's `model` cannot be read."
            raise Refusal(400, "unreadable_body", message)
        # An engine may take any name for its own model, which such a key is not allowed.
        may_be_alias = client.models is None
        if model and not catalog.serves(model, may_be_alias=may_be_alias):
            await self.prober.relist()
            if not catalog.serves(model, may_be_alias=may_be_alias):
                raise catalog.not_found(model)

    def _may_delay_other_models(self, model: str | None) -> bool:
        """Only a body tells its model, so any unread request may be for an engine that is idle."""
        fleet = self.fleet
        return fleet.can_serve and len(self.catalog.engines_for(model)) < len(fleet.engines)

    async def _plan(self, exchange: Exchange, hints: RoutingHints, outgoing: Outgoing) -> Plan:
        engines = self.catalog.engines_for(hints.model)
        response_id = exchange.stored_response or hints.previous_response
        if response_id and (
            owner := await self.owners.find(response_id, engines, outgoing.headers)
        ):
            return PinnedToEngine(owner)
        if hints.bare_uuids:
            return self.uuids.pin(hints)
        return Deferred(self.policy, hints, len(engines) or 1)


def _ticket(exchange: Exchange, hints: RoutingHints, plan: Plan, size: int) -> Ticket[Engine]:
    client = exchange.client
    return Ticket(
        plan,
        hints.model,
        issued=time.monotonic(),
        size=size,
        tokens=hints.tokens,
        client=client.name,
        weight=client.weight,
        priority=exchange.priority,
        has_rivals=client.may_be_passed(exchange.priority),
        runs_model=exchange.runs_model,
    )


def _defer_to_body_id(exchange: Exchange, outgoing: Outgoing, body_id: str) -> None:
    """vLLM prefers the header, so the one that the router made up would replace the client's id."""
    del outgoing.headers[REQUEST_ID]
    if body_id.isascii() and body_id.isprintable():
        exchange.id = body_id
