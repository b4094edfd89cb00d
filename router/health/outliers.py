"""The rules by which an engine is ejected, and by which its requests move on.

Times are in the fleet's units: seconds, unless the whole router is sped up.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from math import inf
from statistics import median_low

from ..fleet.engine import Engine, State
from ..fleet.fleet import HEALTH_CHECK_TIMED_OUT, Fleet
from ..fleet.listing import Listing
from ..placement.policy import Gauges
from ..upstream.errors import Symptom
from .record import Attempt, EngineRecord, Failure

_FAILURES = 5  # of its last ten requests
_STALLED_STREAMS = 3  # and at least half of its streams
# An engine has had work to do and shown none for this long: read its counters, send it a probe,
# eject it, and hedge its requests. The last comes late, since it may do their work twice.
_READ_AFTER, _PROBE_AFTER, _EJECT_AFTER, _HEDGE_AFTER = 2, 5, 10, 60
# One long step looks just like a hang, so only after this long is any work thrown away.
GIVE_UP_AFTER = 300
_LONE_PROBE_AFTER = 20  # with no peer to turn to, a probe only informs the status
_FROZEN_AFTER, _DOWN_HEDGE_AFTER = 4, 15  # one that is down may be draining, and so still at work
_LONGEST_TIMEOUT = 80
_FIRST_EJECTION, _LONGEST_EJECTION, _FORGIVEN_AFTER = 5, 60, 120
_SHORTEST_UNIT = 0.1  # seconds, since a busy host delays any process by nearly as much


class OutlierDetector:
    """Owns each engine's `EngineRecord`. It acts at each `sweep`, so that a request only leaves notes."""

    def __init__(self, fleet: Fleet, ask_for_reading: Callable[[Engine, float], None]) -> None:
        # Sends a short request of the router's own, unless one is on its way.
        self.probe: Callable[[Engine], object] = lambda _: None
        self.records: defaultdict[Engine, EngineRecord] = defaultdict(EngineRecord)
        self.unit = max(_SHORTEST_UNIT, fleet.time_unit)
        self.fleet, self._ask_for_reading = fleet, ask_for_reading
        self._groups: dict[Listing | None, list[Engine]] = {}  # for one sweep

    def on_gauges(self, engine: Engine, gauges: Gauges | None, now: float) -> None:
        record = self.records[engine]
        # A probe raises the counters too, and that gives no client anything.
        if record.on_gauges(now, gauges) and record.probe_ended < record.read_at - self.unit:
            record.progressed = now
        record.read_at = now
        is_asleep = gauges.is_asleep if gauges else None
        if is_asleep or engine.state is State.ASLEEP:  # so that it gets work as soon as it wakes
            self._ask_for_reading(engine, self.unit / 2)
        self.fleet.set_asleep(engine, is_asleep)

    def on_departure(self, engine: Engine, attempt: Attempt, key: Hashable, now: float) -> None:
        """A client that leaves may have had enough, or may have tired of a silence."""
        record, lately = self.records[engine], now - _READ_AFTER * self.unit
        record.watch(attempt, progress := record.attempts[attempt], now)
        if progress.output and progress.since > lately:
            record.on_success(attempt, now)
        elif progress.output or record.served < attempt.sent <= now - self.unit:
            symptom = Symptom.STALLS if progress.output else Symptom.TIMEOUTS
            record.on_failure(Failure(symptom, attempt.sent, now, key))

    def on_probe_start(self, engine: Engine) -> None:
        self.records[engine].probe_ended = inf

    def on_probe_end(
        self, engine: Engine, status: int, symptom: Symptom | None, now: float
    ) -> None:
        record = self.records[engine]
        record.probe_ended = now
        if symptom is Symptom.SILENCE:
            return
        if status == 200 and not symptom:
            record.on_work(now)
        # An API server may refuse a probe without asking its model, as one for embeddings does.
        elif status in (429, 503) or not record.has_counter:
            record.on_reply(now)
        record.failed_probe = None if status == 404 else symptom
        if not record.failed_probe and len(record.failures) >= _FAILURES:
            record.forgive_doubtful()

    def on_trial_end(self, engine: Engine, symptom: Symptom | None, now: float) -> None:
        if engine.state is State.ON_TRIAL:
            self.eject(engine, symptom, now) if symptom else self._readmit(engine, now)

    def eject(self, engine: Engine, symptom: Symptom, now: float) -> None:
        """Until its trial, which is twice as far off with each relapse."""
        record = self.records[engine]
        is_relapse = now < record.ejected_until + _FORGIVEN_AFTER * self.unit
        pause = max(_FIRST_EJECTION * self.unit, 2 * record.ejected_for * is_relapse)
        record.ejected_for = min(pause, _LONGEST_EJECTION * self.unit)
        record.ejected_until = now + record.ejected_for
        record.clear(now)
        self.fleet.eject(engine, symptom)

    def may_be_writing(self, engine: Engine) -> bool:
        """Whether a long answer that is not streamed could explain its silence."""
        record = self.records[engine]
        return not (record.has_counter or all(attempt.is_streamed for attempt in record.attempts))

    def sweep(self, now: float, *, is_held_up: bool) -> None:
        """`is_held_up` means that the router itself keeps requests from the engines."""
        self._groups.clear()
        for engine in self.records.keys() - {*self.fleet.engines, *self.fleet.leaving}:
            del self.records[engine]
        for engine, record in self.records.items():
            for attempt, progress in record.attempts.items():
                record.watch(attempt, progress, now)
                if engine.is_paused:  # its requests are meant to stand still
                    progress.since = now
                if engine.is_frozen and engine.state is not State.DOWN:
                    attempt.restart_timeout()
            if is_held_up or engine.is_paused:
                record.on_reply(now)
        with self.fleet.one_change():
            for engine in self.fleet.engines:
                if not engine.is_paused:
                    self._examine(engine, now)
        for engine, record in self.records.items():
            if record.attempts and engine.state is not State.LEAVING and not engine.is_paused:
                self._rescue_from(engine, now)

    def _examine(self, engine: Engine, now: float) -> None:
        record, state = self.records[engine], engine.state
        if state not in (State.UP, State.EJECTED, State.ON_TRIAL):
            record.clear(now)
            record.silent_since = record.silent_since if record.attempts else inf
            return
        if (silence := now - record.silent_since) >= _READ_AFTER * self.unit:
            self._settle_doubt(engine, silence, now)
        if state is State.UP:
            if self._is_frozen(engine, now):
                for rank in self.fleet.servers[engine.location.name]:
                    self.fleet.mark_down(rank, HEALTH_CHECK_TIMED_OUT)
            elif (symptom := self._diagnose(engine, now)) and self._is_outlier(engine, now):
                self.eject(engine, symptom, now)
        elif engine.trouble == Symptom.SILENCE and record.worked > record.cleared:
            self._readmit(engine, now)
        elif record.served > record.cleared and state is State.ON_TRIAL and not record.failures:
            self._readmit(engine, now)  # by a client's request, which no other engine could take
        elif state is State.EJECTED and (now >= record.ejected_until or not self._peers(engine)):
            record.clear(now)
            self.fleet.put_on_trial(engine)  # a doubtful engine is better than none

    def _settle_doubt(self, engine: Engine, silence: float, now: float) -> None:
        self._ask_for_reading(engine, _READ_AFTER * self.unit)
        # llama.cpp has few seats, often one, so a probe would only wait behind the answer.
        if engine.kind == "llama.cpp" and self.may_be_writing(engine):
            return
        if silence >= self.unit * (_PROBE_AFTER if self._peers(engine) else _LONE_PROBE_AFTER):
            record = self.records[engine]
            record.probed = min(record.probed, now)
            self.probe(engine)

    def _diagnose(self, engine: Engine, now: float) -> Symptom | None:
        record = self.records[engine]
        after = _HEDGE_AFTER if self.may_be_writing(engine) else _EJECT_AFTER
        if now - record.probed >= self._timeout(record, after - _PROBE_AFTER):
            return Symptom.SILENCE
        if record.failed_probe:
            return record.failed_probe
        # A healthy engine may pause streams too, when it preempts them or holds back a tool call.
        if self._stalls(record, now, _EJECT_AFTER):
            is_long = self._stalls(record, now, _HEDGE_AFTER)
            if is_long and now - record.finished >= _HEDGE_AFTER * self.unit:
                return Symptom.STALLS
            if now - record.probe_ended >= _EJECT_AFTER * self.unit:
                self.probe(engine)
        failures = record.failures
        # Requests that all failed together, as when a link drops, are one event and not a habit.
        if len(failures) < _FAILURES or failures[-1].sent < failures[0].ended:
            return None
        if not any(self.records[peer].served > failures[0].ended for peer in self._peers(engine)):
            return None
        # One bad image always goes to the same engine, so only a probe can tell which is at fault.
        if len({each.key or each for each in failures}) < _FAILURES:
            self.probe(engine)
            return None
        return failures[-1].symptom

    def _stalls(self, record: EngineRecord, now: float, units: float) -> bool:
        due = now - self._timeout(record, units)
        begun = [progress.since for progress in record.attempts.values() if progress.output]
        stalled = sum(record.cleared < since <= due for since in begun)
        # If none has advanced since, that is silence, which one long prompt can explain.
        return stalled >= max(_STALLED_STREAMS, len(begun) / 2) and record.served > due

    def _is_outlier(self, engine: Engine, now: float) -> bool:
        """Whether most of its peers are well, and at least half of the group would stay."""
        group, peers = self._group(engine), self._peers(engine)
        out = 1 + sum(each.state in (State.EJECTED, State.ON_TRIAL) for each in group)
        return out <= len(peers) <= 2 * sum(self._is_well(peer, now) for peer in peers)

    def _is_well(self, engine: Engine, now: float) -> bool:
        record = self.records[engine]
        is_in_doubt = now - record.probed >= self.unit or self._stalls(record, now, _EJECT_AFTER)
        return len(record.failures) <= 1 and not (is_in_doubt or record.failed_probe)

    def _is_frozen(self, engine: Engine, now: float) -> bool:
        """Whether it answers neither its health check nor its requests, while a peer does."""
        least = max(_FROZEN_AFTER * self.unit, 1)
        ranks = [self.records[rank] for rank in self.fleet.servers[engine.location.name]]
        silence = now - max(self.records[engine].silent_since, *(rank.worked for rank in ranks))
        if min(silence, now - engine.check_sent_at) < least:
            return False
        peers = [peer for peer in self._peers(engine) if now - peer.check_sent_at < least / 2]
        # Where requests take long, a busy API server is likelier, and more work is at stake.
        waits = [now - next((a.sent for a in self.records[p].attempts), now) for p in peers]
        return bool(peers) and silence >= least + 2 * median_low(waits)

    def _rescue_from(self, engine: Engine, now: float) -> None:
        record, state = self.records[engine], engine.state
        if state is State.DOWN:
            after = 0 if engine.trouble == HEALTH_CHECK_TIMED_OUT else _DOWN_HEDGE_AFTER
            is_hung = now - max(record.worked, engine.since) >= after * self.unit
        else:
            is_hung = now - record.probed >= self._timeout(record, _HEDGE_AFTER - _PROBE_AFTER)
            is_hung = is_hung and any(self._is_well(peer, now) for peer in self._peers(engine))
        is_out = state in (State.DOWN, State.EJECTED, State.ON_TRIAL)
        long_ago = now - GIVE_UP_AFTER * self.unit
        for attempt, progress in list(record.attempts.items()):
            if progress.output:
                if is_out and progress.since <= long_ago:
                    attempt.rescue(is_overdue=True)
            elif state is State.ASLEEP:
                attempt.rescue(is_overdue=False)
            elif is_hung:
                attempt.rescue(is_overdue=max(attempt.sent, record.worked) <= long_ago)

    def _readmit(self, engine: Engine, now: float) -> None:
        self.records[engine].clear(now)
        self.fleet.bring_up(engine)

    def _timeout(self, record: EngineRecord, units: float) -> float:
        """Longer for an engine that has been as slow before, such as one on a CPU."""
        return max(units * self.unit, min(2 * record.longest_stall, _LONGEST_TIMEOUT * self.unit))

    def _peers(self, engine: Engine) -> list[Engine]:
        return [each for each in self._group(engine) if each is not engine and each.healthy]

    def _group(self, engine: Engine) -> list[Engine]:
        """The engines that share a model with it, or that name none, as it does."""
        if (listing := engine.listing) not in self._groups:
            models, engines = _models(listing), self.fleet.engines
            others = {each: _models(each) for each in {each.listing for each in engines}}
            akin = {each for each, its in others.items() if its == models or its & models}
            self._groups[listing] = [each for each in engines if each.listing in akin]
        return self._groups[listing]


def _models(listing: Listing | None) -> frozenset[str]:
    return frozenset(listing.models if listing else ())
