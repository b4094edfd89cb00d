"""Hands out slots on engines, and keeps in line the requests that cannot have one yet."""

import asyncio
import random
import time
from bisect import insort
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from ..errors import Refusal
from ..fleet.roster import Engine, Fleet
from ..placement.policy import Choice, Plan

_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.1, 5.0


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's claim on the fleet, kept across its attempts."""

    plan: Plan
    issued: float = field(default_factory=time.monotonic)
    waiting_since: float = field(default_factory=time.monotonic)
    waited: float = 0.0
    busy: set[Engine] = field(default_factory=set)  # they said "not now": skipped until a back-off
    shunned: set[Engine] = field(default_factory=set)  # they failed it: skipped if there are others
    back_off: float = _FIRST_BACK_OFF
    choice: Choice[Engine] | None = None
    woken: asyncio.Future[None] | None = None


class Dispatcher:
    """A slot goes to a waiting request the moment it is free, so no newcomer can jump the line."""

    def __init__(self, fleet: Fleet, queue_timeout: float) -> None:
        self._fleet = fleet
        self._queue_timeout = queue_timeout
        self._line: list[Ticket] = []
        fleet.on_change = self._serve_line

    @property
    def waiting(self) -> int:
        return len(self._line)

    def has_other_engine(self, ticket: Ticket, engine: Engine) -> bool:
        return any(other.healthy and other is not engine for other in self._fleet.engines)

    @asynccontextmanager
    async def slot(self, ticket: Ticket) -> AsyncIterator[Choice[Engine]]:
        """The only owner of a load count, so that no way out of a request can leak one."""
        try:
            while (choice := ticket.choice or self._place(ticket)) is None:
                await self._wait(ticket)
            yield choice
        finally:
            if ticket.choice is not None:
                engine, ticket.choice = ticket.choice.engine, None
                engine.in_flight -= 1
                if self._line and engine.in_flight + 1 == engine.capacity:
                    self._serve_line(freed=engine)

    def _place(self, ticket: Ticket) -> Choice[Engine] | None:
        engines = self._fleet.engines
        usable = [engine for engine in engines if engine.in_flight < engine.capacity]
        if ticket.shunned and any(e.healthy and e not in ticket.shunned for e in engines):
            usable = [engine for engine in usable if engine not in ticket.shunned]
        if ticket.busy:
            usable = [engine for engine in usable if engine not in ticket.busy]
        if usable and (choice := ticket.plan.choose(engines, usable)):
            ticket.choice = choice
            choice.engine.in_flight += 1
        return ticket.choice

    async def _wait(self, ticket: Ticket) -> None:
        began = time.monotonic()
        patience = ticket.waiting_since + self._queue_timeout - began
        if patience <= 0:
            message = f"No engine could take the request within {self._queue_timeout:g} s."
            raise Refusal(503, "queue_timeout", message, {"Retry-After": "5"})
        if ticket.busy:
            patience = min(patience, ticket.back_off * random.uniform(0.75, 1.25))
            ticket.back_off = min(2 * ticket.back_off, _LONGEST_BACK_OFF)
        ticket.woken = asyncio.get_running_loop().create_future()
        insort(self._line, ticket, key=lambda waiting: waiting.issued)
        try:
            await asyncio.wait([ticket.woken], timeout=patience)
        finally:
            ticket.waited += time.monotonic() - began
            if ticket.choice is None:
                self._line.remove(ticket)
                ticket.busy.clear()

    def _serve_line(self, freed: Engine | None = None) -> None:
        for ticket in self._line.copy():
            if freed and freed.in_flight >= freed.capacity:
                break
            if self._place(ticket) and ticket.woken:
                self._line.remove(ticket)
                ticket.woken.set_result(None)
