"""Keeps waiting requests apart by the engines that they can use, so that none blocks another's."""

from collections.abc import Iterator, Sequence

from ..fleet.catalog import Catalog
from ..fleet.engine import Engine, State
from ..placement.fair_queue import TURNS, FairQueue
from ..placement.pinned import Pinned
from ..placement.priority import RANKS
from .ticket import Ticket

_Members = frozenset[Engine]


class Lane(FairQueue[Ticket]):
    """The requests that can use the same engines. So if its head cannot go, none can."""

    def __init__(self, engines: Sequence[Engine], members: _Members) -> None:
        super().__init__()
        self.engines = engines
        self.members = members
        self.passed_over = 0  # by other lanes that share an engine with it

    @property
    def is_overdue(self) -> bool:
        return self.passed_over >= TURNS - 1

    @property
    def precedence(self) -> tuple[int, float]:
        """The least goes first."""
        return -1 if self.is_overdue else RANKS[self.top_priority], self.head.issued


class Lanes:
    """Every waiting ticket, each in one lane. A lane lasts while it has any."""

    def __init__(self, catalog: Catalog) -> None:
        self.of: dict[Ticket, Lane] = {}
        self._catalog = catalog
        self._lanes: dict[_Members, Lane] = {}
        self._groups: dict[int, _Members] = {}  # by the id of the catalog's list
        # For the models that pinned tickets wait for, as of the fleet's last change.
        self._serving: dict[str | None, set[tuple[Engine, State]]] = {}

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._lanes.values())

    def engines_for(self, ticket: Ticket) -> Sequence[Engine]:
        """All that its plan may rank, whether or not they can serve it now."""
        engines = self._catalog.engines_for(ticket.model)
        return [each for each in engines if each not in ticket.missed] if ticket.missed else engines

    def eligible(self, ticket: Ticket) -> Sequence[Engine]:
        """Those that it may go to, as soon as one has room."""
        engines = self.engines_for(ticket)
        ruled_out = ticket.busy
        if ticket.shunned and any(e.healthy and e not in ticket.shunned for e in engines):
            ruled_out = ruled_out | ticket.shunned
        if isinstance(ticket.plan, Pinned):
            if not ticket.awaited:
                usable = [e for e in engines if e.has_room and e not in ruled_out]
                ticket.awaited = ticket.plan.target(engines, usable)
            engines = [ticket.awaited] if ticket.awaited else engines
        return [each for each in engines if each not in ruled_out] if ruled_out else engines

    def has_lane(self, ticket: Ticket, engines: Sequence[Engine]) -> bool:
        return bool(self._lanes) and self._members(ticket, engines) in self._lanes

    def add(self, ticket: Ticket, engines: Sequence[Engine]) -> Lane:
        members = self._members(ticket, engines)
        if (lane := self._lanes.get(members)) is None:
            lane = self._lanes[members] = Lane(engines, members)
        if ticket.awaited:
            self._serving_of(ticket.model)
        lane.add(ticket)
        self.of[ticket] = lane
        return lane

    def remove(self, ticket: Ticket) -> None:
        lane = self.of.pop(ticket)
        lane.remove(ticket)
        if not lane:
            del self._lanes[lane.members]
        if not self.of:
            self._serving.clear()

    def regroup(self) -> None:
        """Moves the tickets that a change of the fleet affects. Their models must be known."""
        self._groups.clear()
        before, self._serving = self._serving, {}
        joined: dict[str | None, list[Engine]] = {}
        for ticket, lane in list(self.of.items()):
            model, plan, awaited = ticket.model, ticket.plan, ticket.awaited
            if awaited and isinstance(plan, Pinned):
                if model not in joined:
                    news = self._serving_of(model) - before.get(model, set())
                    joined[model] = [engine for engine, _ in news]
                # Only an engine that has just begun to serve can displace it: rank no other.
                group = self._members(ticket, self._catalog.engines_for(model))
                rivals = [awaited, *joined[model]]
                if awaited not in group or plan.target(rivals, joined[model]) is not awaited:
                    ticket.awaited = None
            engines = self.eligible(ticket)
            if self._lanes.get(self._members(ticket, engines)) is not lane:
                self.remove(ticket)
                self.add(ticket, engines)

    def _serving_of(self, model: str | None) -> set[tuple[Engine, State]]:
        if model not in self._serving:
            engines = self._catalog.engines_for(model)
            self._serving[model] = {(engine, engine.state) for engine in engines if engine.capacity}
        return self._serving[model]

    def _members(self, ticket: Ticket, engines: Sequence[Engine]) -> _Members:
        if engines is not self._catalog.engines_for(ticket.model):
            return frozenset(engines)
        if (members := self._groups.get(id(engines))) is None:
            members = frozenset(engines)
            # With the lane's own set as the key, a lookup compares no engines.
            members = self._lanes[members].members if members in self._lanes else members
            self._groups[id(engines)] = members
        return members
