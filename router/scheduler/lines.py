"""Hands out the engines' slots to the requests that wait for them.

Requests wait in *lines*. All in one line are from the same client, have the same priority, and can
use the same engines. So if the head of a line cannot go, none behind it can, and no line blocks
another. Serving the queue therefore costs a step for each line, however many requests wait.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from math import inf

from ..fleet.engine import Engine
from ..http.headers import RANKS, Priority
from ..placement.plans import Pinned
from .limit import LOOSE, EngineLimits
from .line import Line
from .turns import FairShare, Level, Rights, Ticket

# How many requests past a close limit each priority may go, so that an urgent one need not wait.
_HEADROOM = {Priority.HIGH: 2, Priority.NORMAL: 1, Priority.LOW: 0}
# While some engine is under its loose limit, placement may fill any other to this multiple of its.
_STRETCH = 2
# This many requests may wait for the one engine that holds their prompt, or as many as it has.
_MOST_PARKED = 32


class Lines:
    """Owns the waiting tickets, and every engine's count of requests in flight.

    A slot goes to a waiting ticket the moment that it is free, so no newcomer can jump the queue.
    `on_slot` is called for a ticket that had to wait, and `on_demand` for each engine that
    requests begin to wait for.
    """

    def __init__(
        self,
        on_slot: Callable[[Ticket], None],
        on_demand: Callable[[Engine], None],
        now: Callable[[], float],
    ) -> None:
        self.limits = defaultdict[Engine, EngineLimits](EngineLimits)
        self.is_paused = False
        self._on_slot = on_slot
        self._on_demand = on_demand
        self._now = now
        self._line_of: dict[Ticket, Line] = {}
        self._lines: dict[Hashable, Line] = {}
        self._levels: dict[tuple[str | None, Priority], Level] = {}
        self._parked = Counter[Engine]()  # the tickets that wait for that engine alone
        self._healthy: set[Engine] = set()  # as of the fleet's last change
        self._uncapped: set[Engine] = set()  # those of them that have no `--max-in-flight`

    @property
    def tickets(self) -> Collection[Ticket]:
        return self._line_of.keys()

    def engines_of(self, ticket: Ticket) -> Sequence[Engine]:
        """The engines that a waiting ticket waits for."""
        return self._line_of[ticket].engines

    def is_awaited(self, engine: Engine) -> bool:
        return any(engine in line.members for line in self._lines.values())

    def limit_for(self, engine: Engine, rights: Rights) -> float:
        """A request with these rights goes to the engine only while it has fewer than this."""
        if engine.capacity < inf:  # The operator's limit replaces the router's own.
            return engine.capacity
        limits = self.limits[engine]
        priority, has_rivals = rights
        # If other programs keep this engine's queue full, holding back only loses our share. So
        # use the loose limit then, except for low priority, which is meant to give way.
        if not has_rivals or (limits.is_crowded_out and priority is not Priority.LOW):
            return limits.loose.limit
        return limits.close.limit + _HEADROOM[priority]

    def submit(self, ticket: Ticket) -> None:
        """Gives the ticket a slot at once, or else keeps it until `on_slot` or `withdraw`."""
        ticket.awaited = None
        engines = self._eligible(ticket)
        is_behind_others = self._lines and _key_of(ticket, engines) in self._lines
        if is_behind_others or not self._try(ticket, engines, ticket.rights):
            self._add(ticket)
        elif self._lines:  # Taking this turn may have made a lower priority's turn due.
            self.serve(ticket.choice and ticket.choice.engine)

    def withdraw(self, ticket: Ticket) -> None:
        line = self._line_of.pop(ticket)
        line.remove(ticket)
        line.share.waiting -= 1
        if len(line.engines) == 1:
            self._parked[line.engines[0]] -= 1
        if not line.tickets:
            del self._lines[line.key]

    def release(self, ticket: Ticket, tokens: int) -> None:
        """Frees the ticket's slot, if it has one. `tokens` is what the attempt cost."""
        if ticket.choice is None:
            return
        engine = ticket.choice.engine
        ticket.choice = None
        engine.in_flight -= 1
        if ticket.runs_model and (limits := self.limits.get(engine)):
            limits.on_end()
        ticket.plan.on_release()
        if ticket.charged:
            ticket.charged.settle(ticket.tokens, tokens)
            ticket.charged = None
        if self._lines:
            self.serve(engine)

    def serve(self, engine: Engine | None = None) -> None:
        """Hands out what room there is on that engine, or on all."""
        hopeful = [line for line in self._lines.values() if not engine or engine in line.members]
        while hopeful:
            line = min(hopeful, key=Line.precedence)
            ticket = line.next_at(self._now())
            level = line.share.level
            # Every 20th turn goes to a lower priority. Give it the displaced priority's limit, or
            # it would find no slot.
            rights = level.passed_by if level.is_overdue else ticket.rights
            awaited = ticket.awaited
            if self._try(ticket, line.engines, rights, freed=engine):
                line.call_others(ticket)
                self.withdraw(ticket)
                self._on_slot(ticket)
            elif ticket.awaited is not awaited:  # It now waits for one engine, in another line.
                self.withdraw(ticket)
                self._add(ticket)
            else:
                hopeful.remove(line)
            if not line.tickets:
                hopeful.remove(line)

    def regroup(self, engines: Iterable[Engine]) -> None:
        """Puts each ticket in its right line, after a change of the fleet or of tickets' pools."""
        members = set(engines)
        healthy = {engine for engine in members if engine.healthy}
        joined = healthy - self._healthy
        self._healthy = healthy
        self._uncapped = {engine for engine in healthy if engine.capacity == inf}
        for engine in joined:
            self.limits[engine].reset()
            self._on_demand(engine)
        for engine in self.limits.keys() - members:
            del self.limits[engine], self._parked[engine]
        for ticket, line in list(self._line_of.items()):
            if ticket.awaited and _is_displaced(ticket, ticket.awaited, joined):
                ticket.awaited = None
            if _key_of(ticket, self._eligible(ticket)) != line.key:
                self.withdraw(ticket)
                self._add(ticket)
        self.serve()

    def take_slot(self, ticket: Ticket, usable: Sequence[Engine]) -> bool:
        """Takes one on whichever of these the ticket's plan likes best, whatever their limits."""
        ticket.choice = choice = ticket.plan.choose(_ranked(ticket), usable)
        if choice:
            choice.engine.in_flight += 1
            self.limits[choice.engine].sent += ticket.runs_model
        return bool(choice)

    def _try(
        self, ticket: Ticket, engines: Sequence[Engine], rights: Rights, freed: Engine | None = None
    ) -> bool:
        """Gives the ticket a slot if there is one. If it had better wait, sets `awaited`.

        For a ticket that was waiting, only the engine `freed` can have gained room.
        """
        usable: Sequence[Engine]
        if not ticket.runs_model:
            usable = [engine for engine in engines if engine.is_reachable]
        elif self.is_paused or (freed and freed.in_flight >= self.limit_for(freed, rights)):
            return False
        elif freed and rights.has_rivals and not self.limits[freed].is_in_doubt:
            usable = [freed]
        else:
            usable = self._with_room(engines, rights)
        # An engine that is on trial gets a client's request only if no healthy one could.
        if not self._healthy.issuperset(usable) and any(engine.healthy for engine in engines):
            usable = [engine for engine in usable if engine.healthy]
        if not usable or (len(usable) < len(engines) and self._park(ticket, engines, usable)):
            return False
        ticket.turn = rights.priority
        has_slot = self.take_slot(ticket, usable)
        if has_slot and self._lines and ticket.runs_model:
            self._count_turn(ticket)
        return has_slot

    def _with_room(self, engines: Sequence[Engine], rights: Rights) -> Sequence[Engine]:
        """The engines that a request with these rights may go to now."""
        least = LOOSE.requests
        if not rights.has_rivals and all(e.in_flight < least <= e.capacity for e in engines):
            return engines  # This is nearly always so, and is far quicker in a large fleet.
        limits = {each: self.limit_for(each, rights) for each in engines}
        usable = [engine for engine, limit in limits.items() if engine.in_flight < limit]
        if rights.has_rivals:
            return self._without_runaways(usable, limits)
        if (
            not usable
            or len(usable) == len(engines)
            or all(engine.capacity < inf for engine in usable)
        ):
            return usable
        # Loose limits only say whether a request may leave, and placement says where to. They
        # move at different times, and the first to grow must not take a whole backlog. Beside an
        # open limit, though, no engine's can be trusted to be in proportion, so none applies.
        is_open = inf in limits.values()
        with_room = (engine for engine in engines if engine.in_flight < engine.capacity)
        return [e for e in with_room if is_open or e.in_flight < _STRETCH * limits[e]]

    def _without_runaways(self, usable: list[Engine], limits: dict[Engine, float]) -> list[Engine]:
        """A limit that is in doubt keeps doubling, so it is capped by the best that is not.

        If all are in doubt, the least is the cap. The first to double must not take the backlog.
        """
        doubted = {e for e in usable if self.limits[e].is_in_doubt and e.capacity == inf}
        if not doubted:
            return usable
        shares = {e: limits[e] / e.weight for e in limits if e.healthy}
        known = (share for e, share in shares.items() if not self.limits[e].is_in_doubt)
        most = max(known, default=min(shares.values(), default=inf))
        return [e for e in usable if e not in doubted or e.in_flight < most * e.weight]

    def _park(self, ticket: Ticket, engines: Sequence[Engine], usable: Sequence[Engine]) -> bool:
        """Makes the ticket wait for a full engine that holds its prompt, if that is worth it.

        In a full fleet the next free slot is on a random engine, where the request would miss.
        """
        uncapped = self._uncapped
        serving = engines if uncapped.issuperset(engines) else [e for e in engines if e in uncapped]
        if not (serving and (holder := ticket.plan.worth_waiting_for(serving, usable))):
            return False
        # Past this bound the request goes elsewhere, and so a popular prompt gains a second engine.
        if self._parked[holder] < max(_MOST_PARKED, holder.in_flight):
            ticket.awaited = holder
        return ticket.awaited is holder

    def _count_turn(self, ticket: Ticket) -> None:
        """Charges the ticket's client, and notes which lower priorities it has passed."""
        engine = ticket.choice and ticket.choice.engine
        waiting = {line.share.level for line in self._lines.values() if engine in line.members}
        for level in waiting:
            if RANKS[level.priority] > RANKS[ticket.priority]:
                level.passed_over += 1
                level.passed_by = Rights(ticket.turn, ticket.rights.has_rivals)
        ticket.charged = self._share_of(ticket)
        ticket.charged.take_turn(ticket.tokens)

    def _add(self, ticket: Ticket) -> None:
        if not self._lines and not any(limits.sent for limits in self.limits.values()):
            self._levels.clear()  # The fleet has been idle, so nobody is owed anything.
        engines = self._eligible(ticket)
        share = self._share_of(ticket)
        key = _key_of(ticket, engines)
        if (line := self._lines.get(key)) is None:
            line = self._lines[key] = Line(key, share, engines, _members_of(ticket, engines))
            for engine in engines:
                self._on_demand(engine)
        line.add(ticket)
        self._line_of[ticket] = line
        line.share.waiting += 1
        if len(engines) == 1:
            self._parked[engines[0]] += 1

    def _share_of(self, ticket: Ticket) -> FairShare:
        key = ticket.pool.turn_key, ticket.priority
        level = self._levels.get(key) or self._levels.setdefault(key, Level(ticket.priority))
        return level.share_of(ticket.client, ticket.weight)

    def _eligible(self, ticket: Ticket) -> Sequence[Engine]:
        """The engines that the ticket may go to, as soon as one has room."""
        engines = _ranked(ticket)
        ruled_out = ticket.busy
        if ticket.shunned and any(e.healthy and e not in ticket.shunned for e in engines):
            ruled_out = ruled_out | ticket.shunned
        if isinstance(ticket.plan, Pinned) and not ticket.awaited:
            usable = [e for e in engines if e.has_room and e not in ruled_out]
            ticket.awaited = ticket.plan.target(engines, usable)
        if ticket.awaited:
            engines = [ticket.awaited]
        elif (admitted := ticket.room_on) and admitted.healthy and admitted in engines:
            engines = [admitted]
        return [each for each in engines if each not in ruled_out] if ruled_out else engines


def _ranked(ticket: Ticket) -> Sequence[Engine]:
    """All the engines that the ticket's plan may rank, whether or not they can serve it now."""
    engines = ticket.pool.engines
    return [each for each in engines if each not in ticket.excluded] if ticket.excluded else engines


def _members_of(ticket: Ticket, engines: Sequence[Engine]) -> frozenset[Engine]:
    group = ticket.pool.engines
    return group.members if engines is group else frozenset(engines)


def _key_of(ticket: Ticket, engines: Sequence[Engine]) -> Hashable:
    members = _members_of(ticket, engines)
    return members, ticket.pool.turn_key, ticket.client, ticket.rights, ticket.runs_model


def _is_displaced(ticket: Ticket, awaited: Engine, joined: set[Engine]) -> bool:
    """Whether the ticket should stop waiting for that one engine."""
    members = ticket.pool.engines.members
    if awaited not in members or not isinstance(ticket.plan, Pinned):
        return not (awaited in members and awaited.healthy)
    # Only an engine that has just begun to serve can take over a pin, so rank no other.
    rivals = [engine for engine in joined if engine in members]
    return ticket.plan.target([awaited, *rivals], rivals) is not awaited
