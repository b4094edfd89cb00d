"""Hands out slots on engines, and queues the requests that cannot have one yet."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from heapq import heapify, heappop, heappush
from math import inf

from ..fleet.catalog import Catalog
from ..fleet.engine import Engine
from ..fleet.fleet import Fleet
from ..http.errors import Refusal
from ..placement.admission import RESERVES, admitting
from ..placement.policy import Choice
from .lanes import Lane, Lanes
from .queue_limits import QueueTimeout, Stranded
from .ticket import Ticket


class Dispatcher:
    """Owns the queue, and every engine's count of requests in flight.

    A slot goes to a waiting request the moment it is free, so no newcomer can jump the queue. That
    costs a step for each lane and each engine, however many requests wait.
    """

    def __init__(self, fleet: Fleet, catalog: Catalog, queue_timeout: float, budget: int) -> None:
        self.catalog = catalog
        self.is_paused = False
        self._on_trial = fleet.on_trial
        self._lanes = Lanes(catalog)
        self._timeout = QueueTimeout(queue_timeout, self._withdraw)
        self._stranded = Stranded(fleet, catalog, budget // 2)
        self._in_flight = 0
        self._settled = asyncio.Event()  # a pause has taken hold, or was called off
        fleet.observers.append(self._on_fleet_change)
        fleet.on_room = self._serve_engine

    @property
    def tickets(self) -> Collection[Ticket]:
        """Those that wait."""
        return self._lanes.of.keys()

    @property
    def waiting(self) -> int:
        return len(self.tickets)

    def has_other_engine(self, ticket: Ticket, engine: Engine) -> bool:
        if self.catalog.is_unknown(ticket.model):
            return False
        others, ruled_out = self.catalog.engines_for(ticket.model), {engine, *ticket.missed}
        return any(other.healthy and other not in ruled_out for other in others)

    async def pause(self) -> bool:
        """Holds all requests from now on. True once none is in flight; False if resumed first."""
        if not self.is_paused:
            self.is_paused, self._settled = True, asyncio.Event()
            self._review()
        settled = self._settled
        if self._in_flight:
            await settled.wait()
        return self.is_paused and settled is self._settled

    def resume(self) -> None:
        self.is_paused = False
        self._settled.set()
        self._serve(self._lanes)
        self._review()

    def slot(self, ticket: Ticket) -> "Slot":
        """The only owner of a load count, so that no way out of a request can leak one."""
        return Slot(self, ticket)

    def try_slot(self, ticket: Ticket, engine: Engine) -> bool:
        """Takes a slot on that engine, if it has one now. The caller must then enter `slot`."""
        return not self.is_paused and self._place(ticket, [engine], inf)

    async def _acquire(self, ticket: Ticket) -> Choice[Engine]:
        try:
            while (choice := ticket.choice) is None:
                ticket.awaited = None
                engines = self._lanes.eligible(ticket)
                if not self._skip_queue(ticket, engines):
                    await self._wait(ticket, engines)
        except BaseException:
            self._release(ticket)  # it may have been given a slot just as its client left
            raise
        return choice

    def _skip_queue(self, ticket: Ticket, engines: Sequence[Engine]) -> bool:
        if not ticket.runs_model:  # even in a pause, which may wait for the work that it cancels
            return self._place(ticket, engines, inf)
        if self.is_paused:
            return False
        is_first = not self._lanes.has_lane(ticket, engines)
        return is_first and self._place(ticket, engines, RESERVES[ticket.priority])

    def _place(self, ticket: Ticket, engines: Sequence[Engine], reserve: float) -> bool:
        if self._on_trial:  # such an engine gets a client's request only if no other can serve it
            engines = [each for each in engines if each.healthy] or engines
        usable = admitting(ticket.plan, engines, reserve)
        if not (usable and (choice := ticket.plan.choose(self._lanes.engines_for(ticket), usable))):
            return False
        ticket.choice, engine = choice, choice.engine
        if ticket.runs_model:
            engine.window.on_send(ticket, time.monotonic(), engine.in_flight, ticket.is_streamed)
        engine.in_flight += 1
        self._in_flight += 1
        return True

    def _release(self, ticket: Ticket) -> None:
        if ticket.choice is None:
            return
        engine, ticket.choice = ticket.choice.engine, None
        engine.in_flight -= 1
        self._in_flight -= 1
        if ticket.runs_model:
            engine.window.on_release(ticket)
        ticket.plan.on_release()
        ticket.settle()
        if self.is_paused and not self._in_flight:
            self._settled.set()
        self._serve_engine(engine)

    async def _wait(self, ticket: Ticket, engines: Sequence[Engine]) -> None:
        began = time.monotonic()
        if not (is_held := self._holds(engines)):
            self._timeout.check(ticket)
        ticket.woken = asyncio.get_running_loop().create_future()
        lane = self._lanes.add(ticket, engines)
        try:
            self._timeout.start(ticket, is_held=is_held)
            if not is_held:
                self._turn_away(self._stranded.admit([ticket]))
            if lane and lane.head is ticket:  # it has passed the others, and may have room
                self._serve([lane])
            await ticket.woken
        finally:
            ticket.waited += time.monotonic() - began
            if ticket in self.tickets:
                self._withdraw(ticket)
        if ticket.is_turned_away:
            message = "This model's engines are down, and too many requests wait for them."
            raise Refusal(503, "model_down", message, {"Retry-After": "5"})

    def _holds(self, engines: Sequence[Engine]) -> bool:
        return self.is_paused or any(engine.capacity == inf for engine in engines)

    def _serve_engine(self, engine: Engine) -> None:
        if self.tickets:
            self._serve(lane for lane in self._lanes if engine in lane.members)

    def _serve(self, lanes: Iterable[Lane]) -> None:
        if self.is_paused or not (unserved := {lane: None for lane in lanes if lane}):
            return
        reserve = max(RESERVES[lane.top_priority] for lane in unserved)
        turns = [(lane.precedence, order, lane) for order, lane in enumerate(unserved)]
        heapify(turns)
        has_served = False
        while turns:
            _, order, lane = heappop(turns)
            ticket = lane.head
            # A turn that goes to a lower priority is taken from a higher one, and so is its room.
            own_reserve = reserve if lane.is_overdue else RESERVES[lane.top_priority]
            if self._place(ticket, lane.engines, own_reserve):
                ticket.charge(lane.count_turn(ticket))
                self._wake(ticket)
                unserved.pop(lane, None)
                lane.passed_over, has_served = 0, True
                if lane:
                    heappush(turns, (lane.precedence, order, lane))
        for lane in unserved:
            lane.passed_over += has_served

    def _on_fleet_change(self) -> None:
        for ticket in [each for each in self.tickets if self.catalog.is_unknown(each.model)]:
            self._wake(ticket)  # to be refused
        self._lanes.regroup()
        self._serve(self._lanes)
        self._review()

    def _review(self) -> None:
        """Starts or stops the timeout of each request, and counts those that are stranded."""
        for lane in self._lanes:
            is_held = self._holds(lane.engines)
            for ticket in lane:
                if is_held == (ticket.held_since is None):
                    self._timeout.start(ticket, is_held=is_held)
        self._stranded.clear()
        if not self.is_paused:
            self._turn_away(self._stranded.admit(self.tickets))

    def _turn_away(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            ticket.is_turned_away = True
            self._wake(ticket)

    def _withdraw(self, ticket: Ticket) -> None:
        lane = self._lanes.of[ticket]
        ticket.busy.clear()
        self._wake(ticket)
        self._serve([lane])  # it may have waited for one engine, while others had room

    def _wake(self, ticket: Ticket) -> None:
        self._lanes.remove(ticket)
        self._timeout.stop(ticket)
        self._stranded.discard(ticket)
        if ticket.woken and not ticket.woken.done():  # a done one was cancelled: its client left
            ticket.woken.set_result(None)


class Slot:
    """A ticket's hold on an engine. As a generator it would cost several times as much."""

    def __init__(self, dispatcher: Dispatcher, ticket: Ticket) -> None:
        self._dispatcher, self._ticket = dispatcher, ticket
        self._is_kept = False

    async def __aenter__(self) -> Choice[Engine]:
        return await self._dispatcher._acquire(self._ticket)

    async def __aexit__(self, *_: object) -> None:
        if not self._is_kept:
            self._dispatcher._release(self._ticket)

    def keep(self) -> Callable[[], None]:
        """Makes it outlast its `async with` block, until the returned function is called."""
        self._is_kept = True
        return partial(self._dispatcher._release, self._ticket)
