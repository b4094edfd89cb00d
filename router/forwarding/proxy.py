"""A request's way through the router: read it, find its media, plan, deliver."""

from dataclasses import dataclass

from aiohttp import web

from ..clients.budget import Budget, Reservation
from ..clients.intake import Intake
from ..exchange import Exchange
from ..fleet.catalog import Catalog
from ..fleet.engine import Engine
from ..fleet.prober import Prober
from ..fleet.roster import Fleet
from ..media.clues import Clues
from ..operations.metrics import Metrics
from ..placement.pinned import PinnedToEngine
from ..placement.policy import Plan, Policy
from . import headers
from .delivery import Delivery
from .dispatcher import Dispatcher, Ticket
from .pool import Pool
from .response_owners import ResponseOwners
from .upstream import Call, Outgoing


@dataclass(frozen=True)
class Proxy:
    budget: Budget
    intake: Intake
    policy: Policy
    owners: ResponseOwners
    fleet: Fleet
    catalog: Catalog
    prober: Prober
    dispatcher: Dispatcher
    pool: Pool
    request_timeout: float
    metrics: Metrics

    async def forward(self, exchange: Exchange) -> web.StreamResponse:
        request = exchange.request
        outgoing = Outgoing(
            request.method, request.rel_url.raw_path_qs, headers.for_engine(exchange)
        )

        def on_answer(engine: Engine, call: Call) -> None:
            outgoing.body = b""  # a long answer need not hold on to its question
            reservation.shrink_to(0)
            if exchange.route == "/v1/responses":
                self.owners.learn(call.start, engine)

        with Reservation(self.budget) as reservation:
            outgoing.body = await self.intake.read(request, reservation)
            exchange.clues = clues = await self.intake.inspect(request, outgoing.body, reservation)
            outgoing.at_most_once = clues.is_background and exchange.route == "/v1/responses"
            plan = await self._plan(exchange, clues, outgoing)
            ticket = Ticket(plan, clues.model, reservation.size)
            try:
                return await Delivery(
                    fleet=self.fleet,
                    dispatcher=self.dispatcher,
                    pool=self.pool,
                    request_timeout=self.request_timeout,
                    metrics=self.metrics,
                    exchange=exchange,
                    outgoing=outgoing,
                    ticket=ticket,
                    on_answer=on_answer,
                ).run()
            finally:
                outgoing.body = b""  # or a traceback would keep it until the next collection
                exchange.queued_for = ticket.waited

    async def _plan(self, exchange: Exchange, clues: Clues, outgoing: Outgoing) -> Plan:
        if self.catalog.is_unknown(clues.model):
            await self.prober.relist()
        engines = self.catalog.engines_for(clues.model)
        response_id = exchange.stored_response or clues.previous_response
        if response_id and (
            owner := await self.owners.find(response_id, engines, outgoing.headers)
        ):
            return PinnedToEngine(owner)
        return self.policy(clues, len(engines) or 1)
