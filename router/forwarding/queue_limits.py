"""When a wait in the queue ends with no engine: its timeout, and the bound on stranded bodies."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable
from math import inf

from ..fleet.catalog import Catalog
from ..fleet.fleet import Fleet
from ..http.errors import Refusal
from .ticket import Ticket

_LONGEST_BACK_OFF = 5.0


class QueueTimeout:
    """Times only the wait for engines that are down, refuse work, or are at `--max-in-flight`.

    A request that is *held* would be in an engine's own queue if the router had none, or else the
    operator has paused the fleet. Neither is a reason to fail it.
    """

    def __init__(self, seconds: float, wake: Callable[[Ticket], None]) -> None:
        self._seconds = seconds
        self._wake = wake

    def check(self, ticket: Ticket) -> None:
        if time.monotonic() >= ticket.waiting_since + self._seconds:
            message = f"No engine could take the request within {self._seconds:g} s."
            raise Refusal(503, "queue_timeout", message, {"Retry-After": "5"})

    def start(self, ticket: Ticket, *, is_held: bool) -> None:
        """Wakes the ticket when its time is up, or when engines that were busy are due a retry."""
        self.stop(ticket)
        now = time.monotonic()
        ticket.held_since = now if is_held else None
        delay = inf if is_held else ticket.waiting_since + self._seconds - now
        if ticket.busy:
            delay = min(delay, ticket.back_off * random.uniform(0.75, 1.25))
            ticket.back_off = min(2 * ticket.back_off, _LONGEST_BACK_OFF)
        if delay < inf:
            ticket.timer = asyncio.get_running_loop().call_later(max(0, delay), self._wake, ticket)

    def stop(self, ticket: Ticket) -> None:
        if ticket.timer:
            ticket.timer.cancel()
        if ticket.held_since is not None:
            ticket.waiting_since += time.monotonic() - ticket.held_since
        ticket.timer = ticket.held_since = None


class Stranded:
    """Bounds the bodies that wait for a model whose engines are down while others' are up.

    Unbounded, these would fill the byte budget, and no other model's request could be read.
    """

    def __init__(self, fleet: Fleet, catalog: Catalog, most_bytes: int) -> None:
        self._fleet = fleet
        self._catalog = catalog
        self._most_bytes = most_bytes
        self._tickets: set[Ticket] = set()
        self._bytes = 0

    def admit(self, tickets: Iterable[Ticket]) -> list[Ticket]:
        """Counts those that are stranded, and returns those of them that there is no room for."""
        if not self._fleet.can_serve:
            return []
        is_up: dict[int, bool] = {}  # by the id of the catalog's list
        surplus = []
        for ticket in tickets:
            engines = self._catalog.engines_for(ticket.model)
            if id(engines) not in is_up:
                is_up[id(engines)] = any(engine.capacity for engine in engines)
            if is_up[id(engines)]:
                continue
            if self._bytes + ticket.size <= self._most_bytes:
                self._tickets.add(ticket)
                self._bytes += ticket.size
            else:
                surplus.append(ticket)
        return surplus

    def discard(self, ticket: Ticket) -> None:
        if ticket in self._tickets:
            self._tickets.remove(ticket)
            self._bytes -= ticket.size

    def clear(self) -> None:
        self._tickets.clear()
        self._bytes = 0
