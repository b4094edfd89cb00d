"""Bodies grow, shrink and leave in any order. No byte leaks, and nobody waits needlessly."""

import asyncio
from dataclasses import dataclass, field

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

from limpet.router.http.headers import Priority
from limpet.router.scheduler.budget import Budget, Reservation
from tests.router.machines import QUICK, AsyncMachine

LIMIT = 100
sizes = st.integers(0, 30) | st.integers(0, 130)
flows = st.sampled_from([("a", Priority.HIGH), ("a", Priority.LOW), ("b", Priority.LOW)])


@dataclass
class Body:
    reservation: Reservation
    flow: tuple
    orders: asyncio.Queue = field(default_factory=asyncio.Queue)
    wanted: int | None = None
    task: asyncio.Task | None = None

    async def read(self):
        with self.reservation:
            while True:
                size = await self.orders.get()
                if size < self.reservation.size:
                    self.reservation.shrink_to(size)
                self.wanted = size
                await self.reservation.grow_to(size)
                assert self.reservation.size in (size, max(size, self.reservation.expected))
                self.wanted = None


class BudgetMachine(AsyncMachine):
    def __init__(self):
        super().__init__()
        self.budget, self.bodies = Budget(LIMIT), []

    @property
    def waiting(self):
        return [body for body in self.bodies if body.wanted is not None]

    @rule(flow=flows, size=sizes, expected=sizes)
    def arrive(self, flow, size, expected):
        self.bodies.append(body := Body(Reservation(self.budget, *flow), flow))
        body.reservation.expected = expected
        body.task = self.start(body.read())
        self.do(lambda: body.orders.put_nowait(size))

    @precondition(lambda self: len(self.waiting) < len(self.bodies))
    @rule(data=st.data(), size=sizes)
    def resize(self, data, size):
        body = data.draw(st.sampled_from([each for each in self.bodies if each.wanted is None]))
        self.do(lambda: body.orders.put_nowait(size))

    @precondition(lambda self: self.bodies)
    @rule(data=st.data())
    def hang_up(self, data):
        places = data.draw(st.sets(st.integers(0, len(self.bodies) - 1), min_size=1, max_size=3))
        self.do(*(self.bodies.pop(place).task.cancel for place in sorted(places, reverse=True)))

    @invariant()
    def the_count_is_the_sum_of_the_reservations(self):
        assert self.budget.held == sum(body.reservation.size for body in self.bodies)
        assert self.budget.waiting == len(self.waiting)

    @invariant()
    def one_body_at_most_is_past_the_limit(self):
        largest = max((body.reservation.size for body in self.bodies), default=0)
        assert self.budget.held - largest <= LIMIT

    @invariant()
    def those_who_wait_have_someone_to_wait_for(self):
        if self.waiting:
            assert any(body.reservation.size for body in self.bodies if body.wanted is None)

    @invariant()
    def a_flow_waits_only_for_room_or_for_its_share(self):
        free = LIMIT - self.budget.held
        for flow in {body.flow for body in self.waiting}:
            held = sum(body.reservation.size for body in self.bodies if body.flow == flow)
            needs = [
                max(body.wanted, body.reservation.expected) - body.reservation.size
                for body in self.waiting
                if body.flow == flow
            ]
            assert max(needs) > free or held > 7 * free

    def check_at_rest(self):
        assert (self.budget.held, self.budget.waiting) == (0, 0)


TestBudget = BudgetMachine.TestCase
TestBudget.settings = QUICK
