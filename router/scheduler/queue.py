"""A request's wait for a slot, and the ways in which that can end without one."""

import asyncio
import random
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from math import inf

from ..fleet.catalog import Catalog
from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet
from ..http.errors import Refusal
from ..http.headers import Priority
from ..placement.policy import Choice, Gauges, Plan
from .lines import Lines, Ticket

_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.1, 5.0


@dataclass(slots=True)
class _Wait:
    """One stay in the queue."""

    woken: asyncio.Future[bool]  # False if it is turned away
    timer: asyncio.TimerHandle | None = None
    unserved_since: float | None = None


class RequestQueue:
    """Lets requests wait in the lines. Each slot that it gives must be given back to `release`."""

    def __init__(
        self,
        fleet: Fleet,
        catalog: Catalog,
        queue_timeout: float,
        budget: int,
        ask_for_reading: Callable[[Engine, float], None] = lambda *_: None,
    ) -> None:
        self.paused_since: float | None = None
        self._fleet, self._catalog, self._ask_for_reading = fleet, catalog, ask_for_reading
        self._timeout = queue_timeout
        self._lines = Lines[Engine](catalog, self._wake, self._watch)
        self._waits: dict[Ticket[Engine], _Wait] = {}
        # Requests for a model that is down may hold half of the budget. If they filled it, no
        # other model's request could be read.
        self._stranded: set[Ticket[Engine]] = set()
        self._room_for_stranded = budget // 2
        self._running = 0
        self._latest_rights = Priority.NORMAL, False
        self._settled = asyncio.Event()  # a pause has taken hold, or was called off
        fleet.observers.append(self._on_fleet_change)

    @property
    def tickets(self) -> Collection[Ticket[Engine]]:
        """Those that wait."""
        return self._lines.tickets

    @property
    def waiting(self) -> int:
        return len(self.tickets)

    @property
    def is_paused(self) -> bool:
        return self._lines.is_paused

    def limit_of(self, engine: Engine) -> float:
        """The most requests that the engine gets now, if they are like the latest."""
        return engine.capacity and self._lines.limit_for(engine, *self._latest_rights)

    def is_full(self, engine: Engine) -> bool:
        """Whether a further request would have to wait, by the engine's word or the operator's."""
        return self._lines.limits[engine].is_full or engine.in_flight >= engine.capacity

    def has_other_engine(self, ticket: Ticket[Engine], engine: Engine) -> bool:
        if self._catalog.is_unknown(ticket.model):
            return False
        others, ruled_out = self._catalog.engines_for(ticket.model), {engine, *ticket.missed}
        return any(other.healthy and other not in ruled_out for other in others)

    def read_gauges(self, engine: Engine, gauges: Gauges | None) -> None:
        self._lines.limits[engine].read(time.monotonic() / self._fleet.time_unit, gauges)
        self._lines.serve(engine)
        if self._lines.is_awaited(engine):
            self._watch(engine)

    async def pause(self) -> bool:
        """Holds all work from now on. True once none is in flight; False if resumed first."""
        if not self.is_paused:
            self._lines.is_paused, self.paused_since = True, time.monotonic()
            self._settled = asyncio.Event()
            self._review()
        settled = self._settled
        if self._running:
            await settled.wait()
        return self.is_paused and settled is self._settled

    def resume(self) -> None:
        self._lines.is_paused, self.paused_since = False, None
        self._settled.set()
        self._lines.serve()
        self._review()

    async def acquire(self, ticket: Ticket[Engine]) -> Choice[Engine]:
        self._latest_rights = ticket.priority, ticket.has_rivals
        try:
            while (choice := ticket.choice) is None:
                self._lines.submit(ticket)
                if ticket.choice:
                    self._running += ticket.runs_model
                else:
                    await self._wait(ticket)
        except BaseException:
            self.release(ticket)  # it may have been given a slot just as its client left
            raise
        return choice

    def redirect(self, ticket: Ticket[Engine], model: str, plan: Plan) -> None:
        """Makes a ticket that has no slot one for another model. It keeps its age."""
        self._wake(ticket)  # if it waits, `acquire` then puts it in its new line
        ticket.model = model
        ticket.plan = plan
        ticket.unserved = 0

    def try_acquire(self, ticket: Ticket[Engine], engine: Engine) -> bool:
        """Takes a slot on that very engine, whatever its limit, unless the fleet is paused."""
        has_slot = not self.is_paused and self._lines.take_slot(ticket, [engine])
        self._running += has_slot
        return has_slot

    def release(self, ticket: Ticket[Engine], tokens: int = 0) -> None:
        self._running -= bool(ticket.choice and ticket.runs_model)
        if self.is_paused and not self._running:
            self._settled.set()
        self._lines.release(ticket, tokens)

    async def _wait(self, ticket: Ticket[Engine]) -> None:
        began = time.monotonic()
        wait = self._waits[ticket] = _Wait(asyncio.get_running_loop().create_future())
        try:
            if ticket.unserved >= self._timeout and not self._is_held(ticket):
                message = f"No engine could take the request within {self._timeout:g} s."
                raise Refusal(503, "queue_timeout", message, {"Retry-After": "5"})
            self._set_timer(ticket, is_held := self._is_held(ticket))
            if not is_held:
                self._count_stranded([ticket])
            if not await wait.woken:
                message = "This model's engines are down, and too many requests wait for them."
                raise Refusal(503, "model_down", message, {"Retry-After": "5"})
        finally:
            ticket.waited += time.monotonic() - began
            self._wake(ticket)

    def _is_held(self, ticket: Ticket[Engine]) -> bool:
        """Whether the wait is no reason to fail: with no router, it would wait in an engine."""
        return self.is_paused or any(map(_would_queue, self._lines.engines_of(ticket)))

    def _set_timer(self, ticket: Ticket[Engine], is_held: bool) -> None:
        """Wakes the ticket when its time is up, or when engines that were busy are due a retry."""
        wait = self._stop_timer(ticket)
        wait.unserved_since = None if is_held else time.monotonic()
        delay = inf if is_held else self._timeout - ticket.unserved
        if ticket.busy:
            back_off = min(_FIRST_BACK_OFF * 2 ** min(ticket.back_offs, 8), _LONGEST_BACK_OFF)
            delay = min(delay, back_off * random.uniform(0.75, 1.25))
            ticket.back_offs += 1
        if delay < inf:
            wait.timer = asyncio.get_running_loop().call_later(max(0, delay), self._wake, ticket)

    def _stop_timer(self, ticket: Ticket[Engine]) -> _Wait:
        wait = self._waits[ticket]
        if wait.timer:
            wait.timer.cancel()
        if wait.unserved_since is not None:
            ticket.unserved += time.monotonic() - wait.unserved_since
        return wait

    def _wake(self, ticket: Ticket[Engine], may_go_on: bool = True) -> None:
        if ticket not in self._waits:
            return
        wait = self._stop_timer(ticket)
        del self._waits[ticket]
        if ticket.choice:
            self._running += ticket.runs_model
        else:
            self._lines.withdraw(ticket)
            ticket.busy.clear()
        if ticket in self._stranded:
            self._stranded.remove(ticket)
            self._room_for_stranded += ticket.size
        if not wait.woken.done():  # a done one was cancelled: its client left
            wait.woken.set_result(may_go_on)

    def _watch(self, engine: Engine) -> None:
        """Only a reading can move a limit."""
        if engine.capacity == inf and not self.is_paused:
            interval = self._lines.limits[engine].reading_interval
            self._ask_for_reading(engine, interval * self._fleet.time_unit)

    def _on_fleet_change(self) -> None:
        for ticket in [each for each in self.tickets if self._catalog.is_unknown(each.model)]:
            self._wake(ticket)  # to be refused
        self._lines.regroup(self._fleet.engines)
        self._review()

    def _review(self) -> None:
        """Starts or stops the timeout of each request, and counts those that are stranded."""
        held: dict[int, bool] = {}  # by the id of a line's engines
        for ticket, wait in self._waits.items():
            if (is_held := held.get(line := id(self._lines.engines_of(ticket)))) is None:
                is_held = held[line] = self._is_held(ticket)
            if is_held != (wait.unserved_since is None):
                self._set_timer(ticket, is_held)
        self._room_for_stranded += sum(ticket.size for ticket in self._stranded)
        self._stranded.clear()
        if not self.is_paused:
            self._count_stranded(list(self.tickets))

    def _count_stranded(self, tickets: Iterable[Ticket[Engine]]) -> None:
        is_down: dict[int, bool] = {}  # by the id of the catalog's list
        for ticket in tickets if self._fleet.can_serve else ():
            if id(engines := self._catalog.engines_for(ticket.model)) not in is_down:
                is_down[id(engines)] = not any(e.capacity or _would_queue(e) for e in engines)
            if is_down[id(engines)] and ticket.size > self._room_for_stranded:
                self._wake(ticket, may_go_on=False)
            elif is_down[id(engines)]:
                self._stranded.add(ticket)
                self._room_for_stranded -= ticket.size


def _would_queue(engine: Engine) -> bool:
    is_resting = engine.is_paused or engine.holds > 0 or engine.state is State.ASLEEP
    return engine.capacity == inf or (is_resting and not engine.is_drained)
