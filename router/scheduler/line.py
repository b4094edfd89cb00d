"""The order of one client's waiting requests.

The oldest goes first, and takes along those that share a file or a long prefix with it. An engine
then computes that once, where in order of arrival it might have forgotten it in between.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from ..fleet.engine import Engine
from ..placement.pieces import Piece, anchor_of, pieces_of
from .turns import LONGEST_WAIT, FairShare, Ticket

_BY_AGE = attrgetter("issued")


@dataclass(eq=False, slots=True)
class Line:
    """Requests of one client and one priority that can use the same engines."""

    key: Hashable
    share: FairShare
    engines: Sequence[Engine]
    members: frozenset[Engine]
    tickets: list[Ticket] = field(default_factory=list)  # the oldest first
    _tokens: int = 0
    _pieces: dict[Ticket, list[Piece]] = field(default_factory=dict)
    _sharers: dict[int, dict[Ticket, None]] = field(default_factory=dict)  # by a piece's key
    _called: dict[Ticket, None] = field(default_factory=dict)  # to follow one that has just left

    def precedence(self) -> tuple[tuple[int, float], float]:
        return self.share.precedence, self.tickets[0].issued

    def next_at(self, now: float) -> Ticket:
        """A request that has waited very long is passed only by another that has."""
        oldest = self.tickets[0]
        called = next(iter(self._called), oldest)
        overdue = now - LONGEST_WAIT
        return oldest if oldest.issued <= overdue < called.issued else called

    def add(self, ticket: Ticket) -> None:
        insort(self.tickets, ticket, key=_BY_AGE)
        self._tokens += ticket.tokens
        self._pieces[ticket] = list(pieces_of(ticket.hints)) if ticket.hints else []
        for key, _, _ in self._pieces[ticket]:
            self._sharers.setdefault(key, {})[ticket] = None

    def call_others(self, ticket: Ticket) -> None:
        """The ticket is about to leave, so those that belong with it go next.

        One that was called calls no more, so a stream of like requests cannot keep the others out.
        """
        if self._called:
            return
        sharers = self._sharers
        pieces = self._pieces[ticket]
        anchor = anchor_of(pieces, lambda key: len(sharers[key]), len(self.tickets), self._tokens)
        # A piece that most of the line has is no reason to change its order.
        if anchor is not None and 2 * len(sharers[anchor]) <= len(self.tickets):
            self._called = sharers[anchor].copy()

    def remove(self, ticket: Ticket) -> None:
        first_of_its_age = bisect_left(self.tickets, ticket.issued, key=_BY_AGE)
        del self.tickets[self.tickets.index(ticket, first_of_its_age)]
        self._tokens -= ticket.tokens
        self._called.pop(ticket, None)
        for key, _, _ in self._pieces.pop(ticket):
            del self._sharers[key][ticket]
            if not self._sharers[key]:
                del self._sharers[key]
