"""The parts that all requests share: the queue, the byte budget, placement and engines' health."""

from collections.abc import Awaitable, Callable

from ..clients.quotas import Quotas
from ..clock import Clock
from ..config.settings import MIB, RouterSettings
from ..fleet.catalog import Catalog
from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet
from ..fleet.pool import ModelPool
from ..health.outliers import OutlierDetector
from ..health.trials import Trials
from ..media.hints import RoutingHints
from ..placement.plans import Deferred, UuidOwners
from ..placement.policy import Gauges, Plan
from ..placement.sticky import make_policy
from ..upstream.pool import ConnectionPool
from .admission import Admission
from .budget import Budget
from .models import NameResolver
from .queue import RequestQueue
from .record import Observer, Request
from .sent_files import SentFiles
from .split import Apart
from .stored_responses import StoredResponses
from .turns import Ticket


class Scheduler:
    """One of these makes a router one router, however many processes move its bytes.

    `connections` are for the router's own short requests. `ask_for_reading` has an engine's gauges
    read within so many seconds, and `relist` asks every engine for its models.
    """

    def __init__(
        self,
        settings: RouterSettings,
        fleet: Fleet,
        clock: Clock,
        connections: ConnectionPool,
        ask_for_reading: Callable[[Engine, float], None],
        relist: Callable[[], Awaitable[None]],
    ) -> None:
        self.fleet = fleet
        self.clock = clock
        self.observers: list[Observer] = []
        self.requests: set[Request] = set()  # those that are open
        self.policy = make_policy(settings.policy)
        self.budget = Budget(int(settings.max_buffered_mb * MIB))
        self.quotas = Quotas()
        self.uuids = UuidOwners()
        self.responses = StoredResponses(connections, fleet.time_unit, settings.request_timeout)
        self.sent_files = SentFiles(clock, connections, is_on=not settings.send_whole)
        self.keeps_order = settings.in_order or settings.policy != "sticky"
        self.admission = Admission(self.policy, clock, self.budget.limit // 2, ask_for_reading)
        self._warm: set[str] = set()  # the engines whose caches may hold what was sent to them

        # Each of these three follows a change of the fleet, and needs the one before it.
        self.catalog = Catalog(fleet)
        fleet.observers.append(self._on_fleet_change)
        self.queue = RequestQueue(
            fleet, self.catalog, clock, settings.queue_timeout, self.budget.limit, ask_for_reading
        )
        self.models = NameResolver(self.catalog, settings.aliases, relist)
        self.outliers = OutlierDetector(fleet, self.catalog, ask_for_reading)
        self.trials = Trials(
            self.catalog, self.outliers, clock, connections, self.queue.take_slot_on
        )

    async def aclose(self) -> None:
        self.trials.close()
        self.sent_files.close()
        await self.responses.aclose()

    @property
    def tickets(self) -> list[Ticket]:
        """Those that wait for a slot, or for room for their conversations."""
        return [*self.queue.tickets, *self.admission.tickets]

    @property
    def waiting(self) -> int:
        """The requests that wait for an engine, or to learn what an alias stands for."""
        held = () if self.models.settled.is_set() else self.requests
        return len(self.tickets) + sum(request.awaits_aliases for request in held)

    def on_gauges(self, engine: Engine, gauges: Gauges | None) -> None:
        self.policy.on_gauges(engine, gauges if engine.name in self._warm else None)
        self.admission.read(engine, gauges if engine.name in self._warm else None)
        self.outliers.on_gauges(engine, gauges, self.clock.now())

    def sweep(self, *, is_held_up: bool) -> None:
        """Looks at every engine's health. `is_held_up` means that the router itself is late."""
        for engine in self.outliers.sweep(self.clock.now(), is_held_up=is_held_up):
            self.trials.probe(engine)

    def set_aliases(self, aliases: dict[str, str], *, are_settled: bool) -> None:
        """Waiting requests follow them. Until they are settled, new requests wait for them."""
        self.models.aliases = aliases
        if are_settled:
            self.models.settled.set()
        else:
            self.models.settled.clear()
        self._follow_aliases()
        self.queue.reconsider()

    def follow_alias(self, request: Request) -> None:
        if request.ticket and request.hints and (pool := self.models.follow_alias(request)):
            ticket = request.ticket
            ticket.model = request.hints.model
            ticket.plan = self.plan_for(request, request.hints, pool)
            ticket.awaited = None
            self.queue.move(ticket, pool)

    def plan_for(self, request: Request, hints: RoutingHints, pool: ModelPool) -> Plan:
        """How a request will choose among its pool's engines, by what its body holds."""
        if hints.bare_uuids:
            return self.uuids.pin(hints)
        plan = Deferred(self.policy, hints, len(pool.engines) or 1)
        return Apart(plan, request.parts_on) if request.parts_on is not None else plan

    def _follow_aliases(self) -> None:
        for request in self.requests if self.models.aliases else ():
            if request.alias:
                self.follow_alias(request)

    def _on_fleet_change(self) -> None:
        # An engine that was down has most likely restarted, and so has empty caches.
        warm = {e.name for e in self.fleet.engines if e.state not in (State.DOWN, State.STARTING)}
        for name in self._warm - warm:
            self.policy.forget(name)
        self._warm = warm
        self.sent_files.on_members(self.fleet.engines)
        engines = {engine for engine in self.fleet.engines if engine.name in warm}
        self.sent_files.keep_only(engines)
        self.admission.keep_only(engines)
        self._follow_aliases()
