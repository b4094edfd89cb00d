"""Requests that no client depends on, by which the router learns whether an engine works.

An engine in doubt gets a *probe*: a short chat of the router's own. One that was ejected gets a
*trial*: a copy of a client's request, since it may fail only on real work. The data path has the
body, so it sends that copy (see `trial_sender.py`).
"""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from multidict import CIMultiDict

from ..clock import Clock
from ..dialects.answers import BUSY, OK
from ..fleet.catalog import Catalog
from ..fleet.engine import Engine
from ..http.errors import Refusal
from ..http.headers import PROBE_ID, REQUEST_ID
from ..media.template import Naming
from ..messages import Assignment, RequestEnd, TrialHandle, TrialOffer
from ..upstream.call import Outgoing
from ..upstream.errors import Symptom
from ..upstream.pool import ConnectionPool
from .outliers import OutlierDetector
from .trial_sender import try_out

_TIMEOUT = 10  # seconds, unless the whole router is sped up
_SLOWER = 10  # A copy may take this many times as long as its original, since caches may be cold.
_MOST_PASSED_UP = 20  # offers that are not streamed, for an engine whose streams were what failed
_REFUSES_WITHIN = 2  # real seconds
_PROBE = {
    "messages": [{"role": "user", "content": "Count to 20."}],
    "max_tokens": 8,
    "stream": True,
}


class Trials:
    """Allows one probe and one trial on each engine, and gives the detector their results.

    `take_slot` reserves a slot on an engine, and returns the call that frees it, or None.
    """

    def __init__(
        self,
        catalog: Catalog,
        outliers: OutlierDetector,
        clock: Clock,
        connections: ConnectionPool,
        take_slot: Callable[[Engine], Callable[[], None] | None],
    ) -> None:
        self._catalog = catalog
        self._outliers = outliers
        self._clock = clock
        self._connections = connections
        self._take_slot = take_slot
        self._probes: dict[Engine, asyncio.Task[int]] = {}
        self._slots: dict[Engine, Callable[[], None]] = {}  # of the trials that are under way
        self._passed_up = Counter[str]()

    def close(self) -> None:
        for task in self._probes.values():
            task.cancel()

    def probe(self, engine: Engine) -> asyncio.Task[int]:
        """Sends one unless one is under way. Its result is the status that the reply stands for."""
        if engine not in self._probes:
            self._outliers.records[engine].probe_ended_at = float("inf")
            self._probes[engine] = asyncio.create_task(self._probe(engine))
            self._probes[engine].add_done_callback(lambda _: self._probes.pop(engine))
        return self._probes[engine]

    async def is_busy(self, engine: Engine) -> bool:
        """Whether the engine refuses even a probe, which it would do at once."""
        probe = self.probe(engine)
        await asyncio.wait([probe], timeout=_REFUSES_WITHIN)
        return probe.done() and not probe.cancelled() and probe.result() == BUSY

    def open(self, offer: TrialOffer) -> TrialHandle:
        return _Trial(self, offer)

    def begin(self, offer: TrialOffer) -> tuple[Engine, Assignment, float] | None:
        """Finds an engine that is due a trial, and takes a slot there until `end`."""
        timeout = _TIMEOUT * self._outliers.unit + _SLOWER * offer.seconds
        for engine in self._outliers.fleet.on_trial:
            if not (self._is_due(engine) and self._suits(engine, offer)):
                continue
            with suppress(Refusal):  # That kind of engine cannot keep this client's request apart.
                prefix = offer.prefix.for_engine(engine.kind, is_copy=True) if offer.prefix else b""
                if free_slot := self._take_slot(engine):
                    self._slots[engine] = free_slot
                    address = engine.endpoint, engine.base_path, engine.headers
                    naming = Naming(is_vllm=engine.kind == "vllm")
                    return engine, Assignment(engine.name, *address, prefix, naming=naming), timeout
        return None

    def end(self, engine: Engine, end: RequestEnd) -> None:
        now = self._outliers.records[engine].trial_ended_at = self._clock.now()
        if end.symptom or end.status == OK:  # Any other ending, such as "busy", proves nothing.
            self._outliers.on_trial_end(engine, end.symptom, now)
        self._slots.pop(engine)()

    def _is_due(self, engine: Engine) -> bool:
        """An engine whose last trial proved nothing is left alone for a moment."""
        rested_for = self._clock.now() - self._outliers.records[engine].trial_ended_at
        # Requests from before its ejection may still be stuck there, and must not block a trial.
        is_free = engine.capacity > 0 and engine not in self._slots
        return is_free and rested_for >= self._outliers.unit

    def _suits(self, engine: Engine, offer: TrialOffer) -> bool:
        catalog = self._catalog
        pool = catalog.find(offer.model, may_guess=True) or catalog.find_resolvers(offer.model)
        if offer.hides_names or not (pool and engine in pool.engines.members):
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
        timeout = _TIMEOUT * self._outliers.unit
        status, symptom = await try_out(self._connections, engine, probe, timeout)
        self._outliers.on_probe_end(engine, status, symptom, self._clock.now())
        return status


class _Trial(TrialHandle):
    """Owns one trial's slot, so that a worker which dies cannot leak it."""

    def __init__(self, trials: Trials, offer: TrialOffer) -> None:
        self._trials = trials
        self._offer = offer
        self._engine: Engine | None = None

    async def place(self) -> tuple[Assignment, float] | None:
        if not (begun := self._trials.begin(self._offer)):
            return None
        self._engine, assignment, timeout = begun
        return assignment, timeout

    def close(self, end: RequestEnd) -> None:
        if self._engine:
            self._trials.end(self._engine, end)
