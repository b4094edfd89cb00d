"""Limpet in the simulator: the scheduler that serves, behind a data path that has no bytes."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from multidict import CIMultiDict

from limpet.router.clients.client import ANONYMOUS
from limpet.router.clock import Clock as RouterClock
from limpet.router.clock import Timer
from limpet.router.config.address import EngineAddress
from limpet.router.config.settings import RouterSettings
from limpet.router.dialects.metrics import EngineKind
from limpet.router.dialects.usage import Usage
from limpet.router.fleet.engine import locate
from limpet.router.fleet.fleet import Fleet, log
from limpet.router.fleet.listing import Listing
from limpet.router.media.sizes import Kind
from limpet.router.media.template import File
from limpet.router.messages import (
    Arrival,
    Assignment,
    Contents,
    Fault,
    ForwarderHandle,
    Relayed,
    RequestEnd,
)
from limpet.router.placement.policy import Gauges
from limpet.router.placement.sticky import PolicyName
from limpet.router.scheduler.request import ActiveRequest
from limpet.router.scheduler.scheduler import Scheduler
from limpet.router.upstream.pool import ConnectionPool

from .clock import Clock
from .routers import Placement, RouterModel
from .traffic import Request

_FIELD = "image_url"
_BYTES_PER_TOKEN = 250  # of a file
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
    former_client=None,
    base_model=None,
)


class _Unwatched:
    """A simulated engine is never sick, so nothing looks at a request's progress."""

    output = 0
    is_backed_up = False


class _Callback:
    """One that may be cancelled before its time."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def __call__(self) -> None:
        self._function()

    def cancel(self) -> None:
        self._function = lambda: None


class _SchedulerClock(RouterClock):
    """Shows the scheduler simulated time. It also serves as the event loop of its futures."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def now(self) -> float:
        return self._clock.now

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        timer = _Callback(callback)
        self._clock.call_at(self._clock.now + delay, timer)
        return timer

    def new_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=cast(asyncio.AbstractEventLoop, self))

    def call_soon(self, callback: Callable[..., None], *arguments: object, **_: object) -> None:
        self._clock.call_at(self._clock.now, partial(callback, *arguments))

    def get_debug(self) -> bool:
        return False

    def run(self, steps: Coroutine[asyncio.Future[Any], None, None]) -> None:
        """Runs a coroutine that waits only for this clock's futures, as a task would."""
        with suppress(StopIteration):
            steps.send(None).add_done_callback(lambda _: self.run(steps))


def numbered_engines(count: int) -> list[str]:
    """Names them as `limpet up` does."""
    return [f"engine-{number}" for number in range(count)]


def bring_up(fleet: Fleet, names: Sequence[str], kind: EngineKind | None = None) -> None:
    """Makes the fleet these engines, which take any model and have no real address."""
    location = locate(EngineAddress.model_validate("simulated.invalid"), "flag", RouterSettings())
    log.disabled = True  # It would name each engine as that comes up.
    try:
        with fleet.one_change():
            fleet.become(replace(location, name=name) for name in names)
            for engine in fleet.engines:
                fleet.mark_listed(engine, Listing(kind=kind))
    finally:
        log.disabled = False


class LimpetRouter(RouterModel):
    """It sees a first token only in a stream, and token counts there only if they are asked for.

    With `sends_names`, it takes the engines for vLLM, so each must have an `ApiServer`.
    """

    def __init__(
        self,
        clock: Clock,
        policy: PolicyName,
        names: Sequence[str],
        *,
        sends_names: bool = False,
        in_order: bool = False,
    ) -> None:
        self._numbers = {name: number for number, name in enumerate(names)}
        self._clock = _SchedulerClock(clock)
        self._scheduler = Scheduler(
            RouterSettings(policy=policy, in_order=in_order),
            Fleet(max_in_flight=None),
            self._clock,
            ConnectionPool(),
            lambda engine, within: self.ask_for_reading(self._numbers[engine.name], within),
            relist=lambda: asyncio.sleep(0),
        )
        bring_up(self._scheduler.fleet, names, "vllm" if sends_names else None)
        for engine in self._scheduler.fleet.engines:
            self._scheduler.sent_files.of(engine).support.assume(_ARRIVAL.route, _FIELD)

    def submit(self, request: Request, send: Callable[[Placement], None]) -> None:
        self._clock.call_soon(self._clock.run, self._place(request, send))

    def on_gauges(self, engine: int, gauges: Gauges | None) -> None:
        scheduler = self._scheduler
        scheduler.on_gauges(scheduler.fleet.engines[engine], gauges)
        scheduler.queue.read_gauges(scheduler.fleet.engines[engine], gauges)

    async def _place(self, request: Request, send: Callable[[Placement], None]) -> None:
        hints = request.hints
        if hints.previous_response:  # No simulated engine can be asked whether it has that.
            hints = replace(hints, previous_response=None)
        handle = ActiveRequest(self._scheduler, _ARRIVAL, cast(ForwarderHandle, _Unwatched()))
        handle.request.arrived = self._clock.now()
        # A file at a URL may change, so the router never puts it under a name.
        unseen = {block.media for block in hints.blocks if block.kind is Kind.UNSEEN}
        files = [
            File(part.media, _FIELD, part.tokens * _BYTES_PER_TOKEN)
            for part in request.parts
            if part.media is not None and part.media not in unseen
        ]
        fields = frozenset(file.field for file in files)
        first = await handle.place(Contents(hints, files=files, fields=fields))

        def on_first_token() -> None:
            if hints.is_streamed:
                handle.answered(first.attempt, 200, None)

        def on_end() -> None:
            if not hints.is_streamed:
                handle.answered(first.attempt, 200, None)
            usage = None
            if request.asks_for_usage or not hints.is_streamed:
                usage = Usage(request.prompt_tokens, output=request.answer_tokens)
            handle.close(RequestEnd(200, relayed=Relayed(usage)))

        def forward(assignment: Assignment) -> None:
            engine = self._numbers[assignment.engine]
            left_out = assignment.naming.left_out
            send(Placement(engine, on_first_token, on_end, left_out, lambda: run(retry())))

        async def retry() -> None:
            step = await handle.retry(first.attempt, Fault("cache_miss", 400))
            assert isinstance(step, Assignment), "the same engine gets it again"
            forward(step)

        run = self._clock.run
        forward(first)
