"""Requests that no client depends on, by which the router learns whether an engine works.

An engine in doubt gets a short *probe*. One that was ejected gets a *copy* of a client's request,
since it may fail only on real work.
"""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from multidict import CIMultiDict

from ..fleet.catalog import Catalog
from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet
from ..health.judge import Judge
from ..health.record import Symptom
from ..http.answers import BUSY, FAILED, OK, failure_in
from ..http.errors import Refusal
from ..http.headers import PROBE_ID, REQUEST_ID
from ..http.sse import EventSplitter
from ..placement.pinned import Pinned, PinnedToEngine
from ..queue.dispatcher import Dispatcher
from ..queue.ticket import Ticket
from ..scoping.bodies import Opening
from ..upstream.call import Call, Outgoing
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Pool
from .attempt import Attempt
from .true_status import true_status

_PATIENCE = 10  # in the judge's units of time
_SLOWER = 10  # than the peer that answered the original, since the engine's caches may be cold
_ENOUGH_OF_A_REPLY = 64 * 1024
_MOST_HELD = 32 * 2**20  # bytes of bodies, which are outside the budget; one may always be held
_MOST_PASSED_UP = 20  # whole replies, in the hope of a stream
_PROBE = {
    "messages": [{"role": "user", "content": "Count to 20."}],
    "max_tokens": 8,
    "stream": True,
}
_TIMED_OUT = 504
_AT_ONCE = 2  # seconds

T = TypeVar("T")


class Trials:
    """Runs at most one probe and one copy on each engine, and gives the judge the results."""

    def __init__(
        self, fleet: Fleet, catalog: Catalog, dispatcher: Dispatcher, judge: Judge, pool: Pool
    ) -> None:
        self._fleet, self._catalog, self._dispatcher = fleet, catalog, dispatcher
        self._judge, self._pool = judge, pool
        self._probes: dict[Engine, asyncio.Task[int]] = {}
        self._copies: dict[Engine, asyncio.Task[None]] = {}
        self._held = 0
        self._passed_up = Counter[str]()
        judge.probe = self.probe

    def close(self) -> None:
        for task in (*self._probes.values(), *self._copies.values()):
            task.cancel()

    def probe(self, engine: Engine) -> asyncio.Task[int]:
        """Its result is the status that the engine's answer stands for."""
        return self._probes.get(engine) or _start(self._probes, engine, self._probe(engine))

    async def is_busy(self, engine: Engine) -> bool:
        """Whether it refuses even a probe, which it would do at once."""
        done, _ = await asyncio.wait([probe := self.probe(engine)], timeout=_AT_ONCE)
        return bool(done) and not probe.cancelled() and probe.result() == BUSY

    def offer(
        self, ticket: Ticket[Engine], outgoing: Outgoing, opening: Opening | None, attempt: Attempt
    ) -> None:
        """Takes a request that has proved sound: an engine has just begun to answer it."""
        if outgoing.at_most_once or isinstance(ticket.plan, Pinned) or self._dispatcher.is_paused:
            return
        if self._held and self._held + outgoing.size > _MOST_HELD:
            return
        for engine in self._fleet.on_trial:
            if (
                engine.has_room
                and engine not in self._copies
                and self._suits(engine, ticket.model, attempt.is_streamed)
            ):
                copy = replace(outgoing, headers=outgoing.headers.copy())
                if REQUEST_ID in copy.headers:  # the ranks of one server may not share an id
                    copy.headers[REQUEST_ID] += "-trial"
                with suppress(Refusal):  # that kind of engine cannot keep this request apart
                    copy.opening = opening.for_engine(engine.kind, is_copy=True) if opening else b""
                    patience = _PATIENCE * self._judge.unit + _SLOWER * (
                        time.monotonic() - attempt.sent
                    )
                    self._held += copy.size
                    _start(self._copies, engine, self._try(engine, copy, patience))
                    return

    def _suits(self, engine: Engine, model: str | None, is_streamed: bool) -> bool:
        if self._catalog.is_unknown(model) or engine not in self._catalog.engines_for(model):
            return False
        if engine.trouble in (Symptom.CUTS, Symptom.STALLS) and not is_streamed:
            self._passed_up[engine.name] += 1
            if self._passed_up[engine.name] <= _MOST_PASSED_UP:
                return False
        del self._passed_up[engine.name]
        return True

    async def _try(self, engine: Engine, copy: Outgoing, patience: float) -> None:
        ticket = Ticket[Engine](PinnedToEngine(engine.name), model=None)
        try:
            if self._dispatcher.try_acquire(ticket, engine):
                status, symptom = await self._send(engine, copy, patience)
                if symptom or status == OK:
                    self._judge.on_trial_end(engine, symptom, time.monotonic())
        finally:
            self._held -= copy.size
            self._dispatcher.release(ticket)
        if engine.state is State.ON_TRIAL:  # it was busy, or refused this one request
            await asyncio.sleep(self._judge.unit)

    async def _probe(self, engine: Engine) -> int:
        model = next(iter(engine.listing.cards if engine.listing else ()), None)
        body = json.dumps(_PROBE | ({"model": model} if model else {})).encode()
        headers = CIMultiDict({"Content-Type": "application/json", REQUEST_ID: PROBE_ID})
        probe = Outgoing("POST", "/v1/chat/completions", headers, [body])
        status, symptom = await self._send(engine, probe, _PATIENCE * self._judge.unit)
        self._judge.on_probe_end(engine, status, symptom, time.monotonic())
        return status

    async def _send(
        self, engine: Engine, request: Outgoing, patience: float
    ) -> tuple[int, Symptom | None]:
        """A status other than 200 with no symptom says nothing of the engine's health."""
        try:
            with Call(self._pool, engine, request, patience) as call:
                async with asyncio.timeout(patience):
                    await call.begin()
                    status = await true_status(call)
                if status != OK:
                    is_at_fault = status == 404 or (status >= FAILED and status != BUSY)
                    return status, Symptom.ERRORS if is_at_fault else None
                return status, await _read_on(call, patience)
        except Unreachable:
            return FAILED, None  # that is for the health check to judge
        except Died:
            return FAILED, Symptom.ERRORS
        except TimeoutError:
            return _TIMED_OUT, Symptom.SILENCE


async def _read_on(call: Call, patience: float) -> Symptom | None:
    """A reply passes if it ends whole, or still flows in the second half of `patience`."""
    began, flowed, splitter, piece = time.monotonic(), 0.0, EventSplitter(), call.start
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while piece and len(call.start) < _ENOUGH_OF_A_REPLY:
                    if b"data:" in (events := splitter.feed(piece)):
                        flowed = time.monotonic()
                    if failure_in(events):
                        return Symptom.CUTS
                    piece = await call.extend()
                return None
    except Died:
        return Symptom.CUTS
    if flowed > began + patience / 2:
        return None
    return Symptom.STALLS if call.start.count(b"data:") > call.opening_events else Symptom.SILENCE


def _start(
    tasks: dict[Engine, asyncio.Task[T]], engine: Engine, work: Coroutine[None, None, T]
) -> asyncio.Task[T]:
    task = tasks[engine] = asyncio.create_task(work)
    task.add_done_callback(lambda _: tasks.pop(engine))
    return task
