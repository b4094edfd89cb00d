"""Faults that `/health` does not show, met by a router with default settings on a virtual clock."""

import asyncio
from functools import partial
from itertools import count

import pytest

from limpet.router.media.hints import session_key
from limpet.router.placement.rendezvous import rank
from tests.bodies import chat, data_url, image
from tests.router.faults import until_nothing_is_held
from tests.router.sicknesses import (
    SICKNESSES,
    after_tokens,
    ejections,
    hang,
    refusal,
    stop_answering_health_checks,
)
from tests.router.timed import on_virtual_clock


@pytest.mark.parametrize("sickness", SICKNESSES)
@on_virtual_clock
async def test_a_sick_engine_is_ejected_tried_at_no_cost_and_let_back(rig, sickness):
    sick = (await rig.start(4)).engines[0]
    sick.work = SICKNESSES[sickness](sick)
    # Five clients must give up on such a hang, and an engine that has a request gets few others.
    settled = 170 if sickness == "a hang that spares probes" else 30
    results = await rig.arrivals(2, settled + 40, seconds=1, stream=True, patience=30)
    assert [each for each in results if each.sent > settled and not each.is_whole] == []
    assert rig.seen[0].trouble
    assert ejections(rig)[1:] == [0, 0, 0]

    sick.work = sick.generate
    assert all(each.is_whole for each in await rig.arrivals(0.5, 90, seconds=1, stream=True))
    assert (rig.seen[0].state, rig.seen[0].trouble) == ("up", "")
    await until_nothing_is_held(rig)


@pytest.mark.parametrize("sickness", ["only comments", "a hang", "404", "500"])
@on_virtual_clock
async def test_a_patient_client_never_notices_a_fault_before_any_output(rig, sickness):
    sick = (await rig.start(2)).engines[0]
    sick.work = SICKNESSES[sickness](sick)
    results = await rig.arrivals(2, 20, seconds=1, stream=True)
    assert all(each.is_whole and each.seconds < 90 for each in results)
    assert sick.received


@pytest.mark.parametrize("has_metrics", [True, False])
@pytest.mark.parametrize("is_streamed", [True, False])
@on_virtual_clock
async def test_a_lone_request_moves_on_from_a_hung_engine(rig, is_streamed, has_metrics):
    await rig.start(2)
    home, other = rig.ranking(image(1))
    home.work = hang
    if not has_metrics:
        home.report = other.report = lambda: ""
        await asyncio.sleep(6)
    result = await rig.ask(image(1), stream=is_streamed)
    assert (result.is_whole, len(other.received)) == (True, 1)
    assert result.seconds < 90


@on_virtual_clock
async def test_a_stream_that_freezes_ends_with_an_error_after_five_minutes(rig):
    await rig.start(2)
    home, _ = rig.ranking(image(1))

    async def freeze(_):
        home.work = hang
        await hang()

    home.work = after_tokens(5, freeze)(home)
    result = await rig.ask(image(1), stream=True)
    assert (result.is_whole, 300 <= result.seconds < 310) == (False, True)
    assert await rig.metric("limpet_requests_total", status="504") == 1


@on_virtual_clock
async def test_a_sleeping_engine_is_sent_nothing_and_strands_nothing(rig):
    sleeper, other = (await rig.start(2)).engines
    sleeper.awake.clear()
    before_it_was_read = await rig.arrivals(4, 6, seconds=1)
    assert all(each.is_whole and each.seconds < 7 for each in before_it_was_read)
    assert (rig.seen[0].state, rig.seen[0].ejections) == ("asleep", 0)
    sleeper.received.clear()
    assert {each.engine for each in await rig.arrivals(2, 30)} == {other.name}
    assert not sleeper.received

    sleeper.awake.set()
    await asyncio.sleep(1)
    assert {each.engine for each in await rig.arrivals(10, 3)} == {sleeper.name, other.name}


@on_virtual_clock
async def test_requests_outwait_a_fleet_that_is_all_asleep(rig):
    await rig.start(2, queue_timeout=10)
    for engine in rig.engines:
        engine.awake.clear()
    early = rig.ask_soon()
    await asyncio.sleep(10)
    late = rig.ask_soon()
    await asyncio.sleep(100)
    assert (await rig.client.get("/ready")).status == 200
    assert (await rig.post(chat(), path="/tokenize")).status == 200
    rig.engines[0].awake.set()
    results = await asyncio.gather(early, late)
    assert all(each.is_whole and each.sent + each.seconds < 113 for each in results)


@on_virtual_clock
async def test_an_engine_that_fails_its_one_popular_image_and_a_probe_is_ejected(rig):
    await rig.start(2)
    home, other = rig.ranking(image(1))
    home.work = SICKNESSES["an error after a token"](home)
    others = rig.arrivals(1, 30, content=next(rig.images_at_home_on(other)), stream=True)
    results, _ = await asyncio.gather(rig.arrivals(1, 30, content=image(1), stream=True), others)
    assert all(each.is_whole for each in results if each.sent > 15)


@on_virtual_clock
async def test_at_most_half_of_a_fleet_is_ejected(rig):
    for engine in (await rig.start(3)).engines[:2]:
        engine.work = refusal(500)
        await rig.arrivals(3, 20)
    assert rig.seen[0].ejections > 1
    assert ejections(rig)[1:] == [0, 0]


@on_virtual_clock
async def test_an_ejected_engine_serves_when_no_other_can(rig):
    sick, other = (await rig.start(2)).engines
    sick.work = refusal(500)
    await rig.arrivals(3, 40)
    assert rig.seen[0].state != "up"
    sick.work = sick.generate
    other.kill()
    result = await rig.ask()
    assert (result.is_whole, result.engine, result.seconds < 2) == (True, sick.name, True)


@pytest.mark.parametrize(
    ("message", "after"),
    [("Request running timeout reached.", 5), ("Using priority is disabled", 0), ("Too slow", 5)],
)
@pytest.mark.parametrize("engines", [1, 2])
@on_virtual_clock
async def test_a_503_that_a_request_earned_is_its_answer(rig, engines, message, after):
    for engine in (await rig.start(engines)).engines:
        engine.work = refusal(503, message, after)
    assert (await rig.ask()).status == 503
    assert [len(engine.received) for engine in rig.engines] == [1] * engines


@pytest.mark.parametrize(
    "busy",
    [refusal(429, after=5), refusal(503), refusal(503, "Request waiting timeout reached.", 5)],
)
@on_virtual_clock
async def test_a_request_outwaits_an_engine_that_has_no_room(rig, busy):
    [engine] = (await rig.start(1)).engines
    engine.work, result = busy, rig.ask_soon()
    await asyncio.sleep(60)
    engine.work = engine.generate
    assert (await result).is_whole


@pytest.mark.parametrize(("fields", "tries"), [({}, 2), ({"model": "an alias"}, 1)])
@on_virtual_clock
async def test_a_404_is_tried_elsewhere_once_if_the_engine_lists_the_model(rig, fields, tries):
    for engine in (await rig.start(3)).engines:
        engine.work = refusal(404)
    assert (await rig.ask(**fields)).status == 404
    assert sum(len(engine.received) for engine in rig.engines) == tries


def session_at_home_on(rig, engine):
    sessions = map(str, count())
    return next(s for s in sessions if rank(session_key(s, None), rig.engines)[0] is engine)


@pytest.mark.parametrize(("fault", "within"), [("frozen", 10), ("stopped", 20)])
@on_virtual_clock
async def test_requests_move_on_from_an_engine_that_is_down_and_silent(rig, fault, within):
    await rig.start(2)
    victim, other = rig.ranking(image(1))
    victim.hold()
    turn = {
        "role": "user",
        "content": [{"type": "input_image", "image_url": data_url(image(1))}],
    }
    background = rig.post_soon({"input": [turn], "background": True}, path="/v1/responses")
    await asyncio.sleep(0.1)
    stuck = rig.ask_soon(image(1), headers={"x-session-id": session_at_home_on(rig, victim)})
    await asyncio.sleep(0.1)
    assert victim.open_requests == 2
    if fault == "frozen":
        stop_answering_health_checks(victim)
    else:
        victim.health = 503
    result = await stuck
    assert (result.engine, result.seconds < within) == (other.name, True)
    assert await rig.metric("limpet_retries_total", cause="silent") == 1
    assert not background.done()


@on_virtual_clock
async def test_an_engine_that_fails_at_once_is_ejected_however_long_its_peers_answers_take(rig):
    sick, _ = (await rig.start(2)).engines
    sick.work = refusal(500)
    await rig.arrivals(4, 25, seconds=20)
    assert ejections(rig)[0] > 0


@on_virtual_clock
async def test_a_stream_from_before_an_ejection_does_not_bring_the_engine_back(rig):
    sick, _ = (await rig.start(2)).engines
    for engine in rig.engines:  # Both are busy, or new requests would avoid the sick one.
        engine.work = partial(engine.generate, tokens=800)
        rig.ask_soon(next(rig.images_at_home_on(engine)), seconds=1, stream=True)
        await asyncio.sleep(0.1)
        engine.work = engine.generate
    await asyncio.sleep(1)
    sick.work = SICKNESSES["an error after a token"](sick)
    results = await rig.arrivals(3, 60, stream=True)
    assert all(each.is_whole for each in results if each.sent > 15)
