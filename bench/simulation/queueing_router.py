"""Limpet with its queue: the serving windows and admission rule, on a simulated clock."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from limpet.router.placement.admission import RESERVES, admitting
from limpet.router.placement.deferred import Deferred
from limpet.router.placement.gauges import Gauges
from limpet.router.placement.policies import PolicyName
from limpet.router.placement.policy import Plan
from limpet.router.placement.priority import Priority

from .clock import Clock
from .routers import EngineView, LimpetRouter, Placement
from .traffic import Request


class _Waiting(NamedTuple):
    """A request in the router's queue."""

    request: Request
    plan: Plan
    send: Callable[[Placement], None]


class QueueingRouter(LimpetRouter):
    """All requests have one client and one priority here, so they go in order of arrival."""

    def __init__(self, policy: PolicyName, names: Sequence[str], clock: Clock) -> None:
        super().__init__(policy, names)
        self._clock = clock
        self._queue: deque[_Waiting] = deque()

    def submit(self, request: Request, send: Callable[[Placement], None]) -> None:
        if request.hints.uuid is not None:  # it would have a lane of its own, which is not modelled
            send(self.place(request))
            return
        plan = Deferred(self._policy, request.hints, len(self._engines))
        self._queue.append(_Waiting(request, plan, send))
        if len(self._queue) == 1:
            self._serve_queue()

    def on_gauges(self, engine: int, gauges: Gauges | None) -> None:
        super().on_gauges(engine, gauges)
        view = self._engines[engine]
        view.window.read(self._clock.now, view.in_flight, gauges)
        self._serve_queue()

    def wants_gauges(self, engine: int) -> bool:
        view = self._engines[engine]
        return not view.window.is_hungry(view.in_flight)

    def _serve_queue(self) -> None:
        queue, reserve = self._queue, RESERVES[Priority.NORMAL]
        while queue and (usable := admitting(queue[0].plan, self._engines, reserve)):
            request, plan, send = queue.popleft()
            send(self._place(request, plan, usable))

    def _place(self, request: Request, plan: Plan, usable: Sequence[EngineView]) -> Placement:
        placed, is_streamed = super()._place(request, plan, usable), request.hints.is_streamed
        view = self._engines[placed.engine]
        view.window.on_send(placed, self._clock.now, view.in_flight - 1, is_streamed)

        def on_first_token() -> None:
            placed.on_first_token()
            if is_streamed:
                view.window.on_answer(placed, self._clock.now)

        def on_end() -> None:
            placed.on_end()
            view.window.on_release(placed)
            self._serve_queue()

        return Placement(placed.engine, on_first_token, on_end)
