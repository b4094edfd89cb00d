"""Limpet in the simulator: the scheduler that serves, behind a data path that has no bytes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from unittest.mock import patch

from multidict import CIMultiDict

from limpet.router.clients.client import ANONYMOUS
from limpet.router.config.address import EngineAddress
from limpet.router.config.settings import RouterSettings
from limpet.router.dialects.usage import Usage
from limpet.router.fleet.engine import locate
from limpet.router.fleet.fleet import Fleet, log
from limpet.router.fleet.listing import Listing
from limpet.router.messages import Arrival, Contents, Outcome, Relayed
from limpet.router.placement.policy import Gauges
from limpet.router.placement.sticky import PolicyName
from limpet.router.scheduler.scheduler import Scheduler
from limpet.router.upstream.pool import ConnectionPool

from .routers import Placement, RouterModel
from .traffic import Request

_ARRIVAL = Arrival(
    id="",
    arrived=0,
    route="/v1/chat/completions",
    client=ANONYMOUS,
    priority=ANONYMOUS.priority,
    headers=CIMultiDict(),
    method="POST",
    scheme="http",
    peer=None,
    stored_response=None,
    has_our_key=False,
    former_client=None,
)


class _Unwatched:
    """A simulated engine is never sick, so nothing looks at its streams."""

    output, is_backed_up = 0, False

    def hedge(self, attempt: int) -> None:
        raise NotImplementedError

    def restart_timeout(self, attempt: int) -> None:
        raise NotImplementedError

    def abort(self, attempt: int, is_answered: bool) -> None:
        raise NotImplementedError


def bring_up(fleet: Fleet, names: Sequence[str]) -> None:
    """Makes the fleet these engines, which take any model and have no real address."""
    address, settings = EngineAddress.model_validate("simulated.invalid"), RouterSettings()
    with fleet.one_change(), patch.object(log, "disabled", True):  # or it would name each
        fleet.become(replace(locate(address, "flag", settings), name=name) for name in names)
        for engine in fleet.engines:
            fleet.mark_listed(engine, Listing())


class LimpetRouter(RouterModel):
    """It sees a first token only in a stream, and token counts only in a reply that is not one.

    Its methods need an event loop, such as `event_loop_on` gives.
    """

    def __init__(self, policy: PolicyName, names: Sequence[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(names)}
        self._scheduler = Scheduler(
            RouterSettings(policy=policy),
            Fleet(max_in_flight=None),
            ConnectionPool(),
            lambda engine, within: self.ask_for_reading(self._numbers[engine.name], within),
            relist=lambda: asyncio.sleep(0),
        )
        bring_up(self._scheduler.fleet, names)

    def submit(self, request: Request, send: Callable[[Placement], None]) -> None:
        placing = asyncio.Task(self._place(request, send))
        placing.add_done_callback(asyncio.Task.result)  # so that an error ends the run

    def on_gauges(self, engine: int, gauges: Gauges | None) -> None:
        scheduler = self._scheduler
        scheduler.on_gauges(scheduler.fleet.engines[engine], gauges)
        scheduler.queue.read_gauges(scheduler.fleet.engines[engine], gauges)

    async def _place(self, request: Request, send: Callable[[Placement], None]) -> None:
        scheduler, hints = self._scheduler, request.hints
        if hints.previous_response:  # no simulated engine can be asked whether it has that
            hints = replace(hints, previous_response=None)
        handle = await scheduler.arrived(_ARRIVAL)
        handle.arrived = time.monotonic()
        order = await scheduler.place(handle, Contents(hints), _Unwatched())

        def on_first_token() -> None:
            if hints.is_streamed:
                scheduler.answered(handle, order.attempt, 200, None)

        def on_end() -> None:
            if not hints.is_streamed:
                scheduler.answered(handle, order.attempt, 200, None)
            usage = None if hints.is_streamed else Usage(request.prompt_tokens)
            scheduler.finished(handle, Outcome("", 200, Relayed(usage)))

        send(Placement(self._numbers[order.engine], on_first_token, on_end))
