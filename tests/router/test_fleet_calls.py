"""Calls that were written for one vLLM server, made on all of a model's."""

import asyncio
import os
from base64 import b64encode

import pytest

from limpet.router.http.routes import FLEET_CALLS
from tests.bodies import chat
from tests.router.rig import ADMIN_KEY, CHAT, in_both_modes
from tests.router.trainable import (
    LOAD,
    UNLOAD,
    add,
    answers,
    call,
    join,
    load,
    restart,
    start,
    state_of,
    status_of,
    stop_router,
    until_state,
    until_states,
)
from tests.waiting import until


@in_both_modes
async def test_an_adapter_goes_to_every_engine_and_works_at_once(rig):
    await start(rig)
    status, reply = await call(rig, LOAD, load())
    assert (status, [each["body"] for each in reply["engines"]]) == (200, ["Success"] * 3)
    assert {each["engine"] for each in await answers(rig, "a")} == {"e0", "e1", "e2"}
    cards = (await (await rig.client.get("/v1/models")).json())["data"]
    assert cards[1]["root"] == "/loras/a"

    status, reply = await call(rig, LOAD, load())
    assert (status, reply["error"]["message"]) == (400, "3 of 3 engines failed. e0: already loaded")
    assert (await call(rig, UNLOAD, {"lora_name": "a"}))[0] == 200
    assert (await rig.post(chat(model="a"))).status == 404


async def test_no_key_but_the_admins_reaches_an_engine(rig):
    await start(rig, api_key=["client"])
    for path in FLEET_CALLS:
        for prefix in ("", "/admin/models/m"):
            assert (await call(rig, prefix + path, load(), key="client"))[0] == 401
    assert (await call(rig, "/admin/engines/e0/direct" + CHAT, chat(), key="client"))[0] == 401
    assert (await call(rig, "/admin/engines/e0/direct/sleep"))[0] == 404
    assert not any(engine.received for engine in rig.engines)

    password = {"Authorization": "Basic " + b64encode(f"x:{ADMIN_KEY}".encode()).decode()}
    assert (await rig.post(b"", "/wake_up", headers=password)).status == 200
    assert not {"Authorization", "x-api-key"} & rig.engines[0].received[0].headers.keys()


async def test_with_several_models_a_call_goes_to_one_alone(rig):
    first, other, second = await start(rig, ["org/m", "n", "org/m"])
    assert (await call(rig, LOAD, load()))[1]["error"]["code"] == "ambiguous_model"
    assert (await call(rig, f"/admin/models/x{LOAD}", load()))[0] == 404
    assert (await call(rig, f"/admin/models/org/m{LOAD}", load()))[0] == 200
    assert first.paths == second.paths != {}
    assert (await call(rig, UNLOAD, {"lora_name": "a"}))[0] == 200
    assert (await call(rig, "/admin/models/org%2Fm/wake_up"))[0] == 200
    assert not other.received


async def test_each_load_of_one_folder_has_a_path_of_its_own(rig):
    [engine] = await start(rig, "m")
    await call(rig, LOAD, load())
    await call(rig, LOAD, load(load_inplace=True))
    await call(rig, UNLOAD, {"lora_name": "a"})
    await call(rig, LOAD, load())
    paths = [body["lora_path"] for body in engine.bodies(LOAD)]
    assert (len(set(paths)), set(map(os.path.normpath, paths))) == (3, {"/loras/a"})

    assert (await call(rig, LOAD, load("org/on-hub", load_inplace=True)))[0] == 200
    assert (await call(rig, LOAD, load("org/on-hub", load_inplace=True)))[0] == 409


@pytest.mark.parametrize("between", [(UNLOAD, {"lora_name": "a"}), (LOAD, load(load_inplace=True))])
async def test_a_hub_adapter_cannot_return_to_the_cache_that_it_left(rig, between):
    await start(rig, "m")
    assert (await call(rig, LOAD, load("org/on-hub")))[0] == 200
    assert (await call(rig, *between))[0] == 200
    assert (await call(rig, LOAD, load("org/on-hub", load_inplace=True)))[0] == 409
    assert (await call(rig, LOAD, load("org/on-hub") | {"lora_name": "b"}))[0] == 200


@pytest.mark.parametrize("models", ["m", "mm"])
async def test_an_engine_that_restarts_has_the_adapters_before_any_request(rig, models):
    engine, *_ = await start(rig, models)
    await call(rig, LOAD, load(is_3d_lora_weight=True))
    before = engine.paths
    engine.gate.clear()
    await restart(rig, 0)
    await until(lambda: len(engine.bodies(LOAD)) == 2)
    asking = asyncio.create_task(answers(rig, "a"))
    assert await state_of(rig, 0) == "listing"
    engine.gate.set()
    assert {each["adapter"] for each in await asking} == {before["a"]}
    assert engine.bodies(LOAD)[1]["is_3d_lora_weight"]


async def test_one_that_joins_gets_them_but_those_found_running_are_left_alone(rig):
    first, second = await start(rig, "mm")
    await call(rig, LOAD, load())
    await stop_router(rig)
    second.paths.clear()
    await rig.new_router(admin_key=ADMIN_KEY)
    joiner = await join(rig, "e2")
    await rig.until_healthy(3)
    assert (second.paths, joiner.paths) == ({}, first.paths)


@pytest.mark.parametrize("fault", ["refuses", "is out of reach"])
async def test_an_engine_that_missed_a_replacement_never_answers_with_the_old_adapter(rig, fault):
    *_, lagging = await start(rig)
    await call(rig, LOAD, load("/old"))
    if fault == "refuses":
        lagging.refuses = LOAD, UNLOAD
    else:
        lagging.kill()
        await until_state(rig, 2, "down")
    status, reply = await call(rig, LOAD, load("/new", load_inplace=True))
    assert (status, [not each["error"] for each in reply["engines"]]) == (502, [True, True, False])
    if fault != "refuses":
        await lagging.start()
    assert {each["adapter"].rstrip("/.") for each in await answers(rig, "a")} == {"/new"}
    lagging.refuses = ()
    await rig.until_healthy(3)
    assert lagging.paths == rig.engines[0].paths


async def test_an_engine_that_joins_during_a_slow_replacement_serves_and_then_gets_it(rig):
    first, slow = await start(rig, "mm")
    await call(rig, LOAD, load("/old"))
    first.gate.clear(), slow.gate.clear()
    replacing = asyncio.create_task(call(rig, LOAD, load("/new", load_inplace=True)))
    await until(lambda: slow.open_requests)
    joiner = await join(rig, "e2")
    await rig.until_healthy(3)
    first.gate.set(), slow.gate.set()
    await replacing
    assert {each["adapter"].rstrip("/.") for each in await answers(rig, "a")} == {"/new"}
    await until(lambda: joiner.paths == first.paths)


async def adapters_answering(rig):
    return {each["adapter"].rstrip("/.") for each in await answers(rig, "a")}


@pytest.mark.parametrize("admin_key", [ADMIN_KEY, None])
@pytest.mark.parametrize("source", ["the router", "--lora-modules"])
async def test_a_new_router_tells_which_load_of_an_adapter_is_newer(rig, admin_key, source):
    rig.engines = lagging, other = [await add(rig, name) for name in ("e0", "e1")]
    if source == "--lora-modules":
        lagging.paths["a"] = other.paths["a"] = "/old"
    rig.router = await rig.new_router(admin_key=ADMIN_KEY)
    if source == "the router":
        await call(rig, LOAD, load("/old"))
    lagging.kill()
    await call(rig, LOAD, load("/new", load_inplace=True))
    await stop_router(rig)
    await lagging.start()
    lagging.received.clear()
    await rig.new_router(healthy=2 if admin_key else 1, admin_key=admin_key)
    assert await adapters_answering(rig) == {"/new"}
    if admin_key:
        assert lagging.paths == other.paths
    else:
        await until_states(rig, "stale", "up")
        assert not lagging.received


async def test_engines_that_restart_with_other_adapters_keep_them(rig):
    rig.engines = [await add(rig, name) for name in ("e0", "e1")]
    for engine in rig.engines:
        engine.paths = {"a": "/old", "removed": "/removed"}
    await rig.new_router(admin_key=ADMIN_KEY)
    await restart(rig, 0, a="/new")
    await rig.until_healthy(2)
    status = await status_of(rig)
    assert status["verdict"] == "degraded"
    assert "e0 and e1 hold different versions of the adapter 'a'" in status["causes"][0]
    await restart(rig, 1, a="/new")
    await rig.until_healthy(2)
    assert [engine.paths for engine in rig.engines] == [{"a": "/new"}] * 2
    assert not any("different versions" in cause for cause in (await status_of(rig))["causes"])


async def test_a_load_outlasts_the_flag_that_it_replaced_but_not_a_new_one(rig):
    rig.engines = first, second = [await add(rig, name) for name in ("e0", "e1")]
    first.paths["a"] = second.paths["a"] = "/flag"
    await rig.new_router(admin_key=ADMIN_KEY)
    await call(rig, LOAD, load("/loaded", load_inplace=True))
    await restart(rig, 0, a="/flag")
    await rig.until_healthy(2)
    assert first.paths == second.paths
    await first.until_asked("/v1/models")
    first.reset(a="/flag")
    await until(lambda: first.paths == second.paths)

    await restart(rig, 0, a="/newer-flag")
    await rig.until_healthy(2)
    joiner = await join(rig, "e2")
    await rig.until_healthy(3)
    assert (first.paths, joiner.paths) == ({"a": "/newer-flag"}, {})


@pytest.mark.parametrize("through", ["this router", "another router"])
async def test_an_unloaded_adapter_is_not_brought_back_by_an_engine_that_was_away(rig, through):
    engine, away = await start(rig, "mm")
    await call(rig, LOAD, load())
    await engine.until_asked("/v1/models")
    away.kill()
    await until_state(rig, 1, "down")
    if through == "this router":
        await call(rig, UNLOAD, {"lora_name": "a"})
    else:
        engine.paths.clear()
        await engine.until_asked("/v1/models", 4)
    await away.start()
    await rig.until_healthy(2)
    await restart(rig, 0)
    await rig.until_healthy(2)
    assert engine.paths == away.paths == {}


async def test_a_restart_between_two_probes_is_not_taken_for_an_unload(rig):
    [engine] = await start(rig, "m")
    await call(rig, LOAD, load())
    await engine.until_asked("/v1/models")
    before = engine.paths
    engine.reset()
    await until(lambda: engine.paths == before)


async def test_two_routers_do_not_undo_each_others_loads(rig):
    engines = await start(rig, "mm")
    clients = [rig.client]
    await rig.new_router(admin_key=ADMIN_KEY)
    clients.append(rig.client)
    for number, path in enumerate(["/one", "/two", "org/on-hub", "/three"]):
        rig.client = clients[number % 2]
        assert (await call(rig, LOAD, load(path, load_inplace=True)))[0] == 200
        await engines[0].until_asked("/v1/models", 8)
        assert {engine.paths["a"].rstrip("/.") for engine in engines} == {path}
