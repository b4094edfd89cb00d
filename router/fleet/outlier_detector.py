"""Acts on the judge's verdicts: ejects engines, and takes requests back from silent ones."""

import asyncio
import time
from math import inf

from ..upstream.pool import Pool
from .engine import Engine, State
from .fleet import PROBE_TIMED_OUT, Fleet
from .judge import Judge
from .track_record import Symptom

_MOST_EJECTED = 1 / 2  # of a model's engines that pass their health checks
# In the fleet's units of time.
_SWEEP_EVERY = 0.5
_FROZEN_AFTER = 4
_STALLED_AFTER = 15  # an engine that is draining fails its probes, and still finishes its requests
_SHORTEST_FREEZE = 1.0  # seconds, since a busy host delays any process by nearly as much


class OutlierDetector:
    """Sweeps the fleet twice a second, so that a request itself only has to leave a record."""

    def __init__(self, fleet: Fleet, pool: Pool) -> None:
        self._fleet = fleet
        self._pool = pool
        self._shortest_freeze = max(_SHORTEST_FREEZE, _FROZEN_AFTER * fleet.time_unit)
        self._judge = Judge(fleet.time_unit)
        self._swept = -inf
        self._groups: dict[frozenset[str], list[Engine]] = {}  # by their models, for one sweep

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_EVERY * self._fleet.time_unit)
            self.sweep(time.monotonic())

    def sweep(self, now: float) -> None:
        # A request or a probe that waits for a socket here looks just like one that is ignored.
        is_starved = now - self._pool.last_shortage < self._shortest_freeze
        for engine in self._fleet.engines:
            record = engine.record
            is_in_doubt = record.last_success < self._swept
            if is_starved or (is_in_doubt and sum(each.has_advanced() for each in record.attempts)):
                record.on_progress(now)
        self._swept = now
        self._groups.clear()
        with self._fleet.one_change():
            for engine in self._fleet.engines:
                self._examine(engine, now)
        for engine in self._fleet.engines:
            if engine.record.attempts and self._has_stalled(engine, now):
                for attempt in list(engine.record.attempts):
                    attempt.take_back()

    def _examine(self, engine: Engine, now: float) -> None:
        record, fleet = engine.record, self._fleet
        if engine.state is State.EJECTED and not self._peers(engine):
            fleet.put_on_trial(engine)  # a doubtful engine is better than none
        elif engine.state is State.ON_TRIAL:
            if (faults := record.faults or record.silences) and self._peers(engine):
                fleet.eject(engine, faults[-1].symptom)
        elif engine.state is State.UP and self._is_frozen(engine, now):
            for rank in fleet.servers[engine.location.name]:
                fleet.mark_down(rank, PROBE_TIMED_OUT)
        elif engine.state is State.UP and self._judge.suspects(record, now):
            peers = [peer.record for peer in self._peers(engine)]
            if (symptom := self._judge.verdict(record, peers, now)) and self._can_spare(engine):
                fleet.eject(engine, symptom)

    def _is_frozen(self, engine: Engine, now: float) -> bool:
        """Whether it answers neither its probe nor its requests, while a peer answers probes."""
        least = self._shortest_freeze
        if now - engine.probed_at < least:
            return False
        heard = max(rank.record.last_heard for rank in self._fleet.servers[engine.location.name])
        silence = min(now - heard, engine.record.oldest_wait(now))
        peers = self._peers(engine)
        if silence < least or all(now - peer.probed_at > least / 2 for peer in peers):
            return False
        return silence > self._judge.patience(_FROZEN_AFTER, [p.record for p in peers], now)

    def _has_stalled(self, engine: Engine, now: float) -> bool:
        """Whether an engine that is out of service has also stopped work on what it still has."""
        if engine.state not in (State.DOWN, State.EJECTED):
            return False
        heard = engine.record.last_heard
        if engine.trouble in (PROBE_TIMED_OUT, Symptom.SILENCE) and heard < engine.since:
            return True
        peers = [peer.record for peer in self._peers(engine)]
        return now - max(heard, engine.since) > self._judge.patience(_STALLED_AFTER, peers, now)

    def _can_spare(self, engine: Engine) -> bool:
        group = self._group(engine)
        out = 1 + sum(each.state in (State.EJECTED, State.ON_TRIAL) for each in group)
        return out <= _MOST_EJECTED * (out + len(self._peers(engine)))

    def _peers(self, engine: Engine) -> list[Engine]:
        return [each for each in self._group(engine) if each is not engine and each.healthy]

    def _group(self, engine: Engine) -> list[Engine]:
        """The engines that share a model with it, or that name none, as it does."""
        models = _models(engine)
        if models not in self._groups:
            listed = ((each, _models(each)) for each in self._fleet.engines)
            self._groups[models] = [e for e, its in listed if its == models or its & models]
        return self._groups[models]


def _models(engine: Engine) -> frozenset[str]:
    return frozenset(engine.listing.cards if engine.listing else ())
