"""No answer comes from old weights, whichever router is asked."""

import pytest

from tests.router.rig import ADMIN_KEY
from tests.router.trainable import (
    add,
    answers,
    call,
    join,
    restart,
    start,
    state_of,
    status_of,
    stop_router,
    until_state,
    until_states,
    update,
)
from tests.waiting import until

INFO, SET_VERSION = "/weight_info", "/update_weight_version"


async def weights_answering(rig):
    return {each["weights"] for each in await answers(rig)}


@pytest.mark.parametrize("lacks", [(), (INFO, SET_VERSION)], ids=["states", "cannot state"])
@pytest.mark.parametrize("fault", ["misses a part", "restarts", "restarts unseen", "joins"])
async def test_an_engine_without_the_latest_weights_gets_no_traffic(rig, fault, lacks):
    rig.engines = engines = [await add(rig, name) for name in ("e0", "e1")]
    engines[0].lacks = engines[1].lacks = lacks
    await rig.new_router(admin_key=ADMIN_KEY)
    engines[1].refuses = ["/update_weights"] * (fault == "misses a part")
    await update(rig, 1)
    if fault == "restarts":
        await restart(rig, 1)
    elif fault == "restarts unseen":
        engines[1].reset()
    elif fault == "joins":
        await join(rig, "e2")
    await until_state(rig, -1, "stale")
    assert await weights_answering(rig) == {1}
    assert "the last weight update" in " ".join((await status_of(rig))["causes"])

    engines[1].refuses = ()
    assert (await update(rig, 2))[0] == 200
    assert await state_of(rig, -1) == "up"


async def test_ending_a_drain_reads_the_engine_and_vouches_for_nothing(rig):
    # No reading is due.
    restarted, _ = await start(rig, "mm", health_interval=600, timer_speed=0.01)
    await update(rig, 1)
    await rig.admin("POST", "engines/e0/drain")
    restarted.reset()
    await rig.admin("POST", "engines/e0/resume")
    assert await weights_answering(rig) == {1}


@pytest.mark.parametrize("name", [{}, {"weight_version": "step-9"}], ids=["stamped", "named"])
@pytest.mark.parametrize("spare_starts", ["before", "after"])
async def test_a_spare_keeps_traffic_from_an_engine_that_restarted(rig, spare_starts, name):
    engines = await start(rig)
    main = rig.client
    if spare_starts == "before":
        await rig.new_router()
    spare, rig.client = rig.client, main
    await update(rig, 1, **name)
    await restart(rig, 0)
    if spare_starts == "after":
        await rig.new_router(healthy=2)
        spare = rig.client
    rig.client = spare
    await until_states(rig, "stale", "up", "up")
    assert await weights_answering(rig) == {1}

    rig.client = main
    await until_state(rig, 0, "stale")
    assert (await rig.admin("POST", "engines/e0/vouch"))[0] == 200
    assert len({engine.weight_version for engine in engines}) == 1
    rig.client = spare
    await until_states(rig, "up", "up", "up")


async def test_a_router_that_starts_admits_no_engine_before_it_has_read_the_others(rig):
    engines = await start(rig, "m" * 12)
    engines[0].refuses = ["/update_weights"]
    await update(rig, 1)
    await stop_router(rig)
    router = await rig.new_router(healthy=0, health_interval=2)
    states = set()
    router.fleet.observers.append(lambda: states.add(router.fleet.engines[0].state))
    await rig.until_healthy(11)
    assert "up" not in states


async def test_any_router_orders_two_stamps(rig):
    engines = await start(rig, "mm")
    await update(rig, 1)
    engines[1].refuses = ["/update_weights"]
    await update(rig, 2)
    await rig.new_router(healthy=1)
    assert await weights_answering(rig) == {2}


async def test_a_spare_orders_a_trainers_names_by_seeing_them_follow_each_other(rig):
    first, second = rig.engines = [await add(rig, name) for name in ("e0", "e1")]
    first.weight_version = second.weight_version = "b"
    await rig.new_router()
    first.weight_version = "a"
    await until_states(rig, "up", "stale")
    first.weight_version = "b"  # The trainer rolls back.
    await until_states(rig, "up", "up")


async def test_where_the_newest_cannot_be_told_all_serve_until_one_is_vouched_for(rig):
    engines = rig.engines = [await add(rig, f"e{number}") for number in range(4)]
    for engine, version in zip(engines, ["red", "blue", "blue", "default"], strict=True):
        engine.weight_version = version
    await rig.new_router(healthy=3, admin_key=ADMIN_KEY)
    assert {each["engine"] for each in await answers(rig)} == {"e0", "e1", "e2"}
    await rig.admin("DELETE", "engines/e3")
    status = await status_of(rig)
    assert status["verdict"] == "degraded"
    assert "hold different weights, and the newest cannot be told" in status["causes"][0]
    await rig.admin("POST", "engines/e1/vouch")
    await until_states(rig, "stale", "up", "up")


@pytest.mark.parametrize("named", ["at the finish", "afterwards", "before the parts", "as before"])
async def test_a_trainers_own_version_is_kept_but_not_by_an_engine_that_missed_a_part(rig, named):
    whole, partial = await start(rig, "mm")
    if named == "as before":
        await update(rig, 0, weight_version="v")
    partial.refuses = ["/update_weights"]
    await call(rig, "/start_weight_update")
    if named == "before the parts":
        await call(rig, SET_VERSION, {"new_version": "v"})
    await call(rig, "/update_weights", {"update_info": 1})
    finish = {"weight_version": "v"} if named in ("at the finish", "as before") else {}
    await call(rig, "/finish_weight_update", finish)
    if named == "afterwards":
        assert (await call(rig, SET_VERSION, {"new_version": "v"}))[0] == 502
    await partial.until_asked(INFO)
    assert (whole.weight_version, partial.weight_version) == ("v", "default")
    await until_states(rig, "up", "stale")


async def test_tensors_sent_one_by_one_count_only_when_an_engine_has_them_all(rig):
    async def send(tensor):
        body = {"method": "update_named_param", "args": [tensor, "float32", [2]]}
        await call(rig, "/collective_rpc", body)
        return await state_of(rig, 1)

    _, engine = await start(rig, "mm")
    engine.refuses = ["/collective_rpc"]
    assert await send("first") == "stale"
    engine.refuses = ()
    assert [await send(each) for each in ("second", "first", "second")] == ["stale", "up", "up"]
    await restart(rig, 1)
    await until_state(rig, 1, "stale")
    assert [await send(each) for each in ("second", "first")] == ["stale", "up"]


async def test_an_update_of_the_draft_model_does_not_make_up_for_a_restart(rig):
    await start(rig, "mm")
    await update(rig, 1)
    await restart(rig, 0)
    await until_state(rig, 0, "stale")
    for route in ("/start_draft_weight_update", "/update_weights", "/finish_weight_update"):
        await call(rig, route)
    assert [await state_of(rig, number) for number in range(2)] == ["stale", "up"]


async def test_a_restart_is_noticed_however_rare_the_health_checks_are(rig):
    engine, _ = await start(rig, "mm", health_interval=600, timer_speed=40)
    await update(rig, 1)
    await restart(rig, 0)
    assert await weights_answering(rig) == {1}
    assert engine.asked["/health"] == 1


async def test_the_newest_version_is_known_after_every_engine_has_restarted(rig):
    await start(rig, "mm")
    await update(rig, 1)
    for number in range(2):
        await restart(rig, number)
    await until_states(rig, "stale", "stale")
    rig.router.changeover.forget_weight_updates()
    await until_states(rig, "up", "up")


async def test_a_reading_that_fails_changes_nothing(rig):
    first, second = await start(rig, "mm")
    await update(rig, 1)
    await restart(rig, 1)
    await until_state(rig, 1, "stale")
    first.refuses = second.refuses = [INFO]
    await first.until_asked(INFO)
    await until_states(rig, "up", "stale")
    first.kill()
    await until_state(rig, 0, "down")
    await first.start()  # It was only out of reach.
    await until_states(rig, "up", "stale")


@pytest.mark.parametrize("fails", [INFO, "/v1/models"])
async def test_an_engine_that_restarts_and_fails_a_reading_is_not_let_in(rig, fails):
    engine, _ = await start(rig, "mm")
    await update(rig, 1)
    engine.refuses = [fails]
    await restart(rig, 0)
    await until_state(rig, 0, "stale")
    assert await weights_answering(rig) == {1}


async def test_an_engine_that_took_the_update_but_no_stamp_serves_and_is_stamped_later(rig):
    first, second = await start(rig, "mm")
    second.refuses = [SET_VERSION]
    assert (await update(rig, 1))[0] == 200
    await second.until_asked(INFO)
    assert await state_of(rig, 1) == "up"
    second.refuses = ()
    await until(lambda: second.weight_version == first.weight_version)


async def test_an_update_that_every_engine_refuses_changes_nothing(rig):
    for engine in await start(rig, "mm"):
        engine.refuses = ["/update_weights"]
    assert (await call(rig, "/update_weights", {"update_info": 1}))[0] == 500
    assert (await update(rig, 1))[0] == 200
    await restart(rig, 0)
    await until_state(rig, 0, "up")


async def test_an_engine_outside_development_mode_is_asked_once(rig):
    [engine] = rig.engines = [await add(rig, "e0")]
    engine.lacks = INFO, "/is_paused"
    await rig.new_router()
    await engine.until_asked("/health", 5)
    assert [engine.asked[route] for route in engine.lacks] == [1, 1]


async def test_two_models_that_share_a_name_keep_their_weights_apart(rig):
    rig.engines = [await add(rig, name, name) for name in ("x", "y")]
    for engine in rig.engines:
        engine.models.append("default")
    rig.router = await rig.new_router(admin_key=ADMIN_KEY)
    reload = {"method": "reload_weights"}
    assert (await call(rig, "/admin/models/default/collective_rpc", reload))[0] == 400
    assert (await call(rig, "/admin/models/x/collective_rpc", reload))[0] == 200
    await rig.engines[1].until_asked("/weight_info")
    assert [await state_of(rig, number) for number in (0, 1)] == ["up", "up"]
    assert not rig.engines[1].bodies("/collective_rpc")
