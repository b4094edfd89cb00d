import asyncio

import pytest
from aiohttp import web

from tests.bodies import chat
from tests.router.rig import ADMIN_KEY, placed
from tests.router.trainable import call, start
from tests.waiting import until


def names(answer):
    return [engine["name"] for engine in answer[1]["engines"]]


async def test_it_is_off_without_a_key_and_closed_to_clients_with_one(rig):
    await rig.start(1)
    assert (await rig.admin("GET", "engines"))[0] == 404
    await rig.new_router(admin_key=ADMIN_KEY, api_key=["client"])
    for headers in ({}, {"Authorization": "Bearer client"}, {"Authorization": "Bearer "}):
        assert (await rig.client.delete("/admin/engines/e0", headers=headers)).status == 401
    assert names(await rig.admin("GET", "engines")) == ["e0"]


@pytest.mark.parametrize(
    ("path", "body"),
    [("pause?engine=x", None), ("pause", {"model": "x"}), ("engines/e0/drain?wait", None)],
)
async def test_a_parameter_that_it_does_not_know_is_refused(rig, path, body):
    await rig.start(1, admin_key=ADMIN_KEY)
    status, answer = await rig.admin("POST", path, json=body)
    assert (status, answer["error"]["code"]) == (400, "unknown_parameter")
    assert (await rig.post(chat())).status == 200
    assert (await rig.admin("POST", "resume", json={}))[0] == 200


async def test_an_engine_is_added_and_removed(rig):
    await rig.start(1, admin_key=ADMIN_KEY)
    new = await rig.new_engine("a/b c", key="its-own")
    address = {"url": f"127.0.0.1:{new.port}", "name": new.name, "api_key": "its-own"}
    async with rig.under_load() as answers:
        added = await rig.admin("POST", "engines", json=address)
        assert (added[0], names(added)) == (201, ["a/b c", "e0"])
        assert "its-own" not in str(added)
        await until(lambda: answers[new.name])
        assert (await rig.admin("POST", "engines", json=address))[0] == 409
        await rig.admin("DELETE", "engines/e0")
    assert names(await rig.admin("DELETE", "engines/a%2Fb%20c")) == []
    assert (await rig.admin("DELETE", "engines/e0"))[0] == 404
    await rig.admin("POST", "engines", json=f"127.0.0.1:{rig.engines[0].port},name=e0")
    assert placed(await rig.post(chat()))[0] == "e0"


async def test_a_drained_engine_finishes_its_work_and_gets_no_more_until_resumed(rig):
    await rig.start(2, admin_key=ADMIN_KEY)
    drained = rig.engines[0]
    body, release = chat(next(rig.images_at_home_on(drained))), drained.hold()
    held = rig.post_soon(body)
    await until(lambda: drained.open_requests)
    described = (await rig.admin("POST", "engines/e0/drain"))[1]["engines"][0]
    assert (described["drained"], described["in_flight"]) == (True, 1)
    release.set()
    assert (await held).status == 200

    drained.kill()
    await until(lambda: rig.router.fleet.engines[0].state == "down")
    await drained.start()
    await until(lambda: rig.router.fleet.engines[0].state == "up")
    assert placed(await rig.post(body)) == ("e1", "drained")
    assert await rig.metric("limpet_engine_drained") == 1
    await rig.admin("POST", "engines/e0/resume")
    assert placed(await rig.post(body)) == ("e0", "home")


async def test_a_rank_can_be_drained_but_leaves_only_with_its_server(rig):
    rig.engines = [await rig.new_engine("moe")]
    await rig.new_router(healthy=2, data_parallel_size=2, admin_key=ADMIN_KEY)
    await rig.admin("POST", "engines/moe@1/drain")
    await rig.until_healthy(1)
    assert (await rig.admin("DELETE", "engines/moe@1"))[0] == 409
    assert names(await rig.admin("POST", "reset-caches")) == ["moe"]
    assert names(await rig.admin("DELETE", "engines/moe")) == []


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 400, "JSON"),
        ("{}", 400, "url"),
        ('{"url": "ftp://user:hunter2@a"}', 400, "must start with"),
        ('{"url": "a", "weight": 0}', 400, "weight"),
        ('{"url": "a", "name": "a\\r\\nb"}', 400, "printable"),
        (" " * 20_000, 413, "limit"),
    ],
    ids=range(6),
)
async def test_a_bad_engine_is_refused_with_the_cause(rig, body, status, cause):
    await rig.start(1, admin_key=ADMIN_KEY)
    got, document = await rig.admin("POST", "engines", data=body)
    assert got == status
    assert cause in document["error"]["message"]
    assert "hunter2" not in str(document)


async def test_a_cache_reset_reaches_every_engine_and_reports_each_answer(rig):
    await rig.start(4, admin_key=ADMIN_KEY)
    status, document = await rig.admin("POST", "reset-caches")
    assert (status, document["success"]) == (200, True)
    routes = ["/reset_mm_cache", "/reset_encoder_cache", "/reset_prefix_cache"]
    assert all([each.target for each in engine.received] == routes for engine in rig.engines)
    assert "Authorization" not in rig.engines[0].received[0].headers

    async def decline(_):
        return web.json_response({"success": False})

    rig.engines[1].fail_with(404)
    rig.engines[2].answer = decline
    rig.engines[3].kill()
    status, document = await rig.admin("POST", "reset-caches")
    fine, *errors = (each["routes"][routes[-1]]["error"] for each in document["engines"])
    assert (status, document["success"], fine) == (502, False, None)
    for error, cause in zip(errors, ["development mode", "declined", "refused"], strict=True):
        assert cause in error


@pytest.mark.parametrize(
    ("paths", "is_emptied"),
    [
        (["/admin/reset-caches"], True),
        (["/reset_prefix_cache"], True),
        (["/sleep", "/wake_up"], True),
        (["/pause", "/resume"], True),
        (["/release_kv_cache_memory"], True),
        (["/sleep?level=0", "/wake_up"], False),
        (["/pause?clear_cache=False", "/resume"], False),
        (["/reset_mm_cache", "/update_weights"], False),
    ],
    ids=str,
)
async def test_placement_forgets_what_a_call_took_out_of_a_prefix_cache(rig, paths, is_emptied):
    home, other = await start(rig, "mm")
    await home.until_asked("/metrics", 2)
    manual = chat(text="A long manual. " * 2000)
    await rig.admin("POST", "engines/e0/drain")
    assert placed(await rig.post(manual)) == ("e1", "drained")
    await rig.admin("POST", "engines/e0/resume")
    for path in paths:
        assert (await call(rig, path))[0] == 200

    # Both are equally busy, so the manual's home is passed over only for an engine that holds it.
    for engine in (home, other):
        engine.gate.clear()
        rig.post_soon(chat(next(rig.images_at_home_on(engine))))
        await until(lambda engine=engine: engine.open_requests)
    again = rig.post_soon(manual)
    await until(lambda: home.open_requests + other.open_requests == 3)
    home.gate.set()
    other.gate.set()
    assert placed(await again)[0] == ("e0" if is_emptied else "e1")


async def test_a_models_pause_waits_for_its_own_work_and_outlasts_a_restart(rig):
    rig.engines = ours, theirs = [await rig.new_engine(name, models=[name]) for name in "ab"]
    await rig.new_router(admin_key=ADMIN_KEY, aliases={"policy": "a"}, queue_timeout=0)
    release, _ = ours.hold(), theirs.hold()
    for model in "ab":
        rig.post_soon(chat(model=model))
    await until(lambda: ours.open_requests and theirs.open_requests)
    pausing = asyncio.create_task(rig.admin("POST", "pause?model=policy"))
    await rig.until_metric("limpet_in_flight_limit", 0, engine="a")
    assert not pausing.done()
    release.set()
    assert await pausing == (200, {"paused": True, "model": "a"})

    held = rig.post_soon(chat(model="a"))
    for health, healthy in ((503, 1), (200, 2)):
        ours.health = health
        await rig.until_healthy(healthy)
    await rig.admin("POST", "resume")  # another team's, of the whole fleet
    status = await (await rig.client.get("/status.json")).json()
    assert (status["paused_models"], status["queued_requests"]) == (["a"], 1)
    await rig.admin("POST", "resume?model=a")
    assert (await held).status == 200
    for path in ("pause?model=c", "pause?model=", "resume?model=c"):
        assert (await rig.admin("POST", path))[0] == 404
    for path in ("pause?modle=a", "pause?model=a&model=b", "reset-caches?model=a"):
        assert (await rig.admin("POST", path))[0] == 400
