"""Seeded traffic on simulated engines: the judge ejects the sick one, and never a healthy one."""

from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random

import pytest

from limpet.router.fleet.judge import Judge
from limpet.router.fleet.track_record import Symptom, TrackRecord
from limpet.router.placement.gauges import Gauges

ONSET = 60
FLEETS = [(2, 2), (4, 2), (4, 20), (4, 100), (200, 200)]  # engines, and requests a second


@dataclass(eq=False)
class Request:
    sent: float
    key: int
    engine: int
    chance: float
    usual: float  # its wait on a healthy engine
    is_answered: bool = False


def verdicts(fate, engines, rate, *, patience=2, seconds=60, seed=0):
    """Yields each verdict's time after the onset. From then on `fate` gives a wait or a symptom."""
    random, judge, order = Random(seed), Judge(), count()
    records, ends, now, sweep = [TrackRecord() for _ in range(engines)], [], 0, 0
    while (now := now + random.expovariate(rate)) < ONSET + seconds:
        while ends and ends[0][0] < now:
            ended, _, request, result = heappop(ends)
            record = records[request.engine]
            del record.attempts[request]
            if isinstance(result, Symptom):
                record.on_fault(result, request.sent, ended, request.key)
            else:
                record.on_success(ended, result, request.key)
        if now > sweep:
            sweep = now + 0.5
            for number, record in enumerate(records):
                if judge.suspects(record, now):
                    peers = [each for each in records if each is not record]
                    if symptom := judge.verdict(record, peers, now):
                        yield now - ONSET, number, symptom
        usual = 0.2 * random.lognormvariate(0, 0.5)
        request = Request(now, next(order), random.randrange(engines), random.random(), usual)
        result = (now > ONSET and fate(request)) or usual
        lasts = 0.05 if isinstance(result, Symptom) else min(result, patience)
        records[request.engine].attempts[request] = None
        result = Symptom.SILENCE if lasts == patience else result
        heappush(ends, (now + lasts, next(order), request, result))


def one_key(result):
    def fate(request):
        if request.chance < 0.5:
            request.key, request.engine = -1, 0
            return result
        return None

    return fate


HARMLESS = {
    "impatient clients": lambda request: request.chance < 0.3 and inf,
    "a few impatient clients": lambda request: request.chance < 0.03 and inf,
    "a slow model": lambda request: 10 * request.usual,
    "a slower engine": lambda request: request.engine == 0 and 4 * request.usual,
    "a flaky fleet": lambda request: request.chance < 0.2 and Symptom.CUT,
    "a fleet that hangs": lambda request: inf,
    "a fleet that cuts": lambda request: Symptom.CUT,
    "a bad image": one_key(Symptom.CUT),
    "a slow hot key": one_key(inf),
}


@pytest.mark.parametrize(("engines", "rate"), FLEETS)
@pytest.mark.parametrize("name", HARMLESS)
def test_a_healthy_fleet_is_left_alone(name, engines, rate):
    assert not list(verdicts(HARMLESS[name], engines, rate, seconds=2000 / rate))


@pytest.mark.parametrize(("engines", "rate"), FLEETS)
@pytest.mark.parametrize(
    ("result", "patience", "symptom", "within"),
    [
        (inf, 2, Symptom.SILENCE, 15),
        (inf, 600, Symptom.SILENCE, 45),
        (Symptom.CUT, 2, Symptom.CUT, 6),
        (Symptom.ERROR, 2, Symptom.ERROR, 6),
    ],
)
def test_a_sick_engine_is_found(result, patience, symptom, within, engines, rate):
    found = verdicts(lambda r: r.engine == 0 and result, engines, rate, patience=patience)
    after, *verdict = next(found)
    assert verdict == [0, symptom]
    assert 0 < after < within + 5 * engines / rate  # it must first be sent a few requests


def test_an_engine_that_cuts_half_of_its_replies_is_found():
    found = verdicts(lambda r: r.engine == 0 and r.chance < 0.5 and Symptom.CUT, 4, 20)
    assert next(found)[1:] == (0, Symptom.CUT)


def test_a_hung_engine_is_found_among_impatient_clients():
    found = verdicts(lambda r: (r.engine == 0 or r.chance < 0.3) and inf, 4, 20)
    after, engine, _ = next(found)
    assert (after < 15, engine) == (True, 0)


def test_a_lone_engine_is_never_an_outlier():
    assert not list(verdicts(lambda request: Symptom.CUT, 1, 20))


def test_a_few_long_requests_are_not_a_hang():
    assert not list(verdicts(lambda r: r.chance < 0.05 and 200, 4, 2, patience=600, seconds=1000))


def test_streams_that_are_all_cut_at_once_are_one_event():
    record, peer = TrackRecord(), TrackRecord()
    for key in range(30):
        peer.on_success(11, 0.1)
        record.on_fault(Symptom.CUT, 9, 10, key)
    assert Judge().verdict(record, [peer], 12) is None


@pytest.mark.parametrize(
    ("running", "usage", "heard"), [(3, 0.2, 2), (3, 0.1, -inf), (4, 0.2, -inf)]
)
def test_kv_memory_that_grows_under_the_same_requests_is_a_sign_of_life(running, usage, heard):
    record = TrackRecord()
    record.on_gauges(1, Gauges(3, 0, 0.1))
    record.on_gauges(2, Gauges(running, 0, usage))
    assert record.last_heard == heard
