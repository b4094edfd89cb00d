"""Bounds the bytes of request bodies that the router holds. Past it, clients wait in TCP."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Self

from ..clients.client import ANONYMOUS
from ..http.headers import RANKS, Priority

# One client may grow while it holds at most this many times what is free. That is the "dynamic
# threshold" by which a network switch shares its buffer: a lone client gets 7/8, and several come
# to hold equal parts.
_SHARE_OF_FREE = 7
# Bodies are let in piece by piece only while such pieces hold at most this part of what is free.
_PIECES_OF_FREE = 1 / 3
# A client that has been passed over this often goes before those of any priority that have not.
_PASSES = 8
# Past this part of the budget, bodies may wait on disk. It is less than a lone client may hold, so
# that the client still has room to read the bodies behind them.
_CROWDED = 3 / 4
_BUDGETS_ON_DISK = 4
# Leased bytes are not counted by client, so they are lent only while the budget is this empty.
_LENT_UP_TO = 1 / 4


class Budget:
    """Divides the bytes into a share for each client and priority, served in order of arrival.

    One request at a time may overdraw, so that the budget never deadlocks. No call's cost grows
    with the number of requests that wait.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.room_on_disk = _BUDGETS_ON_DISK * limit
        self._in_pieces = 0  # held by bodies that will need more
        self._shares: dict[tuple[str, Priority], _Share] = {}
        self._backlogged: list[_Share] = []
        self._overdrawn_by: Reservation | None = None
        self._spare: dict[Reservation, int] = {}  # the unused bytes of each worker's lease

    @property
    def in_use(self) -> int:
        return self.held - sum(self._spare.values())

    @property
    def is_crowded(self) -> bool:
        return self.held > _CROWDED * self.limit

    @property
    def waiting(self) -> int:
        return sum(not claim.granted.done() for share in self._backlogged for claim in share.claims)

    def share_of(self, client: str, priority: Priority) -> "_Share":
        if (share := self._shares.get((client, priority))) is None:
            share = self._shares[client, priority] = _Share(RANKS[priority])
        return share

    async def take(self, owner: "Reservation", amount: int) -> None:
        """Adds at least `amount` to the reservation, and perhaps all that it expects to need."""
        share = owner.share
        if not (share.claims and owner.size == 0) and self._try_take(owner, amount):
            return
        if not share.claims:
            share.passed_over = 0
            self._backlogged.append(share)
        claim = _Claim(owner, amount, asyncio.get_running_loop().create_future())
        # A half-read body goes first, as those behind it may be waiting for what it holds.
        (share.claims.appendleft if owner.size else share.claims.append)(claim)
        await claim.granted

    def lend(self, lease: "Reservation", used: int, kept: int, wanted: int) -> int:
        """Renews a worker's lease, and returns how much it may use: what it wants, or nothing.

        The worker is using `used` bytes, and may use up to `kept` before it hears the answer.
        """
        has_room = self.held - lease.size + wanted <= _LENT_UP_TO * self.limit
        self.give_back(lease, lease.size - (wanted if has_room else kept))
        self._spare[lease] = lease.size - used
        if not lease.size:
            del self._spare[lease]
        return wanted if has_room else 0

    def give_back(self, owner: "Reservation", amount: int) -> None:
        if amount:
            self._resize(owner, -amount)
        if (debtor := self._overdrawn_by) and (debtor.size == 0 or self._has_room(debtor.share, 0)):
            self._overdrawn_by = None
        while self._backlogged and self._settle_next_claim():
            pass

    def _settle_next_claim(self) -> bool:
        for share in sorted(self._backlogged, key=_Share.turn):
            claim = share.claims[0]
            if not claim.granted.done():  # One that is done was cancelled: its client left.
                if not self._try_take(claim.owner, claim.amount):
                    continue
                claim.granted.set_result(None)
                for other in self._backlogged:
                    other.passed_over = 0 if other is share else other.passed_over + 1
            share.claims.popleft()
            if not share.claims:
                self._backlogged.remove(share)
            return True
        return False

    def _try_take(self, owner: "Reservation", amount: int) -> bool:
        if self._in_pieces > _PIECES_OF_FREE * (self.limit - self.held):
            # Let it in whole. A flood's half-read bodies would otherwise fill the budget, and then
            # finish one at a time.
            amount = max(amount, owner.expected - owner.size)
        if not self._has_room(owner.share, amount):
            # Half-read bodies that fill the budget would wait for each other for ever, and so would
            # a body larger than the whole budget. So one request at a time may overdraw.
            could_deadlock = owner.size > 0 or owner.share.held == 0
            if not could_deadlock or self._overdrawn_by not in (None, owner):
                return False
            self._overdrawn_by = owner
        self._resize(owner, amount)
        return True

    def _has_room(self, share: "_Share", amount: int) -> bool:
        free = self.limit - self.held
        return amount <= free and share.held <= _SHARE_OF_FREE * free

    def _resize(self, owner: "Reservation", change: int) -> None:
        if owner.size < owner.expected:
            self._in_pieces -= owner.size
        self.held += change
        owner.share.held += change
        owner.size += change
        if owner.size < owner.expected:
            self._in_pieces += owner.size


class Reservation:
    """One request's part of a budget, given back when its `with` block ends."""

    def __init__(
        self, budget: Budget, client: str = ANONYMOUS.name, priority: Priority = Priority.NORMAL
    ) -> None:
        self.size = 0
        self.expected = 0  # the length that its body claims. Set it before the first growth.
        self.share = budget.share_of(client, priority)
        self._budget = budget

    @property
    def is_in_demand(self) -> bool:
        return self._budget.is_crowded

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shrink_to(0)

    async def grow_to(self, size: int) -> None:
        if size > self.size:
            await self._budget.take(self, size - self.size)

    async def reserve(self, size: int, expected: int) -> int:
        """Does a worker's `grow_to` in one call, and returns the new size."""
        if not self.size:
            self.expected = expected
        await self.grow_to(size)
        return self.size

    def shrink_to(self, size: int) -> None:
        if size == self.size and not self.share.claims:
            return  # There are no bytes to give back, and no cancelled claim to clear.
        self._budget.give_back(self, self.size - size)


@dataclass(frozen=True, slots=True)
class _Claim:
    """A request's wait for more bytes."""

    owner: Reservation
    amount: int
    granted: asyncio.Future[None]


@dataclass(slots=True, eq=False)
class _Share:
    """What one client holds and waits for at one priority."""

    rank: int
    held: int = 0
    claims: deque[_Claim] = field(default_factory=deque)
    passed_over: int = 0

    def turn(self) -> tuple[int, int, int]:
        """The least goes first."""
        return -(self.passed_over // _PASSES), self.rank, self.held
