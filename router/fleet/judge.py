"""Tells a sick engine from bad luck, by comparing it with its peers. No I/O and no clock.

Each failure is given the chance that a request would have done as badly on the peers. An engine is
an outlier when its latest failures, taken together, had less than one chance in a million. Whatever
fails requests everywhere, such as impatient clients or bad input, raises those chances.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from math import comb
from statistics import median_low

from .track_record import FAILED, NEVER_ANSWERED, Fault, Symptom, TrackRecord

_UNLIKELY = 1e-6
_LEAST_CHANCE = 0.005  # of one failure, so that it takes at least three
_FEWEST_FAULTS, _LEAST_SHARE = 3, 1 / 4
_ENOUGH_OUTCOMES, _ENOUGH_PEERS = 256, 64  # so that a verdict costs no more in a large fleet
_TYPICAL_OF = 16  # peers
# In the judge's units of time.
_SHORTEST_HANG = 5  # one long prefill may stall a healthy engine for less
_OVERDUE, _MEMORY = 30, 300

_Outcome = tuple[float, float, Hashable]


class Judge:
    """Says what is wrong with an engine, given the records of its peers that are up.

    `unit` is a second, unless the whole router is sped up.
    """

    def __init__(self, unit: float = 1.0) -> None:
        self._unit = unit

    def suspects(self, record: TrackRecord, now: float) -> bool:
        """A quick look, without the peers. If it is False, there will be no verdict."""
        record.forget_before(now - _MEMORY * self._unit)
        return _fails_often(record) or self._seems_hung(record) or self._seems_stuck(record, now)

    def verdict(
        self, record: TrackRecord, peers: Sequence[TrackRecord], now: float
    ) -> Symptom | None:
        if _fails_often(record) and _is_outlier(record, record.faults, peers):
            return record.faults[-1].symptom
        if self._seems_hung(record) and _is_outlier(record, record.silences, peers):
            return Symptom.SILENCE
        if self._seems_stuck(record, now):  # its clients are patient, so nothing has failed yet
            due = now - self.patience(_OVERDUE, peers, now)
            overdue = [
                Fault(Symptom.SILENCE, each.sent, now, each.key, record.count)
                for each in record.attempts
                if record.last_heard < each.sent < due
            ]
            if overdue and _is_outlier(record, overdue, peers):
                return Symptom.SILENCE
        return None

    def patience(self, units: float, peers: Sequence[TrackRecord], now: float) -> float:
        """That many units of time, beyond twice the longest wait on a typical peer."""
        used = (peer for peer in peers if peer.outcomes or peer.attempts)
        waits = [peer.longest_wait(now) for peer in islice(used, _TYPICAL_OF)]
        return units * self._unit + 2 * median_low(waits or [0])

    def _seems_hung(self, record: TrackRecord) -> bool:
        if len(record.silences) < _FEWEST_FAULTS:
            return False
        return record.silences[-1].ended - record.silent_since >= _SHORTEST_HANG * self._unit

    def _seems_stuck(self, record: TrackRecord, now: float) -> bool:
        if len(record.attempts) < _FEWEST_FAULTS:
            return False
        return now - max(record.last_heard, next(iter(record.attempts)).sent) > (
            _OVERDUE * self._unit
        )


def _fails_often(record: TrackRecord) -> bool:
    """Requests that all failed together, as when a link drops, are one event and not a habit."""
    if not record.faults or record.faults[-1].sent < record.faulty_since:
        return False
    return any(
        failed >= max(_FEWEST_FAULTS, _LEAST_SHARE * (record.count - fault.number + 1))
        for failed, fault in enumerate(reversed(record.faults), 1)
    )


def _is_outlier(record: TrackRecord, faults: Sequence[Fault], peers: Sequence[TrackRecord]) -> bool:
    if not any(peer.last_success > faults[-1].sent for peer in peers):
        return False  # they may all have the same trouble
    theirs = _sample(peers)
    # The peers' latest outcomes count apart, since the traffic may have just changed.
    usual, lately = _waits(theirs), _waits(each for each in theirs if each[0] >= faults[0].sent)
    sound_keys = {key for _, wait, key in theirs if wait < NEVER_ANSWERED}
    own: list[float] = []
    if faults[-1].symptom is Symptom.SILENCE:  # it may always have been slower than they are
        own = _waits(each for each in record.outcomes if each[0] <= record.last_heard)
    else:
        sound_keys.update(key for _, wait, key in record.outcomes if wait < NEVER_ANSWERED)

    chance, failed, repeats, keys = 1.0, 0, 0, set[Hashable]()
    for fault in reversed(faults):
        is_proven = fault.symptom is Symptom.ERROR  # another engine served the very same request
        if not (is_proven or fault.key is None or fault.key in sound_keys) and fault.key in keys:
            repeats += 1  # one bad image always goes to the same engine, so it counts once
            continue
        keys.add(fault.key)
        wait = fault.ended - fault.sent if fault.symptom is Symptom.SILENCE else FAILED
        doubt = 0 if is_proven else 1  # a few good outcomes do not show that failures are rare
        chance *= max(
            _LEAST_CHANCE, _share(usual, wait, doubt), _share(lately, wait), _share(own, wait)
        )
        failed += 1
        tried = max(failed, record.count - fault.number + 1 - repeats)
        if failed >= _LEAST_SHARE * tried and chance * comb(tried - 1, failed - 1) < _UNLIKELY:
            return True
    return False


def _sample(peers: Sequence[TrackRecord]) -> list[_Outcome]:
    """The latest outcomes of each. From many peers, a few apiece show a change soonest."""
    used = list(islice((peer for peer in peers if peer.outcomes), _ENOUGH_PEERS))
    apiece = _ENOUGH_OUTCOMES // max(1, len(used))
    return [outcome for peer in used for outcome in islice(reversed(peer.outcomes), apiece)]


def _waits(outcomes: Iterable[_Outcome]) -> list[float]:
    return sorted(wait for _, wait, _ in outcomes)


def _share(waits: Sequence[float], wait: float, doubt: int = 0) -> float:
    """Of these sorted waits, those at least as long. `doubt` adds that many of each kind."""
    as_long = len(waits) - bisect_left(waits, wait)
    return (as_long + doubt) / max(1, len(waits) + 2 * doubt)
