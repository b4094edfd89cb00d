"""Hands out slots on engines, and queues the requests that cannot have one yet."""

import asyncio
import random
import time
from bisect import bisect_left, insort
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from ..fleet.catalog import Catalog
from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet
from ..http.errors import Refusal
from ..placement.pinned import Pinned
from ..placement.policy import Choice, Plan
from .exchange import Exchange

_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.1, 5.0
_BY_AGE = attrgetter("issued")

_Answer = TypeVar("_Answer")
_Offer = tuple[Engine, State, tuple[str, ...]]  # an engine that takes requests, and its models


@dataclass(eq=False, slots=True)
class Ticket:
    """One request's claim on the fleet, kept across its attempts."""

    plan: Plan
    model: str | None
    size: int  # bytes of the budget
    issued: float = field(default_factory=time.monotonic)
    waiting_since: float = field(default_factory=time.monotonic)
    waited: float = 0.0
    busy: set[Engine] = field(default_factory=set)  # answered 429 or 503: skipped until a back-off
    shunned: set[Engine] = field(default_factory=set)  # they failed it: skipped if there are others
    back_off: float = _FIRST_BACK_OFF
    choice: Choice[Engine] | None = None
    is_turned_away: bool = False
    woken: asyncio.Future[None] | None = None
    awaited: Engine | None = None  # the engine that it is pinned to, while it waits
    missed: set[Engine] = field(default_factory=set)  # they lack its uuid: never tried again
    exchange: Exchange | None = None


class Dispatcher:
    """Owns the queue, and every engine's count of requests in flight.

    A slot goes to a waiting request the moment it is free, so no newcomer can jump the queue. One
    pass over the queue costs a step for each request, plus one for each engine.
    """

    def __init__(self, fleet: Fleet, catalog: Catalog, queue_timeout: float, budget: int) -> None:
        self._fleet = fleet
        self._catalog = catalog
        self._room_for_stranded = budget // 2
        self._queue_timeout = queue_timeout
        self._queue: list[Ticket] = []
        self._stranded: set[Ticket] = set()
        self._stranded_bytes = 0
        self._offers: set[_Offer] = set()  # as of the fleet's last change
        fleet.observers.append(self._on_fleet_change)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def has_other_engine(self, ticket: Ticket, engine: Engine) -> bool:
        if self._catalog.is_unknown(ticket.model):
            return False
        others, ruled_out = self._catalog.engines_for(ticket.model), {engine, *ticket.missed}
        return any(other.healthy and other not in ruled_out for other in others)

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
                ticket.plan.on_release()
                if self._queue and engine.in_flight + 1 == engine.capacity:
                    self._serve_queue(freed=engine)

    def _place(self, ticket: Ticket) -> Choice[Engine] | None:
        engines = self._catalog.engines_for(ticket.model)
        if ticket.missed:
            engines = [engine for engine in engines if engine not in ticket.missed]
        usable = [engine for engine in engines if engine.has_room]
        if ticket.shunned and any(e.healthy and e not in ticket.shunned for e in engines):
            usable = [engine for engine in usable if engine not in ticket.shunned]
        if ticket.busy:
            usable = [engine for engine in usable if engine not in ticket.busy]
        if usable and (choice := ticket.plan.choose(engines, usable)):
            ticket.choice = choice
            choice.engine.in_flight += 1
        elif usable and isinstance(ticket.plan, Pinned):
            ticket.awaited = ticket.plan.target(engines, usable)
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
        insort(self._queue, ticket, key=_BY_AGE)
        try:
            if self._fleet.can_serve and not _any_up(self._catalog.engines_for(ticket.model)):
                self._strand(ticket)
            await asyncio.wait([ticket.woken], timeout=patience)
        finally:
            ticket.waited += time.monotonic() - began
            if not ticket.woken.done():
                self._dequeue(ticket)
                ticket.busy.clear()
        if ticket.is_turned_away:
            message = "This model's engines are down, and too many requests wait for them."
            raise Refusal(503, "model_down", message, {"Retry-After": "5"})

    def _on_fleet_change(self) -> None:
        self._repin()
        self._serve_queue()
        self._restrand()

    def _repin(self) -> None:
        """Forgets the engine of each pinned request that the change may have moved.

        Only an engine that has just begun to serve can displace it, so no other is ranked again.
        """
        before, self._offers = self._offers, _list_offers(self._fleet)
        joined = [engine for engine, *_ in self._offers - before]
        members = _PerGroup(self._catalog, frozenset)
        for ticket in self._queue:
            awaited, plan = ticket.awaited, ticket.plan
            if awaited and isinstance(plan, Pinned) and not self._catalog.is_unknown(ticket.model):
                rivals = [each for each in (awaited, *joined) if each in members.of(ticket.model)]
                if plan.target(rivals, joined) is not awaited:
                    ticket.awaited = None

    def _serve_queue(self, freed: Engine | None = None) -> None:
        has_room = _PerGroup(self._catalog, lambda engines: any(e.has_room for e in engines))
        for ticket in self._queue.copy():
            if freed and not freed.has_room:
                break
            if self._catalog.is_unknown(ticket.model):
                self._wake(ticket)  # to be refused
            elif ticket.awaited and not ticket.awaited.has_room:
                continue
            elif has_room.of(ticket.model) and self._place(ticket):
                self._wake(ticket)
                has_room.forget()

    def _restrand(self) -> None:
        self._stranded.clear()
        self._stranded_bytes = 0
        if self._fleet.can_serve:
            is_up = _PerGroup(self._catalog, _any_up)
            for ticket in [each for each in self._queue if not is_up.of(each.model)]:
                self._strand(ticket)

    def _strand(self, ticket: Ticket) -> None:
        """Counts a request whose engines are down while other models' are up.

        Unbounded, these would fill the byte budget, and no other model's request could be read.
        """
        if self._stranded_bytes + ticket.size <= self._room_for_stranded:
            self._stranded.add(ticket)
            self._stranded_bytes += ticket.size
        else:
            ticket.is_turned_away = True
            self._wake(ticket)

    def _wake(self, ticket: Ticket) -> None:
        self._dequeue(ticket)
        if ticket.woken:
            ticket.woken.set_result(None)

    def _dequeue(self, ticket: Ticket) -> None:
        first_of_its_age = bisect_left(self._queue, ticket.issued, key=_BY_AGE)
        del self._queue[self._queue.index(ticket, first_of_its_age)]
        ticket.awaited = None
        if ticket in self._stranded:
            self._stranded.remove(ticket)
            self._stranded_bytes -= ticket.size


class _PerGroup(Generic[_Answer]):
    """Asks a question about a model's engines once, however many requests wait for them."""

    def __init__(self, catalog: Catalog, ask: Callable[[Sequence[Engine]], _Answer]) -> None:
        self._catalog = catalog
        self._ask = ask
        self._answers: dict[int, _Answer] = {}

    def of(self, model: str | None) -> _Answer:
        engines = self._catalog.engines_for(model)  # one list, until the fleet changes
        if id(engines) not in self._answers:
            self._answers[id(engines)] = self._ask(engines)
        return self._answers[id(engines)]

    def forget(self) -> None:
        self._answers.clear()


def _list_offers(fleet: Fleet) -> set[_Offer]:
    return {
        (engine, engine.state, tuple(engine.listing.cards if engine.listing else ()))
        for engine in fleet.engines
        if engine.capacity
    }


def _any_up(engines: Sequence[Engine]) -> bool:
    return any(engine.capacity for engine in engines)
