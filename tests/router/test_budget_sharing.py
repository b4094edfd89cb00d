"""Who gets the budget's room when there is too little for all."""

import asyncio

import pytest

from limpet.router.http.headers import Priority
from limpet.router.scheduler.budget import Budget, Reservation


class Flood:
    """One client's requests, each of which asks for one body's room and keeps it."""

    def __init__(self, budget, client, priority, requests, size):
        self.granted = []
        self.tasks = [
            asyncio.create_task(self._ask(Reservation(budget, client, priority), size))
            for _ in range(requests)
        ]

    async def _ask(self, reservation, size):
        await reservation.grow_to(size)
        self.granted.append(reservation)

    async def finish_one(self):
        self.granted.pop(0).shrink_to(0)
        await asyncio.sleep(0)


@pytest.fixture
async def flood():
    budget, floods = Budget(1000), []

    async def start(client, priority=Priority.NORMAL, requests=500, size=10):
        floods.append(Flood(budget, client, priority, requests, size))
        await asyncio.sleep(0)
        return floods[-1]

    yield start
    for each in floods:
        for task in each.tasks:
            task.cancel()


@pytest.mark.parametrize("newcomer", [("other", Priority.LOW), ("batch", Priority.HIGH)])
async def test_a_lone_flood_gets_most_and_leaves_room_for_a_newcomer(flood, newcomer):
    assert len((await flood("batch")).granted) == 88
    assert len((await flood(*newcomer, requests=10)).granted) == 10


async def test_two_floods_come_to_hold_equal_parts(flood):
    first, second = await flood("first", requests=1000), await flood("second", requests=100)
    for _ in range(88):
        await first.finish_one()
    assert len(first.granted) == pytest.approx(47, rel=0.1)
    assert len(second.granted) == pytest.approx(47, rel=0.1)


async def test_room_goes_by_priority_and_then_to_the_least_holder(flood):
    await flood("more", requests=1, size=20)
    await flood("less", requests=1, size=10)
    await flood("urgent", Priority.HIGH, requests=1, size=30)
    await flood("batch", Priority.LOW, requests=1, size=1)
    [blocker] = (await flood("blocker", requests=1, size=2000)).granted
    flows = [("batch", Priority.LOW), ("more",), ("less",), ("urgent", Priority.HIGH)]
    waiting = {flow[0]: await flood(*flow, requests=1, size=100) for flow in flows}
    for served, client in enumerate(["urgent", "less", "more", "batch"], 1):
        blocker.shrink_to(1000 - 61 - 100 * served)
        await asyncio.sleep(0)
        assert waiting.pop(client).granted
        assert not any(each.granted for each in waiting.values())


async def test_low_is_not_starved_where_one_body_fits_at_a_time(flood):
    high = await flood("people", Priority.HIGH, size=2000)
    low = await flood("batch", Priority.LOW, size=2000)
    turns = []
    for _ in range(28):
        turns.append(high if high.granted else low)
        await turns[-1].finish_one()
    assert turns.count(low) == 3


async def test_half_read_bodies_leave_most_of_the_budget_to_whole_ones():
    budget = Budget(10_000)
    reservations = [Reservation(budget) for _ in range(1600)]
    for reservation in reservations:
        reservation.expected = 100
    tasks = [asyncio.create_task(each.grow_to(10)) for each in reservations]
    await asyncio.sleep(0)
    assert sum(each.size == 100 for each in reservations) > 60
    for task in tasks:
        task.cancel()
