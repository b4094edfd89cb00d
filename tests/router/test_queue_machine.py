"""Requests arrive, fail and hang up while the fleet changes. No slot leaks or stands idle."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from limpet.router.clock import Clock
from limpet.router.http.errors import Refusal
from limpet.router.http.headers import Priority
from limpet.router.media.hints import RoutingHints
from limpet.router.placement.plans import LeastLoaded, PinnedToEngine, PinnedToKey
from limpet.router.placement.rendezvous import rank
from limpet.router.placement.sticky import Sticky
from limpet.router.scheduler.queue import RequestQueue
from limpet.router.scheduler.turns import Rights, Ticket
from tests.router import test_fleet_machine as fleet_machine
from tests.router.machines import QUICK, listing, location

BUDGET = 100
keys = st.integers(0, 5)
plans = (
    st.builds(LeastLoaded)
    | keys.map(lambda key: Sticky()(RoutingHints(media=(key,)), 3))
    | st.builds(PinnedToKey, keys)
    | st.builds(PinnedToEngine, st.sampled_from("abc"))
)


@dataclass(eq=False)
class Request:
    ticket: Ticket
    outcomes: asyncio.Queue = field(default_factory=asyncio.Queue)
    engine: object = None
    task: asyncio.Task | None = None

    async def run(self, queue):
        with suppress(Refusal):
            while True:
                self.engine, _ = await queue.acquire(self.ticket)
                try:
                    assert self.engine.in_flight <= fleet_machine.CAP
                    if await self.outcomes.get() == "answered":
                        return
                    self.ticket.shunned.add(self.engine)
                finally:
                    queue.release(self.ticket)
                self.engine = None


class QueueMachine(fleet_machine.FleetMachine):
    def __init__(self):
        super().__init__()
        self.queue = RequestQueue(self.fleet, self.catalog, Clock(), fleet_machine.NEVER, BUDGET)
        self.requests = []

    @property
    def open(self):
        return [request for request in self.requests if not request.task.done()]

    @property
    def running(self):
        return [request for request in self.open if request.engine]

    @property
    def waiting(self):
        return [request for request in self.open if not request.engine]

    @initialize()
    def start_with_a_working_fleet(self):
        self.do(lambda: self.fleet.become(map(location, "abc")))
        self.known += self.fleet.engines
        for engine, model in zip(self.known, "xxy", strict=True):
            self.fleet.mark_listed(engine, listing(model))

    @rule(
        plans=st.lists(plans, min_size=1, max_size=5),
        model=st.sampled_from([*fleet_machine.MODELS, None]),
        size=st.integers(0, 40),
        client=st.sampled_from("pq"),
        priority=st.sampled_from(Priority),
    )
    def arrive(self, plans, model, size, client, priority):
        pool = self.catalog.follow(model, self.catalog.unlisted) or self.catalog.unlisted
        for plan in plans:
            rights = Rights(priority)
            ticket = Ticket(
                plan, model, pool, len(self.requests), size, client=client, rights=rights
            )
            self.requests.append(request := Request(ticket))
            request.task = self.start(request.run(self.queue))
        self.do()

    @precondition(lambda self: self.running)
    @rule(data=st.data(), outcome=st.sampled_from(["answered", "failed"]))
    def end_an_attempt(self, data, outcome):
        request = data.draw(st.sampled_from(self.running))
        self.do(lambda: request.outcomes.put_nowait(outcome))

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def hang_up(self, data):
        """Several at once, so that a slot may go to a request that is about to leave."""
        leaving = data.draw(st.lists(st.sampled_from(self.open), min_size=1, max_size=3))
        self.do(*(request.task.cancel for request in leaving))

    @invariant()
    def the_counts_are_those_of_the_open_requests(self):
        running = Counter(request.engine for request in self.running)
        assert [each.in_flight for each in self.known] == [running[each] for each in self.known]
        assert self.queue.waiting == len(self.waiting)
        assert sum(len(pool.waiting) for pool in self.catalog.pools) == len(self.waiting)

    @invariant()
    def nobody_waits_while_an_engine_that_suits_is_free(self):
        for ticket in (request.ticket for request in self.waiting):
            engines = ticket.pool.engines
            suitable = [engine for engine in engines if engine.healthy]
            match ticket.plan:
                case PinnedToKey(key):
                    suitable = rank(key, suitable)[:1]
                case PinnedToEngine(name) if any(engine.name == name for engine in engines):
                    suitable = [engine for engine in suitable if engine.name == name]
            if any(engine.healthy and engine not in ticket.shunned for engine in engines):
                suitable = [engine for engine in suitable if engine not in ticket.shunned]
            assert not any(engine.has_room for engine in suitable)

    @invariant()
    def requests_for_a_model_that_is_down_leave_room_for_others(self):
        stranded = [
            request.ticket.size
            for request in self.waiting
            if not any(each.is_reachable for each in request.ticket.pool.engines)
        ]
        assert not self.fleet.can_serve or sum(stranded) <= BUDGET // 2

    def check_at_rest(self):
        assert (self.queue.waiting, sum(each.in_flight for each in self.known)) == (0, 0)


TestQueue = QueueMachine.TestCase
TestQueue.settings = QUICK
