"""A long step and a hang look alike, so the router does only what is harmless in both."""

import asyncio

import pytest

from tests.bodies import chat, encode, image
from tests.router.faults import hang_up_on_request, until_nothing_is_held
from tests.router.rig import ADMIN_KEY, in_both_modes, placed
from tests.router.sicknesses import after_tokens, hang, refusal, stop_answering_health_checks
from tests.router.timed import DONE, on_virtual_clock
from tests.waiting import until


def stand_still(engine, seconds):
    """Like an engine in one long step, it does nothing at all until that is over."""
    is_over = asyncio.Event()
    asyncio.get_running_loop().call_later(seconds, is_over.set)

    async def work(request, fields):
        await is_over.wait()
        return await engine.generate(request, fields)

    engine.work = work
    return is_over


def copies(rig):
    return sum(len(engine.received) for engine in rig.engines)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("seconds", [90, 290])
@on_virtual_clock
async def test_streams_outlast_one_long_step(rig, seconds, is_frozen):
    await rig.start(2)
    home, other = rig.ranking(image(1))

    async def go_on(response):
        await stand_still(home, seconds).wait()
        await response.write(DONE)

    home.work = after_tokens(3, go_on)(home)
    stream = rig.ask_soon(image(1), stream=True)
    await asyncio.sleep(1)
    if is_frozen:
        stop_answering_health_checks(home)
    await asyncio.sleep(20)
    assert (await rig.ask(image(1))).engine == other.name
    assert (await stream).is_whole
    assert sum(not each.headers["x-request-id"].endswith("-trial") for each in home.received) == 1


@on_virtual_clock
async def test_a_prompt_that_blocks_any_engine_reaches_two_and_the_first_answer_wins(rig):
    def blocked(engine):
        async def work(request, fields):
            stop_answering_health_checks(engine)
            await asyncio.sleep(15)
            return await engine.generate(request, fields)

        return work

    for engine in (await rig.start(4)).engines:
        engine.work = blocked(engine)
    result = await rig.ask(image(1))
    assert (result.engine, result.seconds < 16) == (rig.ranking(image(1))[0].name, True)
    assert copies(rig) == 2
    await until(lambda: not any(engine.open_requests for engine in rig.engines))
    await until_nothing_is_held(rig)


@on_virtual_clock
async def test_a_request_that_hangs_any_engine_never_reaches_a_third(rig):
    def poisoned(engine):
        def work(*_):
            engine.work = hang
            return hang()

        return work

    for engine in (await rig.start(4, request_timeout=500)).engines:
        engine.work = poisoned(engine)
    assert ((await rig.ask()).status, copies(rig)) == (504, 2)
    await until_nothing_is_held(rig)


@pytest.mark.parametrize("fault", [400, 404, 429, 500, "hang up", "hang"])
@on_virtual_clock
async def test_a_hedge_that_fails_costs_the_slow_answer_nothing(rig, fault):
    await rig.start(2, queue_timeout=10)
    home, other = rig.ranking(image(1))
    stand_still(home, 200)
    if fault == "hang up":
        hang_up_on_request(other)
    else:
        other.work = hang if fault == "hang" else refusal(fault)
    result = await rig.ask(image(1))
    assert (result.is_whole, result.engine, bool(other.received)) == (True, home.name, True)
    await until_nothing_is_held(rig)


@on_virtual_clock
async def test_a_bad_request_on_a_hung_engine_gets_its_refusal_in_the_end(rig):
    await rig.start(2)
    home, other = rig.ranking(image(1))
    home.work, other.work = hang, refusal(400)
    result = await rig.ask(image(1))
    assert (result.status, 300 <= result.seconds < 310) == (400, True)


@on_virtual_clock
async def test_the_hedge_goes_on_when_the_stuck_engine_dies(rig):
    await rig.start(3)
    home, *_ = rig.ranking(image(1))
    home.work = hang
    result = rig.ask_soon(image(1), seconds=40)
    await until(lambda: copies(rig) == 2, patience=100)
    home.kill()
    assert ((await result).is_whole, copies(rig)) == (True, 2)
    await until_nothing_is_held(rig)


@on_virtual_clock
async def test_a_pinned_request_is_never_copied_and_moves_only_after_five_minutes(rig):
    for engine in (await rig.start(2)).engines:
        engine.work = hang
    part = {"type": "image_url", "image_url": None, "uuid": "page"}
    result = rig.ask_soon(messages=[{"role": "user", "content": [part]}])
    await until(lambda: copies(rig))
    [other] = (engine for engine in rig.engines if not engine.received)
    other.work = other.generate
    await asyncio.sleep(290)
    assert copies(rig) == 1
    assert (await result).engine == other.name


@in_both_modes
@pytest.mark.parametrize("ending", ["stuck wins", "hedge wins", "client leaves"])
async def test_whichever_attempt_loses_is_closed(rig, ending):
    await rig.start(2, admin_key=ADMIN_KEY)
    home, other = rig.ranking(image(1))
    release = {"stuck wins": home.hold(), "hedge wins": other.hold()}
    reply = rig.post_soon(chat(image(1)))
    await until(lambda: home.open_requests)
    home.health = 503
    await until(lambda: other.open_requests)
    assert (home.open_requests, await rig.metric("limpet_in_flight_requests")) == (1, 2)
    assert other.received[0].body == encode(chat(image(1)))
    if ending == "client leaves":
        reply.cancel()
    else:
        release[ending].set()
        winner = (home.name, "home") if ending == "stuck wins" else (other.name, "failover")
        assert placed(await reply) == winner
        await rig.until_metric("limpet_requests_total", 1, engine=winner[0], status="200")
    await until(lambda: not (home.open_requests or other.open_requests))
    await until_nothing_is_held(rig)
