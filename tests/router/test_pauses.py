"""A pause or a sleep lasts until the call that ends it, and requests wait meanwhile."""

import asyncio

import pytest

from tests.bodies import chat
from tests.router.rig import CHAT, in_both_modes
from tests.router.trainable import (
    answers,
    call,
    restart,
    start,
    status_of,
    until_state,
    until_states,
    update,
)
from tests.waiting import until


def paused(router):
    return [engine.is_paused and not engine.capacity for engine in router.fleet.engines]


async def freeze_a_request(rig, engine):
    engine.gate.clear()
    frozen = rig.post_soon(chat(model="m"))
    await until(lambda: engine.open_requests)
    await call(rig, "/pause?mode=keep")
    engine.gate.set()
    return frozen


@pytest.mark.parametrize("lacks", [(), ["/is_paused"]], ids=["states", "cannot state"])
async def test_a_pause_holds_new_requests_in_the_router_until_it_is_resumed(rig, lacks):
    [engine] = await start(rig, "m", queue_timeout=0)
    engine.lacks = lacks
    frozen = await freeze_a_request(rig, engine)
    held = rig.post_soon(chat(model="m"))
    await rig.until_metric("limpet_queued_requests", 1)
    await engine.until_asked("/weight_info")
    assert (paused(rig.router), (await status_of(rig))["verdict"]) == ([True], "paused")
    await call(rig, "/resume")
    assert [(await each).status for each in (frozen, held)] == [200, 200]
    assert [each.target for each in engine.received] == [CHAT, "/pause?mode=keep", "/resume", CHAT]


@in_both_modes
async def test_the_request_timeout_stands_still_during_a_pause(rig):
    [engine] = await start(rig, "m", request_timeout=1)
    frozen = await freeze_a_request(rig, engine)
    assert not (await asyncio.wait([frozen], timeout=1.5))[0]
    await call(rig, "/resume")
    assert (await frozen).status == 200


async def test_only_the_engines_that_took_a_pause_or_a_resume_change(rig):
    first, second = await start(rig, "mm")
    second.refuses = ["/pause"]
    assert (await call(rig, "/pause?mode=keep"))[0] == 502
    assert {each["engine"] for each in await answers(rig)} == {"e1"}
    first.refuses = ["/resume"]
    assert (await call(rig, "/resume"))[0] == 502
    assert paused(rig.router) == [True, False]


async def test_a_second_router_follows_a_pause_and_the_first_follows_its_resume(rig):
    engines = await start(rig, "mm")
    main = rig.client
    spare = await rig.new_router()
    rig.client = main
    await call(rig, "/pause?mode=keep")
    await until(lambda: all(paused(spare)))
    for engine in engines:
        engine.running.set()  # As if the resume went another way.
    await until(lambda: not any(paused(spare) + paused(rig.router)))


async def test_an_engine_that_restarts_during_a_pause_waits_with_its_peers(rig):
    engine, _ = await start(rig, "mm")
    await call(rig, "/pause?mode=keep")
    await restart(rig, 0)
    await until_state(rig, 0, "up")
    await engine.until_asked("/is_paused")
    assert paused(rig.router) == [True, True]
    await call(rig, "/resume")
    assert paused(rig.router) == [False, False]


@pytest.mark.parametrize("route", ["/pause?mode=keep", "/sleep"])
async def test_it_outlasts_being_out_of_reach_but_not_a_restart_of_every_engine(rig, route):
    [engine] = await start(rig, "m")
    engine.has_gauge = False
    await call(rig, route)
    engine.kill()
    await until_state(rig, 0, "down")
    held = rig.post_soon(chat(model="m"))
    await engine.start()
    await engine.until_asked("/health")
    assert [each.target for each in engine.received] == [route]
    await restart(rig, 0)
    assert (await held).status == 200


async def test_a_missing_gauge_does_not_end_a_sleep_but_the_engines_word_does(rig):
    [engine] = await start(rig, "m")
    await call(rig, "/sleep")
    engine.has_gauge = False
    await engine.until_asked("/metrics")
    engine.refuses = ["/metrics"]
    await engine.until_asked("/metrics")
    assert (await status_of(rig))["verdict"] == "asleep"
    engine.is_sleeping = False
    engine.running.set()
    await until_states(rig, "up")


async def test_a_stale_engine_that_is_updated_in_its_sleep_stays_asleep(rig):
    await start(rig, "mm")
    await update(rig, 1)
    await restart(rig, 0)
    await until_state(rig, 0, "stale")
    await call(rig, "/sleep")
    await update(rig, 2)
    assert not rig.router.fleet.can_serve
    await call(rig, "/wake_up")
    await until_states(rig, "up", "up")


async def test_sleep_does_not_wait_for_requests_that_a_pause_froze_and_keeps_them(rig):
    [engine] = await start(rig, "m")
    frozen = await freeze_a_request(rig, engine)
    assert (await call(rig, "/sleep?level=1"))[0] == 200
    assert engine.received[-1].target == "/sleep?level=1&mode=keep"
    await call(rig, "/wake_up")
    assert (await frozen).status == 200


async def test_sleep_lets_running_requests_finish_and_holds_new_ones(rig):
    # No reading is due, so only the calls can tell the router.
    [engine] = await start(rig, "m", queue_timeout=0, health_interval=600, timer_speed=0.01)
    engine.gate.clear()
    running = rig.post_soon(chat(model="m"))
    await until(lambda: engine.open_requests)
    sleeping = asyncio.create_task(call(rig, "/sleep?level=2"))
    await rig.until_metric("limpet_engine_drained", 1)
    held = rig.post_soon(chat(model="m"))
    await rig.until_metric("limpet_queued_requests", 1)
    engine.gate.set()
    assert ((await running).status, (await sleeping)[0]) == (200, 200)
    await call(rig, "/wake_up")
    assert (await held).status == 200
    assert [each.target for each in engine.received] == [CHAT, "/sleep?level=2", "/wake_up", CHAT]
