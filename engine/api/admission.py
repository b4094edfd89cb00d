"""Bounds the requests that are read but have no token yet. The rest wait their turn, unread."""

import asyncio
from collections import deque
from typing import Self

BUDGET_BYTES = 32 * 2**20
PLACES = 128
# However small its body, a request holds a prompt and its media's features.
_LEAST_BYTES = BUDGET_BYTES // PLACES


class Admission:
    """Shares a budget of bytes among tickets, in order of arrival.

    The largest ticket is not counted, so it can always grow. That is how a body larger than the
    budget is served, and why half-read bodies never wait for each other for ever.
    """

    def __init__(self) -> None:
        self._admitted: list[Ticket] = []
        self._line: deque[Ticket] = deque()

    def join(self, ticket: "Ticket") -> None:
        self._line.append(ticket)

    def leave(self, ticket: "Ticket") -> None:
        (self._admitted if ticket.held else self._line).remove(ticket)

    def settle(self) -> None:
        """Grants what there is room for. Half-read bodies are older than any in the line."""
        if all(map(self._grant, self._admitted)):
            while self._line and self._grant(self._line[0]):
                self._admitted.append(self._line.popleft())
        else:
            self._grant(max(self._admitted, key=lambda ticket: ticket.held))

    def _grant(self, ticket: "Ticket") -> bool:
        if ticket.held < ticket.wanted:
            sizes = [ticket.wanted, *(each.held for each in self._admitted if each is not ticket)]
            if sum(sizes) - max(sizes) > BUDGET_BYTES:
                return False
            ticket.held = ticket.wanted
            ticket.granted.set()
        return True


class Ticket:
    """One request's share of the budget, from its first `grow_to` to the end of its block."""

    def __init__(self, admission: Admission) -> None:
        self.held = self.wanted = 0
        self.granted = asyncio.Event()
        self._admission = admission

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.wanted:
            self._admission.leave(self)
            self._admission.settle()

    async def grow_to(self, size: int) -> None:
        if (size := max(size, _LEAST_BYTES)) > self.held:
            if not self.wanted:
                self._admission.join(self)
            self.wanted = size
            self.granted.clear()
            self._admission.settle()
            await self.granted.wait()

    def shrink_to(self, size: int) -> None:
        if (size := max(size, _LEAST_BYTES)) < self.held:
            self.held = self.wanted = size
            self._admission.settle()
