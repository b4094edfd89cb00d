"""Ejects the engines that pass their health checks and still fail requests.

An engine that is up is ejected if it has one of these symptoms:

1. Silence. It has had requests and shown no work for 10 s, in spite of a probe sent after 5 s. It
   gets a minute if it could be writing a long answer unseen, and longer if it has been slow before.
2. A failed probe.
3. Stalls. Half of its streams, and at least three, have stood still for a minute, and it has
   finished no request in that time.
4. Failures. It has failed 5 of its last 10 requests, not all at once, while a peer served.

It must also be an outlier: at least half of its healthy peers are well, and after the ejection at
least as many engines are healthy as are ejected. A fault that all share is not one engine's.

An ejected engine keeps its requests. After a while it is put on trial (see `trials.py`), and one
that was only silent comes back as soon as it shows work.

Times here are in seconds, unless the whole router is sped up. Callers say what time it is.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from math import inf
from statistics import median_low

from ..fleet.catalog import Catalog
from ..fleet.engine import Engine, State
from ..fleet.fleet import HEALTH_CHECK_TIMED_OUT, Fleet
from ..placement.policy import Gauges
from ..upstream.errors import Symptom
from .record import EngineRecord, Failure, OpenAttempt

_FAILURES_TO_EJECT = 5
_FEWEST_STALLED_STREAMS = 3

# What happens as an engine's silence grows.
_READ_AFTER = 2  # Its counters are read more often.
_PROBE_AFTER = 5
_EJECT_AFTER = 10
_EJECT_UNSEEN_AFTER = 60  # for an engine that could be writing an answer that nothing shows
_LONE_PROBE_AFTER = 20  # With no peer to turn to, a probe only informs the status.
_HEDGE_AFTER = 60  # This comes late, since a hedge may do a request's work twice.
GIVE_UP_AFTER = 300  # One long step looks just like a hang, so only now is work thrown away.

_UNRESPONSIVE_AFTER = 4  # for an engine that does not even answer its health check
_DOWN_HEDGE_AFTER = 15  # One that fails its health check may be draining, and so still at work.
_STALL_EJECTS_AFTER = 60
_LONGEST_ALLOWANCE = 80  # for an engine that has been slow before
_FIRST_EJECTION = 5
_LONGEST_EJECTION = 60
_RELAPSE_WITHIN = 120
_SHORTEST_UNIT = 0.1  # real seconds, since a busy host delays any process by nearly as much

_OUT_FOR_SICKNESS = (State.EJECTED, State.ON_TRIAL)


class OutlierDetector:
    """Owns each engine's record. It acts only in `sweep`, so that a request just leaves notes."""

    def __init__(
        self, fleet: Fleet, catalog: Catalog, ask_for_reading: Callable[[Engine, float], None]
    ) -> None:
        self.fleet = fleet
        self.records = defaultdict[Engine, EngineRecord](EngineRecord)
        self.unit = max(_SHORTEST_UNIT, fleet.time_unit)  # the length of a second here
        self._catalog = catalog
        self._ask_for_reading = ask_for_reading
        self._to_probe: list[Engine] = []

    def sweep(self, now: float, *, is_held_up: bool) -> list[Engine]:
        """Applies the rules to every engine, and returns those that should be sent a probe.

        `is_held_up` means that the router itself is keeping requests from the engines.
        """
        self._to_probe = []
        for engine in self.records.keys() - {*self.fleet.engines, *self.fleet.leaving}:
            del self.records[engine]
        for engine, record in self.records.items():
            self._note_progress(engine, record, now)
            if is_held_up or engine.is_paused:
                record.end_silence(now)
        with self.fleet.one_change():
            for engine in self.fleet.engines:
                if not engine.is_paused:
                    self._examine(engine, now)
        for engine, record in self.records.items():
            if record.attempts and engine.state is not State.LEAVING and not engine.is_paused:
                self._rescue_requests(engine, now)
        return self._to_probe

    def on_gauges(self, engine: Engine, gauges: Gauges | None, now: float) -> None:
        self.records[engine].on_gauges(now, gauges, probe_lag=self.unit)
        is_asleep = gauges.is_asleep if gauges else None
        if is_asleep or engine.state is State.ASLEEP:  # so that it gets work as soon as it wakes
            self._ask_for_reading(engine, self.unit / 2)
        self.fleet.set_asleep(engine, is_asleep)

    def on_departure(
        self, engine: Engine, attempt: OpenAttempt, output: int, key: Hashable, now: float
    ) -> None:
        """A client that hangs up may have had enough, or may have tired of a silence."""
        record = self.records[engine]
        progress = record.attempts[attempt]
        record.on_output(progress, output, now)
        if progress.output and progress.since > now - _READ_AFTER * self.unit:
            record.on_success(attempt, now)
        elif progress.output:
            record.on_failure(Failure(Symptom.STALLS, attempt.sent, now, key))
        elif record.served_at < attempt.sent <= now - self.unit:
            # The client waited a while, and the engine served nobody in all that time.
            record.on_failure(Failure(Symptom.TIMEOUTS, attempt.sent, now, key))

    def on_probe_end(
        self, engine: Engine, status: int, symptom: Symptom | None, now: float
    ) -> None:
        record = self.records[engine]
        record.probe_ended_at = now
        if symptom is Symptom.SILENCE:
            return
        if status == 200 and not symptom:
            record.on_work(now)
        # An API server can refuse a probe without asking its model, as one for embeddings does.
        # So a refusal ends a silence only if it says "busy", or if no counter could do so instead.
        elif status in (429, 503) or not record.has_counter:
            record.end_silence(now)
        record.failed_probe = None if status == 404 else symptom  # Not every model can chat.
        if not record.failed_probe and len(record.failures) >= _FAILURES_TO_EJECT:
            record.forgive_doubtful()

    def on_trial_end(self, engine: Engine, symptom: Symptom | None, now: float) -> None:
        if engine.state is State.ON_TRIAL and symptom:
            self.eject(engine, symptom, now)
        elif engine.state is State.ON_TRIAL:
            self._readmit(engine, now)

    def eject(self, engine: Engine, symptom: Symptom, now: float) -> None:
        """Takes the engine out until its trial, which is twice as far off with each relapse."""
        record = self.records[engine]
        seconds = _FIRST_EJECTION * self.unit
        if now < record.ejected_until + _RELAPSE_WITHIN * self.unit:
            seconds = max(seconds, 2 * record.ejected_for)
        record.ejected_for = min(seconds, _LONGEST_EJECTION * self.unit)
        record.ejected_until = now + record.ejected_for
        record.clear(now)
        self.fleet.eject(engine, symptom)

    def _note_progress(self, engine: Engine, record: EngineRecord, now: float) -> None:
        for attempt, progress in record.attempts.items():
            record.on_output(progress, attempt.forwarder.output, now)
            # A pause, or a client that reads slowly, stops a stream through no fault of the engine.
            if engine.is_paused or attempt.forwarder.is_backed_up:
                progress.since = now
            if engine.is_frozen and engine.state is not State.DOWN:
                attempt.forwarder.restart_timeout(attempt.number)

    def _examine(self, engine: Engine, now: float) -> None:
        record = self.records[engine]
        state = engine.state
        if state is not State.UP and state not in _OUT_FOR_SICKNESS:
            record.clear(now)
            if not record.attempts:
                record.silent_since = inf
            return
        if (silence := now - record.silent_since) >= _READ_AFTER * self.unit:
            self._look_for_work(engine, silence, now)

        if state is State.UP:
            if self._is_unresponsive(engine, now):
                for rank in self.fleet.servers[engine.location.name]:
                    self.fleet.mark_down(rank, HEALTH_CHECK_TIMED_OUT)
            elif (symptom := self._diagnose(engine, now)) and self._is_outlier(engine, now):
                self.eject(engine, symptom, now)
        elif engine.trouble == Symptom.SILENCE and record.worked_at > record.cleared_at:
            self._readmit(engine, now)
        elif state is State.ON_TRIAL:
            # With no healthy peer there is no request to copy, so serving a client must do.
            has_served = record.served_at > record.cleared_at and not record.failures
            if has_served and not self._healthy_peers(engine):
                self._readmit(engine, now)
        elif now >= record.ejected_until or not self._healthy_peers(engine):
            record.clear(now)
            self.fleet.put_on_trial(engine)  # With no peer left, a doubtful engine beats none.

    def _look_for_work(self, engine: Engine, silence: float, now: float) -> None:
        """Reads a silent engine's counters and, if they show nothing either, probes it."""
        record = self.records[engine]
        self._ask_for_reading(engine, _READ_AFTER * self.unit)
        # llama.cpp has few seats, often one, so a probe would only wait behind the answer.
        if engine.kind == "llama.cpp" and record.may_be_writing:
            return
        probe_after = _PROBE_AFTER if self._healthy_peers(engine) else _LONE_PROBE_AFTER
        if silence >= probe_after * self.unit:
            record.probed_since = min(record.probed_since, now)
            self._to_probe.append(engine)

    def _diagnose(self, engine: Engine, now: float) -> Symptom | None:
        """Returns the first of the four symptoms that it has. In doubt, it asks for a probe."""
        record = self.records[engine]
        eject_after = _EJECT_UNSEEN_AFTER if record.may_be_writing else _EJECT_AFTER
        if now - record.probed_since >= self._allowance(record, eject_after - _PROBE_AFTER):
            return Symptom.SILENCE
        if record.failed_probe:
            return record.failed_probe

        # A healthy engine pauses streams too, when it preempts them or holds back a tool call.
        if self._has_stalls(record, now, _EJECT_AFTER):
            has_finished_none = now - record.finished_at >= _STALL_EJECTS_AFTER * self.unit
            if has_finished_none and self._has_stalls(record, now, _STALL_EJECTS_AFTER):
                return Symptom.STALLS
            if now - record.probe_ended_at >= _EJECT_AFTER * self.unit:
                self._to_probe.append(engine)

        failures = record.failures
        # Requests that all failed together, as when a link drops, are one event and not a habit.
        if len(failures) < _FAILURES_TO_EJECT or failures[-1].sent < failures[0].ended:
            return None
        peers = (self.records[peer] for peer in self._healthy_peers(engine))
        if not any(peer.served_at > failures[0].ended for peer in peers):
            return None
        # One bad image always goes to the same engine, so only a probe can tell which is at fault.
        # A failure with no key is certainly the engine's, and counts by itself.
        if len({each.key or each for each in failures}) < _FAILURES_TO_EJECT:
            self._to_probe.append(engine)
            return None
        return failures[-1].symptom

    def _has_stalls(self, record: EngineRecord, now: float, seconds: float) -> bool:
        """Whether half of its streams have stood still for this long, while it served others."""
        since = now - self._allowance(record, seconds)
        begun = [progress.since for progress in record.attempts.values() if progress.output]
        stalled = sum(record.cleared_at < each <= since for each in begun)
        # If nothing at all has advanced, that is silence, which one long prompt can explain.
        return stalled >= max(_FEWEST_STALLED_STREAMS, len(begun) / 2) and record.served_at > since

    def _is_outlier(self, engine: Engine, now: float) -> bool:
        peers = self._healthy_peers(engine)
        ejected = sum(each.state in _OUT_FOR_SICKNESS for each in self._catalog.peers_of(engine))
        well = sum(self._is_well(peer, now) for peer in peers)
        return len(peers) >= ejected + 1 and 2 * well >= len(peers)

    def _is_well(self, engine: Engine, now: float) -> bool:
        """Whether it shows not even the beginning of a symptom. One failure is chance."""
        record = self.records[engine]
        if record.failed_probe or len(record.failures) > 1:
            return False
        is_silent = now - record.probed_since >= self.unit
        return not (is_silent or self._has_stalls(record, now, _EJECT_AFTER))

    def _is_unresponsive(self, engine: Engine, now: float) -> bool:
        """Whether it answers neither its health check nor its requests, while a peer does.

        It is then marked as down at once, since the health check's own timeout is far longer.
        """
        least = max(_UNRESPONSIVE_AFTER * self.unit, 1)
        ranks = [self.records[rank] for rank in self.fleet.servers[engine.location.name]]
        silence = now - max(self.records[engine].silent_since, *(rank.worked_at for rank in ranks))
        if min(silence, now - engine.check_sent_at) < least:
            return False
        peers = [e for e in self._healthy_peers(engine) if now - e.check_sent_at < least / 2]
        # Where peers' requests take long, a busy API server is likelier, so wait longer too.
        ages = [now - next((a.sent for a in self.records[e].attempts), now) for e in peers]
        return bool(peers) and silence >= least + 2 * median_low(ages)

    def _rescue_requests(self, engine: Engine, now: float) -> None:
        """Tells each request that is stuck on a silent engine so. The request decides the rest."""
        record = self.records[engine]
        if engine.state is State.DOWN:
            after = 0 if engine.trouble == HEALTH_CHECK_TIMED_OUT else _DOWN_HEDGE_AFTER
            is_hung = now - max(record.worked_at, engine.since) >= after * self.unit
        else:
            allowance = self._allowance(record, _HEDGE_AFTER - _PROBE_AFTER)
            is_hung = now - record.probed_since >= allowance and any(
                self._is_well(peer, now) for peer in self._healthy_peers(engine)
            )
        is_out = engine.state is State.DOWN or engine.state in _OUT_FOR_SICKNESS
        long_ago = now - GIVE_UP_AFTER * self.unit
        for attempt, progress in list(record.attempts.items()):
            if progress.output:
                if is_out and progress.since <= long_ago:
                    attempt.rescue(is_overdue=True)
            elif engine.state is State.ASLEEP:
                attempt.rescue(is_overdue=False)
            elif is_hung:
                attempt.rescue(is_overdue=max(attempt.sent, record.worked_at) <= long_ago)

    def _readmit(self, engine: Engine, now: float) -> None:
        self.records[engine].clear(now)
        self.records[engine].end_silence(now)
        self.fleet.bring_up(engine)

    def _allowance(self, record: EngineRecord, seconds: float) -> float:
        """That time, or longer for an engine that has lately been slow, such as one on a CPU."""
        learned = min(2 * record.longest_stall, _LONGEST_ALLOWANCE * self.unit)
        return max(seconds * self.unit, learned)

    def _healthy_peers(self, engine: Engine) -> list[Engine]:
        peers = self._catalog.peers_of(engine)
        return [each for each in peers if each is not engine and each.healthy]
