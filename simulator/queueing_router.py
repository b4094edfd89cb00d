"""Limpet with its queue: the serving lines and limits, on a simulated clock."""

from collections.abc import Callable, Sequence
from itertools import count
from math import inf

from limpet.router.placement.deferred import Deferred
from limpet.router.placement.gauges import Gauges
from limpet.router.placement.policies import PolicyName
from limpet.router.queue.lines import Lines
from limpet.router.queue.ticket import Ticket

from .clock import Clock
from .routers import EngineView, LimpetRouter, Placement
from .traffic import Request


class QueueingRouter(LimpetRouter):
    """All requests here have one client, at its own priority."""

    def __init__(self, policy: PolicyName, names: Sequence[str], clock: Clock) -> None:
        super().__init__(policy, names)
        self._clock = clock
        self._lines = Lines[EngineView](self, self._send, on_demand=lambda _: None)
        self._waiting: dict[Ticket[EngineView], tuple[Request, Callable[[Placement], None]]] = {}
        self._order = count()

    def engines_for(self, model: str | None) -> Sequence[EngineView]:
        return self._engines

    def pool_of(self, model: str | None) -> None:
        return None

    def submit(self, request: Request, send: Callable[[Placement], None]) -> None:
        hints, size = request.hints, len(self._engines)
        plan = self._policy(hints, size) if hints.uuid else Deferred(self._policy, hints, size)
        ticket = Ticket[EngineView](plan, model=None, issued=next(self._order))
        self._waiting[ticket] = request, send
        self._lines.submit(ticket)
        if ticket.choice:
            self._send(ticket)

    def on_gauges(self, engine: int, gauges: Gauges | None) -> None:
        super().on_gauges(engine, gauges)
        self._lines.limits[self._engines[engine]].read(self._clock.now, gauges)
        self._lines.serve(self._engines[engine])

    def reading_interval(self, engine: int) -> float:
        view = self._engines[engine]
        return self._lines.limits[view].reading_interval if self._lines.is_awaited(view) else inf

    def _send(self, ticket: Ticket[EngineView]) -> None:
        request, send = self._waiting.pop(ticket)
        assert ticket.choice is not None
        engine = ticket.choice.engine
        send(self._follow(request, ticket.plan, engine, lambda: self._lines.release(ticket, 0)))
