"""A request's wait for a slot on an engine, and the ways in which that can end without one.

`lines.py` decides who gets each slot, and `limit.py` how many slots an engine has. This file adds
time: timeouts, back-offs and the operator's pause.
"""

import asyncio
import random
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from math import inf

from ..clock import Clock, Timer
from ..fleet.catalog import Catalog
from ..fleet.engine import Engine
from ..fleet.fleet import Fleet
from ..fleet.pool import ModelPool, would_queue
from ..http.errors import Refusal
from ..placement.plans import PinnedToEngine
from ..placement.policy import Choice, Gauges
from .lines import Lines
from .turns import Rights, Ticket

_FIRST_BACK_OFF = 0.1
_LONGEST_BACK_OFF = 5.0


@dataclass(slots=True)
class _Wait:
    """One stay in the queue."""

    woken: asyncio.Future[bool]  # False if the request is turned away
    timer: Timer | None = None
    unserved_since: float | None = None  # None while the wait does not count towards a timeout


class RequestQueue:
    """Gives each request a slot, at once or after a wait. Each slot must go back to `release`."""

    def __init__(
        self,
        fleet: Fleet,
        catalog: Catalog,
        clock: Clock,
        queue_timeout: float,
        budget: int,
        ask_for_reading: Callable[[Engine, float], None] = lambda *_: None,
    ) -> None:
        self.paused_since: float | None = None
        self.resumed_at = -inf
        self._fleet = fleet
        self._catalog = catalog
        self._clock = clock
        self._timeout = queue_timeout
        self._ask_for_reading = ask_for_reading
        self._lines = Lines(self._wake, self._watch, clock.now)
        self._waits: dict[Ticket, _Wait] = {}
        # Requests for a model that is down are *stranded*, and may hold half of the byte budget.
        # If they filled it, no other model's request could be read.
        self._stranded: set[Ticket] = set()
        self._room_for_stranded = budget // 2
        self._running = 0  # requests that have a slot and run a model, which a pause waits for
        self._latest_rights = Rights()
        self._pause_settled = asyncio.Event()  # A pause has taken hold, or was called off.
        fleet.observers.append(self.reconsider)

    @property
    def tickets(self) -> Collection[Ticket]:
        """The tickets that wait."""
        return self._lines.tickets

    @property
    def waiting(self) -> int:
        return len(self.tickets)

    @property
    def is_paused(self) -> bool:
        return self._lines.is_paused

    async def acquire(self, ticket: Ticket) -> Choice[Engine]:
        """Waits for the ticket's turn and a slot. Raises a Refusal if it will never get one."""
        self._latest_rights = ticket.rights
        try:
            while (choice := ticket.choice) is None:
                if not self._follow_pool(ticket):
                    raise self._catalog.not_found(ticket.model)
                self._lines.submit(ticket)
                if ticket.choice:
                    self._running += ticket.runs_model
                else:
                    await self._wait(ticket)
        except BaseException:
            self.release(ticket)  # It may have been given a slot just as its client left.
            raise
        return choice

    def release(self, ticket: Ticket, tokens: int = 0) -> None:
        """Frees the ticket's slot, if it has one. `tokens` is what the attempt cost."""
        if ticket.choice and ticket.runs_model:
            self._running -= 1
        if self.is_paused and not self._running:
            self._pause_settled.set()
        self._lines.release(ticket, tokens)

    def take_slot_on(self, engine: Engine) -> Callable[[], None] | None:
        """Takes one whatever the engine's limit, unless paused. Returns the call that frees it."""
        ticket = Ticket(PinnedToEngine(engine.name), None, self._catalog.any_model)
        if self.is_paused or not self._lines.take_slot(ticket, [engine]):
            return None
        self._running += 1
        return partial(self.release, ticket)

    def move(self, ticket: Ticket, pool: ModelPool) -> None:
        """Changes the ticket's pool. If it is waiting, `reconsider` must follow."""
        if ticket in ticket.pool.waiting:
            ticket.pool.waiting.remove(ticket)
            pool.waiting.add(ticket)
        ticket.pool = pool

    def reconsider(self) -> None:
        """Looks at every waiting request again, after a change of the fleet or of an alias."""
        for ticket in [each for each in self.tickets if not self._follow_pool(each)]:
            self._wake(ticket)  # so that `acquire` refuses it
        self._lines.regroup(self._fleet.engines)
        self._review_waits()

    def has_other_engine(self, ticket: Ticket, engine: Engine) -> bool:
        """Whether some healthy engine other than this one could take the request."""
        if not self._follow_pool(ticket):
            return False
        ruled_out = {engine, *ticket.excluded}
        return any(other.healthy and other not in ruled_out for other in ticket.pool.engines)

    def limit_of(self, engine: Engine) -> float:
        """The most requests that the engine gets now, if they are like the latest one."""
        return engine.capacity and self._lines.limit_for(engine, self._latest_rights)

    def is_full(self, engine: Engine) -> bool:
        """Whether a further request would have to wait, by the engine's word or the operator's."""
        return self._lines.limits[engine].is_full or not engine.has_room

    def read_gauges(self, engine: Engine, gauges: Gauges | None) -> None:
        self._lines.limits[engine].read(self._clock.now() / self._fleet.time_unit, gauges)
        self._lines.serve(engine)
        if self._lines.is_awaited(engine):
            self._watch(engine)

    async def pause(self) -> bool:
        """Holds all work from now on. Returns True once none runs, or False if resumed first."""
        if not self.is_paused:
            self._lines.is_paused = True
            self.paused_since = self._clock.now()
            self._pause_settled = asyncio.Event()
            self._review_waits()
        settled = self._pause_settled
        if self._running:
            await settled.wait()
        return self.is_paused and settled is self._pause_settled

    def resume(self) -> None:
        if self.is_paused:
            self.resumed_at = time.monotonic()
        self._lines.is_paused = False
        self.paused_since = None
        self._pause_settled.set()
        self._lines.serve()
        self._review_waits()

    def _follow_pool(self, ticket: Ticket) -> bool:
        """A name may come to stand for another pool as engines list. False if it is unknown now."""
        pool = self._catalog.follow(ticket.model, ticket.pool)
        if pool and pool is not ticket.pool:
            self.move(ticket, pool)
        return pool is not None

    async def _wait(self, ticket: Ticket) -> None:
        """Returns when the ticket has a slot, or should be submitted again."""
        began = self._clock.now()
        wait = self._waits[ticket] = _Wait(self._clock.new_future())
        ticket.pool.waiting.add(ticket)
        try:
            is_exempt = self._is_exempt_from_timeout(ticket)
            if ticket.unserved >= self._timeout and not is_exempt:
                message = f"No engine could take the request within {self._timeout:g} s."
                raise Refusal(503, "queue_timeout", message, {"Retry-After": "5"})
            self._set_timer(ticket, is_exempt)
            if not is_exempt:
                self._count_stranded([ticket])
            if not await wait.woken:
                message = "This model's engines are down, and too many requests wait for them."
                raise Refusal(503, "model_down", message, {"Retry-After": "5"})
        finally:
            ticket.waited += self._clock.now() - began
            self._wake(ticket)

    def _wake(self, ticket: Ticket, may_go_on: bool = True) -> None:
        """Ends the ticket's wait, with or without a slot. It does nothing the second time."""
        if ticket not in self._waits:
            return
        wait = self._stop_timer(ticket)
        del self._waits[ticket]
        ticket.pool.waiting.remove(ticket)
        if ticket.choice:
            self._running += ticket.runs_model
        else:
            self._lines.withdraw(ticket)
            ticket.busy.clear()
        if ticket in self._stranded:
            self._stranded.remove(ticket)
            self._room_for_stranded += ticket.size
        if not wait.woken.done():  # One that is done was cancelled, because its client left.
            wait.woken.set_result(may_go_on)

    def _is_exempt_from_timeout(self, ticket: Ticket) -> bool:
        """Whether the request would be waiting in an engine anyway, if there were no router."""
        if self.is_paused:
            return True
        group = ticket.pool.engines
        engines = self._lines.engines_of(ticket)
        return group.would_queue if len(engines) == len(group) else any(map(would_queue, engines))

    def _set_timer(self, ticket: Ticket, is_exempt: bool) -> None:
        """Wakes the ticket when its time is up, or when engines that were busy are due a retry."""
        wait = self._stop_timer(ticket)
        wait.unserved_since = None if is_exempt else self._clock.now()
        delay = inf if is_exempt else self._timeout - ticket.unserved
        if ticket.busy:
            back_off = min(_FIRST_BACK_OFF * 2 ** min(ticket.back_offs, 8), _LONGEST_BACK_OFF)
            delay = min(delay, back_off * random.uniform(0.75, 1.25))
            ticket.back_offs += 1
        if delay < inf:
            wait.timer = self._clock.call_later(max(0, delay), partial(self._wake, ticket))

    def _stop_timer(self, ticket: Ticket) -> _Wait:
        wait = self._waits[ticket]
        if wait.timer:
            wait.timer.cancel()
        if wait.unserved_since is not None:
            ticket.unserved += self._clock.now() - wait.unserved_since
        return wait

    def _review_waits(self) -> None:
        """Starts or stops each request's timeout, and counts the stranded ones afresh."""
        for ticket, wait in self._waits.items():
            is_exempt = self._is_exempt_from_timeout(ticket)
            if is_exempt != (wait.unserved_since is None):
                self._set_timer(ticket, is_exempt)
        self._room_for_stranded += sum(ticket.size for ticket in self._stranded)
        self._stranded.clear()
        if not self.is_paused:
            self._count_stranded(list(self.tickets))

    def _count_stranded(self, tickets: Iterable[Ticket]) -> None:
        """Turns away those that do not fit. If every model is down, they keep nobody out."""
        if not self._fleet.can_serve:
            return
        for ticket in [each for each in tickets if each.pool.engines.is_down]:
            if ticket.size > self._room_for_stranded:
                self._wake(ticket, may_go_on=False)
            else:
                self._stranded.add(ticket)
                self._room_for_stranded -= ticket.size

    def _watch(self, engine: Engine) -> None:
        """Has the engine's gauges read often while requests wait, since only they move a limit."""
        if engine.capacity == inf and not self.is_paused:
            interval = self._lines.limits[engine].reading_interval
            self._ask_for_reading(engine, interval * self._fleet.time_unit)
