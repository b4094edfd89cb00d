"""The waiting requests, in lines by client and by the engines that they can use.

If the head of a line cannot go, none behind it can, and it blocks no other line. So serving the
queue costs a step for each line, however many requests wait. Nothing here has a clock.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from ..http.headers import RANKS, Priority
from ..placement.plans import Pinned
from ..placement.policy import Candidate, Choice, Plan
from .limit import LOOSE, Limit


# Part: Whose turn it is: the highest priority's, and within it the client's that has used the
# least.
class Seat(Candidate, Protocol):
    """What the queue knows of an engine."""

    in_flight: int

    @property
    def capacity(self) -> float:
        """A hard limit, which is 0 while it is out of service."""

    @property
    def is_reachable(self) -> bool:
        """Whether it can answer a request that runs no model."""


E = TypeVar("E", bound=Seat)
E_co = TypeVar("E_co", bound=Seat, covariant=True)


TURNS = 20  # a priority that others outrank still has one turn in this many
_LEAST_CHARGE = 16  # tokens, so that no request is free
# With each turn. A client that could use only some of the engines falls ever further behind, and
# without this it could later shut out the others for as long.
_FADING = 0.999


@dataclass(eq=False, slots=True)
class Level:
    """The clients of one priority that compete for one pool of engines."""

    priority: Priority
    flows: dict[str, "FairShare"] = field(default_factory=dict)
    passed_over: int = 0
    # The priority of the request that last passed it, and whether that one had rivals.
    passed_by: tuple[Priority, bool] = (Priority.HIGH, True)

    @property
    def is_overdue(self) -> bool:
        return self.passed_over >= TURNS - 1

    def flow_of(self, client: str, weight: float) -> "FairShare":
        flow = self.flows.get(client) or self.flows.setdefault(client, FairShare(self))
        flow.weight = weight
        if not flow.waiting:
            # A client saves nothing up by being away, or its return would shut out the others.
            others = (each.used for each in self.flows.values() if each.waiting)
            flow.used = max(flow.used, min(others, default=0))
        return flow


@dataclass(eq=False, slots=True)
class FairShare:
    """One client at one level, and the tokens that it has lately used for its weight."""

    level: Level
    weight: float = 1
    used: float = 0
    waiting: int = 0

    @property
    def precedence(self) -> tuple[int, float]:
        """The least goes first. So a client gains nothing by opening more sockets."""
        return -1 if self.level.is_overdue else RANKS[self.level.priority], self.used

    def take_turn(self, guess: int) -> None:
        self.level.passed_over = 0
        for flow in self.level.flows.values():
            flow.used *= _FADING
        self.used += max(_LEAST_CHARGE, guess) / self.weight

    def settle(self, guess: int, tokens: int) -> None:
        self.used += (max(_LEAST_CHARGE, tokens) - max(_LEAST_CHARGE, guess)) / self.weight


# Part: One request's claim on the fleet.
@dataclass(eq=False, slots=True)
class Ticket(Generic[E]):
    """All that the queue knows of a request. It is kept across the request's attempts."""

    plan: Plan
    model: str | None
    issued: float = 0.0
    size: int = 0  # bytes of the budget
    tokens: int = 0  # a guess at its cost
    client: str = "anonymous"
    weight: float = 1
    priority: Priority = Priority.NORMAL
    has_rivals: bool = False  # another request could be entitled to go before it
    runs_model: bool = True

    busy: set[E] = field(default_factory=set)  # they answered 429 or 503: skipped until a back-off
    shunned: set[E] = field(default_factory=set)  # they failed it: skipped if there are others
    missed: set[E] = field(default_factory=set)  # they lack what it needs: never tried again
    awaited: E | None = None  # the one engine that can answer it, or that holds its prompt

    choice: Choice[E] | None = None  # while it has a slot
    turn: Priority = Priority.NORMAL  # whose turn it took: its own priority's, or a higher one's
    charged: FairShare | None = None

    waited: float = 0.0  # in all
    unserved: float = 0.0  # the part of that which counts towards `--queue-timeout`
    back_offs: int = 0


# How far past a close limit a request may go, so that an urgent one need not wait for a slot.
_HEADROOM = {Priority.HIGH: 2, Priority.NORMAL: 1, Priority.LOW: 0}
_STRETCH = 2  # times its wide limit that an engine may get, while another is short of its own
_MOST_PARKED = 32  # or the engine's limit, if that is more
_BY_AGE = attrgetter("issued")


class Directory(Protocol[E_co]):
    """Which engines serve which model."""

    def engines_for(self, model: str | None) -> Sequence[E_co]: ...

    def pool_of(self, model: str | None) -> Hashable:
        """The same for all models whose requests compete for any engine."""


@dataclass(eq=False, slots=True)
class _Line(Generic[E]):
    """One client's requests of one kind, the oldest first."""

    key: Hashable
    flow: FairShare
    engines: Sequence[E]
    members: frozenset[E]
    tickets: list[Ticket[E]] = field(default_factory=list)

    def precedence(self) -> tuple[tuple[int, float], float]:
        return self.flow.precedence, self.tickets[0].issued


class Lines(Generic[E]):
    """Owns the waiting tickets, and every engine's count of requests in flight.

    A slot goes to a waiting ticket the moment that it is free, so no newcomer can jump the queue.
    """

    def __init__(
        self,
        directory: Directory[E],
        on_slot: Callable[[Ticket[E]], None],
        on_demand: Callable[[E], None],
    ) -> None:
        """`on_slot` is called for a ticket that had to wait, and `on_demand` for its engines."""
        self.limits: defaultdict[E, Limit] = defaultdict(Limit)
        self.is_paused = False
        self._directory, self._on_slot, self._on_demand = directory, on_slot, on_demand
        self._line_of: dict[Ticket[E], _Line[E]] = {}
        self._lines: dict[Hashable, _Line[E]] = {}
        self._levels: dict[tuple[Hashable, Priority], Level] = {}
        self._parked = Counter[E]()
        self._members: dict[int, frozenset[E]] = {}  # by the id of the directory's list
        self._serving: set[E] = set()  # as of the fleet's last change
        self._uncapped: set[E] = set()  # those of them that have no limit from the operator

    @property
    def tickets(self) -> Collection[Ticket[E]]:
        return self._line_of.keys()

    def engines_of(self, ticket: Ticket[E]) -> Sequence[E]:
        """Those that a waiting ticket waits for."""
        return self._line_of[ticket].engines

    def is_awaited(self, engine: E) -> bool:
        return any(engine in line.members for line in self._lines.values())

    def limit_for(self, engine: E, priority: Priority, has_rivals: bool) -> float:
        if engine.capacity < inf:  # the operator's limit replaces the router's own
            return engine.capacity
        limit = self.limits[engine]
        # Only `low` work gives way to traffic that does not give way in its turn.
        if not has_rivals or (limit.is_crowded_out and priority is not Priority.LOW):
            return limit.loose.limit
        return limit.close.limit + _HEADROOM[priority]

    def submit(self, ticket: Ticket[E]) -> None:
        """Gives it a slot at once, or else keeps it until `on_slot` or `withdraw`."""
        ticket.awaited = None
        engines, rights = self._eligible(ticket), (ticket.priority, ticket.has_rivals)
        is_behind_others = self._lines and self._key_of(ticket, engines) in self._lines
        if is_behind_others or not self._try(ticket, engines, *rights):
            self._add(ticket)
        elif self._lines:  # it may have been the one that makes another's turn due
            self.serve(ticket.choice and ticket.choice.engine)

    def withdraw(self, ticket: Ticket[E]) -> None:
        line = self._line_of.pop(ticket)
        del line.tickets[
            line.tickets.index(ticket, bisect_left(line.tickets, ticket.issued, key=_BY_AGE))
        ]
        line.flow.waiting -= 1
        if len(line.engines) == 1:
            self._parked[line.engines[0]] -= 1
        if not line.tickets:
            del self._lines[line.key]

    def release(self, ticket: Ticket[E], tokens: int) -> None:
        """Ends its attempt, which cost that many tokens."""
        if ticket.choice is None:
            return
        engine, ticket.choice = ticket.choice.engine, None
        engine.in_flight -= 1
        if ticket.runs_model and (limit := self.limits.get(engine)):
            limit.on_end()
        ticket.plan.on_release()
        if ticket.charged:
            ticket.charged.settle(ticket.tokens, tokens)
            ticket.charged = None
        if self._lines:
            self.serve(engine)

    def serve(self, engine: E | None = None) -> None:
        """Hands out what room there is on that engine, or on all."""
        hopeful = [line for line in self._lines.values() if not engine or engine in line.members]
        while hopeful:
            line = min(hopeful, key=_Line.precedence)
            ticket, level = line.tickets[0], line.flow.level
            # A turn that falls to a lower priority is taken from a higher one, and so is its room.
            rights = level.passed_by if level.is_overdue else (ticket.priority, ticket.has_rivals)
            awaited = ticket.awaited
            if self._try(ticket, line.engines, *rights, freed=engine):
                self.withdraw(ticket)
                self._on_slot(ticket)
            elif ticket.awaited is not awaited:
                self.withdraw(ticket)
                self._add(ticket)
            else:
                hopeful.remove(line)
            if not line.tickets:
                hopeful.remove(line)

    def regroup(self, engines: Iterable[E]) -> None:
        """Follows a change of the fleet, which now has these. Each ticket's model is known."""
        members = set(engines)
        before, self._serving = self._serving, {engine for engine in members if engine.healthy}
        self._uncapped = {engine for engine in self._serving if engine.capacity == inf}
        joined = self._serving - before
        self._members.clear()
        for engine in joined:
            self.limits[engine].restart()
            self._on_demand(engine)
        for engine in self.limits.keys() - members:
            del self.limits[engine], self._parked[engine]
        for ticket, line in list(self._line_of.items()):
            if ticket.awaited and self._is_displaced(ticket, ticket.awaited, joined):
                ticket.awaited = None
            if self._key_of(ticket, self._eligible(ticket)) != line.key:
                self.withdraw(ticket)
                self._add(ticket)
        self.serve()

    def take_slot(self, ticket: Ticket[E], usable: Sequence[E]) -> bool:
        """On whichever of these its plan likes best, whatever their limits."""
        ticket.choice = choice = ticket.plan.choose(self._ranked(ticket), usable)
        if choice:
            choice.engine.in_flight += 1
            self.limits[choice.engine].sent += ticket.runs_model
        return bool(choice)

    def _try(
        self,
        ticket: Ticket[E],
        engines: Sequence[E],
        priority: Priority,
        has_rivals: bool,
        freed: E | None = None,
    ) -> bool:
        """Gives it a slot if there is one. If it had better wait for one engine, sets `awaited`.

        For a ticket that waits, only the engine `freed` can have room, which saves a look at all.
        """
        usable: Sequence[E]
        if not ticket.runs_model:
            usable = [engine for engine in engines if engine.is_reachable]
        elif self.is_paused or (
            freed and freed.in_flight >= self.limit_for(freed, priority, has_rivals)
        ):
            return False
        elif freed and has_rivals and not self.limits[freed].is_in_doubt:
            usable = [freed]
        else:
            usable = self._with_room(engines, priority, has_rivals)
        if not self._serving.issuperset(usable) and any(engine.healthy for engine in engines):
            usable = [engine for engine in usable if engine.healthy]  # and none that is on trial
        if not usable or (len(usable) < len(engines) and self._park(ticket, engines, usable)):
            return False
        ticket.turn = priority
        if (has_slot := self.take_slot(ticket, usable)) and self._lines and ticket.runs_model:
            self._count_turn(ticket)
        return has_slot

    def _with_room(self, engines: Sequence[E], priority: Priority, has_rivals: bool) -> Sequence[E]:
        """Limits move at different times, and the first to open must not take a whole backlog."""
        least = LOOSE.requests
        if not has_rivals and all(e.in_flight < least <= e.capacity for e in engines):
            return engines  # as nearly always, and this is far quicker in a large fleet
        limits = {each: self.limit_for(each, priority, has_rivals) for each in engines}
        usable = [engine for engine, limit in limits.items() if engine.in_flight < limit]
        if has_rivals:  # an engine in doubt gets no more than the best of those that are not
            if doubted := {e for e in usable if self.limits[e].is_in_doubt and e.capacity == inf}:
                known = (e for e in engines if e.healthy and not self.limits[e].is_in_doubt)
                most = max((limits[e] / e.weight for e in known), default=inf)
                return [e for e in usable if e not in doubted or e.in_flight < most * e.weight]
            return usable
        if len(usable) == len(engines) or all(engine.capacity < inf for engine in usable):
            return usable
        # Wide limits only say whether a request may go. Where it goes is left to placement.
        is_open = inf in limits.values()
        with_room = (engine for engine in engines if engine.in_flight < engine.capacity)
        return [e for e in with_room if is_open or e.in_flight < _STRETCH * limits[e]]

    def _park(self, ticket: Ticket[E], engines: Sequence[E], usable: Sequence[E]) -> bool:
        """In a full fleet the next free slot is on a random engine, which lacks the prompt."""
        uncapped = self._uncapped
        serving = engines if uncapped.issuperset(engines) else [e for e in engines if e in uncapped]
        if not (serving and (holder := ticket.plan.worth_waiting_for(serving, usable))):
            return False
        # Past that it goes elsewhere, and a popular prompt gains a second engine.
        if self._parked[holder] < max(_MOST_PARKED, holder.in_flight):
            ticket.awaited = holder
        return ticket.awaited is holder

    def _count_turn(self, ticket: Ticket[E]) -> None:
        engine = ticket.choice and ticket.choice.engine
        waiting = {line.flow.level for line in self._lines.values() if engine in line.members}
        for level in waiting:
            if RANKS[level.priority] > RANKS[ticket.priority]:
                level.passed_over += 1
                level.passed_by = ticket.turn, ticket.has_rivals
        ticket.charged = self._flow_of(ticket)
        ticket.charged.take_turn(ticket.tokens)

    def _add(self, ticket: Ticket[E]) -> None:
        if not self._lines and not any(limit.sent for limit in self.limits.values()):
            self._levels.clear()  # all that anyone was owed is settled
        engines = self._eligible(ticket)
        flow, key = self._flow_of(ticket), self._key_of(ticket, engines)
        if (line := self._lines.get(key)) is None:
            line = self._lines[key] = _Line(key, flow, engines, self._members_of(ticket, engines))
            for engine in engines:
                self._on_demand(engine)
        insort(line.tickets, ticket, key=_BY_AGE)
        self._line_of[ticket] = line
        line.flow.waiting += 1
        if len(engines) == 1:
            self._parked[engines[0]] += 1

    def _flow_of(self, ticket: Ticket[E]) -> FairShare:
        key = self._directory.pool_of(ticket.model), ticket.priority
        level = self._levels.get(key) or self._levels.setdefault(key, Level(ticket.priority))
        return level.flow_of(ticket.client, ticket.weight)

    def _key_of(self, ticket: Ticket[E], engines: Sequence[E]) -> Hashable:
        kind = ticket.client, ticket.priority, ticket.has_rivals, ticket.runs_model
        return self._members_of(ticket, engines), self._directory.pool_of(ticket.model), kind

    def _members_of(self, ticket: Ticket[E], engines: Sequence[E]) -> frozenset[E]:
        if engines is not self._directory.engines_for(ticket.model):
            return frozenset(engines)
        if (members := self._members.get(id(engines))) is None:
            # With a line's own set in the key, finding that line compares no engines.
            members = frozenset(engines)
            known = (line.members for line in self._lines.values() if line.members == members)
            members = self._members[id(engines)] = next(known, members)
        return members

    def _ranked(self, ticket: Ticket[E]) -> Sequence[E]:
        """All that its plan may rank, whether or not they can serve it now."""
        engines = self._directory.engines_for(ticket.model)
        return [each for each in engines if each not in ticket.missed] if ticket.missed else engines

    def _eligible(self, ticket: Ticket[E]) -> Sequence[E]:
        """Those that it may go to, as soon as one has room."""
        engines, ruled_out = self._ranked(ticket), ticket.busy
        if ticket.shunned and any(e.healthy and e not in ticket.shunned for e in engines):
            ruled_out = ruled_out | ticket.shunned
        if isinstance(ticket.plan, Pinned) and not ticket.awaited:
            usable = [e for e in engines if e.in_flight < e.capacity and e not in ruled_out]
            ticket.awaited = ticket.plan.target(engines, usable)
        engines = [ticket.awaited] if ticket.awaited else engines
        return [each for each in engines if each not in ruled_out] if ruled_out else engines

    def _is_displaced(self, ticket: Ticket[E], awaited: E, joined: set[E]) -> bool:
        members = self._members_of(ticket, self._directory.engines_for(ticket.model))
        if awaited not in members or not isinstance(ticket.plan, Pinned):
            return not (awaited in members and awaited.healthy)
        # Only an engine that has just begun to serve can displace it, so rank no other.
        rivals = [engine for engine in joined if engine in members]
        return ticket.plan.target([awaited, *rivals], rivals) is not awaited
