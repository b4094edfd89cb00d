"""Requests that no client depends on, by which the router learns whether an engine works.

An engine in doubt gets a short *probe*. One that was ejected gets a *copy* of a client's request,
since it may fail only on real work. The data path has the body, so it sends the copy.
"""

import asyncio
import json
import time
from collections import Counter
from contextlib import suppress

from multidict import CIMultiDict

from ..dialects.answers import BUSY, OK
from ..fleet.catalog import Catalog
from ..fleet.engine import Engine
from ..http.errors import Refusal
from ..http.headers import PROBE_ID, REQUEST_ID
from ..messages import Assignment, Offer, Trial
from ..placement.plans import PinnedToEngine
from ..scheduler.lines import Ticket
from ..scheduler.queue import RequestQueue
from ..upstream.call import Outgoing
from ..upstream.errors import Symptom
from ..upstream.pool import ConnectionPool
from .outliers import OutlierDetector
from .trial_sender import try_out

_TIMEOUT = 10  # in the judge's units of time
_SLOWER = 10  # than the peer that answered the original, since the engine's caches may be cold
_MOST_PASSED_UP = 20  # whole replies, in the hope of a stream
_PROBE = {
    "messages": [{"role": "user", "content": "Count to 20."}],
    "max_tokens": 8,
    "stream": True,
}
_AT_ONCE = 2  # seconds


class Trials:
    """Allows one probe and one copy on each engine, and gives the judge the results."""

    def __init__(
        self, catalog: Catalog, queue: RequestQueue, outliers: OutlierDetector, pool: ConnectionPool
    ) -> None:
        self._catalog, self._queue, self._outliers, self._pool = catalog, queue, outliers, pool
        self._probes: dict[Engine, asyncio.Task[int]] = {}
        self._copies: dict[str, tuple[Engine, Ticket[Engine]]] = {}
        self._passed_up = Counter[str]()
        outliers.probe = self.probe

    def close(self) -> None:
        for task in self._probes.values():
            task.cancel()

    def probe(self, engine: Engine) -> asyncio.Task[int]:
        """Its result is the status that the engine's answer stands for."""
        if engine not in self._probes:
            self._outliers.on_probe_start(engine)
            self._probes[engine] = asyncio.create_task(self._probe(engine))
            self._probes[engine].add_done_callback(lambda _: self._probes.pop(engine))
        return self._probes[engine]

    async def is_busy(self, engine: Engine) -> bool:
        """Whether it refuses even a probe, which it would do at once."""
        done, _ = await asyncio.wait([probe := self.probe(engine)], timeout=_AT_ONCE)
        return bool(done) and not probe.cancelled() and probe.result() == BUSY

    def begin(self, offer: Offer) -> Trial | None:
        """Takes a slot for the copy, until `end`."""
        timeout = _TIMEOUT * self._outliers.unit + _SLOWER * offer.seconds
        for engine in self._outliers.fleet.on_trial:
            if not (self._is_due(engine) and self._suits(engine, offer)):
                continue
            ticket = Ticket[Engine](PinnedToEngine(engine.name), model=None)
            with suppress(Refusal):  # that kind of engine cannot keep this request apart
                start = offer.prefix and offer.prefix.for_engine(engine.kind, is_copy=True)
                if self._queue.try_acquire(ticket, engine):
                    self._copies[engine.name] = engine, ticket
                    address = engine.endpoint, engine.base_path, engine.headers
                    return Trial(Assignment(engine.name, *address, start or b""), timeout)
        return None

    def end(self, name: str, status: int | None, symptom: Symptom | None) -> None:
        engine, ticket = self._copies.pop(name)
        now = self._outliers.records[engine].trial_ended = time.monotonic()
        if symptom or status == OK:
            self._outliers.on_trial_end(engine, symptom, now)
        self._queue.release(ticket)

    def _is_due(self, engine: Engine) -> bool:
        """One that was busy, or refused its last copy, is left alone for a moment."""
        has_rested = (
            time.monotonic() - self._outliers.records[engine].trial_ended >= self._outliers.unit
        )
        return has_rested and engine.has_room and engine.name not in self._copies

    def _suits(self, engine: Engine, offer: Offer) -> bool:
        catalog = self._catalog
        if catalog.is_unknown(offer.model) or engine not in catalog.engines_for(offer.model):
            return False
        if engine.trouble in (Symptom.CUTS, Symptom.STALLS) and not offer.is_streamed:
            self._passed_up[engine.name] += 1
            if self._passed_up[engine.name] <= _MOST_PASSED_UP:
                return False
        del self._passed_up[engine.name]
        return True

    async def _probe(self, engine: Engine) -> int:
        model = next(iter(engine.listing.models if engine.listing else ()), None)
        body = json.dumps(_PROBE | ({"model": model} if model else {})).encode()
        headers = CIMultiDict({"Content-Type": "application/json", REQUEST_ID: PROBE_ID})
        probe = Outgoing("POST", "/v1/chat/completions", headers, [body])
        status, symptom = await try_out(self._pool, engine, probe, _TIMEOUT * self._outliers.unit)
        self._outliers.on_probe_end(engine, status, symptom, time.monotonic())
        return status
