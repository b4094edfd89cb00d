"""Tries an engine that was ejected on a copy of a request, so that no client depends on it."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet
from ..fleet.track_record import Symptom
from ..http.errors import Refusal
from ..http.headers import REQUEST_ID
from ..placement.pinned import Pinned, PinnedToEngine
from ..scoping.bodies import Opening
from ..upstream.call import Call, Outgoing
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Pool
from .dispatcher import Dispatcher
from .ticket import Ticket
from .true_status import true_status

_LEAST_PATIENCE = 5  # in the fleet's units of time
_SLOWER = 10  # than the peer that answered the original, since the engine's caches may be cold
_ENOUGH_OF_A_REPLY = 64 * 1024
_MOST_HELD = 32 * 2**20  # bytes of bodies, which are outside the budget; one may always be held
_MOST_PASSED_UP = 20  # whole replies, in the hope of a stream


class Trials:
    """Runs at most one trial for each engine that is on trial, and gives the fleet its result."""

    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, pool: Pool) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._pool = pool
        self._running: dict[Engine, tuple[asyncio.Task[None], int]] = {}  # with its body's size
        self._passed_up = Counter[str]()

    def close(self) -> None:
        for task, _ in self._running.values():
            task.cancel()

    def offer(
        self, ticket: Ticket, outgoing: Outgoing, opening: Opening | None, wait: float
    ) -> None:
        """Takes a request that has proved sound: an engine began to answer it after `wait`."""
        if outgoing.at_most_once or isinstance(ticket.plan, Pinned) or self._dispatcher.is_paused:
            return
        held = sum(size for _, size in self._running.values())
        if held and held + outgoing.size > _MOST_HELD:
            return
        for engine in self._fleet.on_trial:
            if engine.has_room and engine not in self._running and self._suits(engine, ticket):
                copy = replace(outgoing, headers=outgoing.headers.copy())
                try:
                    copy.opening = opening.for_engine(engine.kind, is_copy=True) if opening else b""
                except Refusal:
                    continue
                if REQUEST_ID in copy.headers:  # the ranks of one server may not share an id
                    copy.headers[REQUEST_ID] += "-trial"
                patience = _LEAST_PATIENCE * self._fleet.time_unit + _SLOWER * wait
                task = asyncio.create_task(self._run(engine, ticket.model, copy, patience))
                self._running[engine] = task, copy.size
                return

    def _suits(self, engine: Engine, ticket: Ticket) -> bool:
        catalog = self._dispatcher.catalog
        if catalog.is_unknown(ticket.model) or engine not in catalog.engines_for(ticket.model):
            return False
        if engine.trouble == Symptom.CUT and not ticket.is_streamed:
            self._passed_up[engine.name] += 1
            if self._passed_up[engine.name] <= _MOST_PASSED_UP:
                return False
        del self._passed_up[engine.name]
        return True

    async def _run(
        self, engine: Engine, model: str | None, copy: Outgoing, patience: float
    ) -> None:
        try:
            ticket = Ticket(PinnedToEngine(engine.name), model, size=0)
            is_known = not self._dispatcher.catalog.is_unknown(model)
            if is_known and self._dispatcher.try_slot(ticket, engine):
                async with self._dispatcher.slot(ticket):
                    await self._try(engine, copy, patience)
            if engine.state is State.ON_TRIAL:  # it was busy, or refused this one request
                await asyncio.sleep(self._fleet.time_unit)
        finally:
            del self._running[engine]

    async def _try(self, engine: Engine, copy: Outgoing, patience: float) -> None:
        sent, symptom = time.monotonic(), None
        try:
            with Call(self._pool, engine, copy, patience) as call:
                async with asyncio.timeout(patience):
                    await call.begin()
                    status = await true_status(call)
                wait = time.monotonic() - sent
                if status == 404 or (status >= 500 and status != 503):
                    symptom = Symptom.ERROR
                elif status >= 400:
                    return
                else:
                    symptom = await _read_on(call, patience)
        except Unreachable:
            return  # that is for the prober to judge
        except Died:
            symptom = Symptom.ERROR
        except TimeoutError:
            symptom = Symptom.SILENCE
        if engine.state is State.ON_TRIAL:
            self._fleet.eject(engine, symptom) if symptom else self._fleet.credit(engine, wait)


async def _read_on(call: Call, patience: float) -> Symptom | None:
    """A reply passes if it ends whole, or still flows in the second half of `patience`."""
    began = heard = time.monotonic()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while len(call.start) < _ENOUGH_OF_A_REPLY and await call.extend():
                    heard = time.monotonic()
                return None
    except Died:
        return Symptom.CUT
    return None if heard > began + patience / 2 else Symptom.SILENCE
