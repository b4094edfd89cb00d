"""Calls that were written for one vLLM server, made on all of a model's."""

import asyncio
import json
import os
from base64 import b64encode

import pytest
from aiohttp import web

from limpet.router.http.routes import FLEET_CALLS
from tests.bodies import chat, image
from tests.router.rig import ADMIN_KEY, CHAT, FakeEngine, in_both_modes
from tests.waiting import until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class Vllm(FakeEngine):
    """Keeps adapters, weights and sleep as vLLM does."""

    def __init__(self, name, model="m"):
        super().__init__(name)
        self.models, self.answer, self.refuses, self.lives = [model], self.serve, (), 0
        self.gate = asyncio.Event()
        self.gate.set()

    async def boot(self):
        self.paths, self.weights, self.lives = {}, 0, self.lives + 1
        self.set_awake(1)
        return await self.start()

    def set_awake(self, awake):
        self.metrics = (
            f"process_start_time_seconds {self.lives}\nvllm:num_requests_running 0\n"
            f'vllm:engine_sleep_state{{sleep_state="awake"}} {awake}\n'
        )

    def bodies(self, route):
        return [json.loads(each.body) for each in self.received if each.target == route]

    async def _handle(self, request):
        if request.path != "/v1/models":
            return await super()._handle(request)
        base = self.models[0]
        cards = [{"id": name, "root": path, "parent": base} for name, path in self.paths.items()]
        return web.json_response({"data": [{"id": base, "owned_by": "vllm"}, *cards]})

    async def serve(self, request):
        body = json.loads(self.received[-1].body or "{}")
        name = body.get("lora_name") or body.get("model")
        if request.path in self.refuses:
            return refusal(500, "no memory")
        if request.path in (CHAT, LOAD):
            await self.gate.wait()
        if request.path == LOAD:
            if name in self.paths and not body.get("load_inplace"):
                return refusal(400, "already loaded")
            if not (body["lora_path"].startswith("/") or body["lora_path"] == "org/on-hub"):
                return refusal(404, "no such adapter")
            self.paths[name] = body["lora_path"]
            return web.Response(text="Success")
        if request.path in (CHAT, UNLOAD) and name not in (*self.models, *self.paths):
            return refusal(404, "not found")
        if request.path == UNLOAD:
            del self.paths[name]
        elif request.path in ("/sleep", "/wake_up"):
            self.set_awake(int(request.path == "/wake_up"))
        self.weights = body.get("update_info", self.weights)
        held = {"adapter": self.paths.get(name), "weights": self.weights}
        return web.json_response({"engine": self.name, "world_size": 2, "results": [1]} | held)


def refusal(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


async def add(rig, name, model="m"):
    rig.callback((engine := await Vllm(name, model).boot()).kill)
    return engine


async def start(rig, models="mmm", **settings):
    rig.engines = [await add(rig, f"e{n}", model) for n, model in enumerate(models)]
    rig.router = await rig.new_router(admin_key=ADMIN_KEY, **settings)
    return rig.engines


async def call(rig, path, body=None, key=ADMIN_KEY):
    method = FLEET_CALLS.get(path, "POST")
    async with rig.client.request(method, path, json=body, headers={"x-api-key": key}) as reply:
        return reply.status, await reply.json()


def load(path="/loras/a", **more):
    return {"lora_name": "a", "lora_path": path} | more


async def answers(rig, model="m"):
    replies = [await rig.post(chat(image(seed), model=model)) for seed in range(24)]
    assert {reply.status for reply in replies} == {200}
    return [await reply.json() for reply in replies]


async def state_of(rig, number):
    engines = (await rig.admin("GET", "engines"))[1]["engines"]
    return sorted(engines, key=lambda engine: engine["name"])[number]["state"]


async def until_state(rig, number, state):
    async def holds():
        return await state_of(rig, number) == state

    await until(holds)


async def restart(rig, number):
    rig.engines[number].kill()
    await until_state(rig, number, "down")
    await rig.engines[number].boot()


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
    rig.engines = [await add(rig, name) for name in ("e0", "e1")]
    rig.engines[0].paths["a"] = "/by/hand"
    await rig.new_router(admin_key=ADMIN_KEY)
    joiner = await add(rig, "e2")
    await rig.admin("POST", "engines", json={"url": f"127.0.0.1:{joiner.port}", "name": "e2"})
    await rig.until_healthy(3)
    assert (rig.engines[1].paths, joiner.paths) == ({}, {"a": "/by/hand"})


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
    joiner = await add(rig, "e2")
    await rig.admin("POST", "engines", json={"url": f"127.0.0.1:{joiner.port}", "name": "e2"})
    await rig.until_healthy(3)
    first.gate.set(), slow.gate.set()
    await replacing
    assert {each["adapter"].rstrip("/.") for each in await answers(rig, "a")} == {"/new"}
    await until(lambda: joiner.paths == first.paths)


async def update(rig, version):
    await call(rig, "/start_weight_update")
    await call(rig, "/update_weights", {"update_info": version})
    return await call(rig, "/finish_weight_update")


@pytest.mark.parametrize("fault", ["misses a part", "restarts", "restarts unseen", "joins"])
async def test_an_engine_without_the_latest_weights_gets_no_traffic(rig, fault):
    engines = await start(rig, "mm")
    engines[1].refuses = ["/update_weights"] * (fault == "misses a part")
    await update(rig, 1)
    if fault == "restarts":
        await restart(rig, 1)
    elif fault == "restarts unseen":
        engines[1].weights, engines[1].lives = 0, 2
        engines[1].set_awake(1)
    elif fault == "joins":
        joiner = await add(rig, "e2")
        await rig.admin("POST", "engines", json={"url": f"127.0.0.1:{joiner.port}", "name": "e2"})
    await until_state(rig, -1, "stale")
    assert {each["weights"] for each in await answers(rig)} == {1}
    status = await (await rig.client.get("/status.json")).json()
    assert "the last weight update, and waits for the next" in " ".join(status["causes"])

    engines[1].refuses = ()
    assert (await update(rig, 2))[0] == 200
    assert await state_of(rig, -1) == "up"


async def test_an_engine_that_was_only_out_of_reach_or_is_vouched_for_serves(rig):
    engines = await start(rig, "mm")
    await call(rig, "/collective_rpc", {"method": "reload_weights"})
    engines[0].kill()
    await until_state(rig, 0, "down")
    await engines[0].start()
    await until_state(rig, 0, "up")
    await restart(rig, 0)
    await until_state(rig, 0, "stale")
    await rig.admin("POST", "engines/e0/resume")
    assert await state_of(rig, 0) == "up"


async def test_an_update_that_every_engine_refuses_changes_nothing(rig):
    for engine in await start(rig, "mm"):
        engine.refuses = ["/update_weights"]
    assert (await call(rig, "/update_weights", {"update_info": 1}))[0] == 500
    await restart(rig, 0)
    await until_state(rig, 0, "up")


async def test_a_trainer_sees_one_server_with_all_the_gpus(rig):
    engines = await start(rig)
    assert (await call(rig, "/get_world_size"))[1]["world_size"] == 6
    assert (await call(rig, "/collective_rpc", {"method": "x"}))[1]["results"] == [1, 1, 1]
    route = "/init_weight_transfer_engine"
    await call(rig, route, {"init_info": {"rank_offset": 1, "world_size": 7}})
    assert [each.bodies(route)[0]["init_info"]["rank_offset"] for each in engines] == [1, 3, 5]


async def test_sleep_lets_running_requests_finish_and_holds_new_ones(rig):
    [engine] = await start(
        rig, "m", queue_timeout=0, health_interval=600, speed=0.01
    )  # no gauge helps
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
