"""Stand-ins for vLLM in its development mode, and the calls that a trainer makes on them."""

import asyncio
import json
import time
from collections import Counter

from aiohttp import web

from limpet.router.http.routes import FLEET_CALLS
from tests.bodies import chat, image
from tests.router.rig import ADMIN_KEY, CHAT, FakeEngine
from tests.waiting import until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
GENERATE = "/inference/v1/generate"
READINGS = {"/weight_info": "weight_version", "/is_paused": "is_paused"}
READINGS["/is_sleeping"] = "is_sleeping"


class Vllm(FakeEngine):
    """Keeps adapters, weights, pauses and sleep as vLLM does.

    It fails the routes in `refuses`, and has none of those in `lacks`.
    """

    def __init__(self, name, model="m"):
        super().__init__(name)
        self.models = [model]
        self.answer = self.serve
        self.refuses = self.lacks = ()
        self.has_gauge = True
        self.transfer = {"backend": "nccl"}
        self.parallel = {"world_size": 2, "data_parallel_size": 1}
        self.gauges = ""
        self.asked = Counter()
        self.gate = asyncio.Event()
        self.gate.set()
        self.running = asyncio.Event()

    async def boot(self, **lora_modules):
        self.reset(**lora_modules)
        return await self.start()

    def reset(self, **lora_modules):
        """Restarts too quickly for any health check to notice."""
        self.paths = lora_modules
        self.weights = 0
        self.weight_version = "default"
        self.started = time.time()
        self.is_sleeping = False
        self.running.set()

    @property
    def is_paused(self):
        return not self.running.is_set()

    def report(self):
        text = f"process_start_time_seconds {self.started}\nvllm:num_requests_running 0\n"
        gauge = f'vllm:engine_sleep_state{{sleep_state="awake"}} {not self.is_sleeping:d}\n'
        return text + gauge * self.has_gauge + self.gauges

    metrics = property(report, lambda *_: None)

    def bodies(self, route):
        return [json.loads(each.body) for each in self.received if each.target == route]

    async def until_asked(self, route, times=3):
        """Returns once a router has had time to act on what this route says now."""
        count = self.asked[route] + times
        await until(lambda: self.asked[route] >= count)

    async def _handle(self, request):
        path = request.path
        self.asked[path] += 1
        if path in self.lacks:
            return web.json_response({"detail": "Not Found"}, status=404)
        if path in self.refuses and request.method == "GET":
            return refusal(500, "no memory")
        if path in READINGS:
            return web.json_response({READINGS[path]: getattr(self, READINGS[path])})
        if path == "/server_info":
            config = {"weight_transfer_config": self.transfer, "parallel_config": self.parallel}
            config |= {"instance_id": self.name, "model_config": {"dtype": "torch.bfloat16"}}
            is_json = request.query.get("config_format") == "json"
            return web.json_response({"vllm_config": config if is_json else str(config)})
        if path == "/get_world_size":
            with_dp = request.query.get("include_dp") != "false"
            replicas = self.parallel["data_parallel_size"] if with_dp else 1
            return web.json_response({"world_size": self.parallel["world_size"] * replicas})
        if path != "/v1/models":
            return await super()._handle(request)
        base = self.models[0]
        cards = [{"id": name, "root": path, "parent": base} for name, path in self.paths.items()]
        bases = [{"id": name, "owned_by": "vllm"} for name in self.models]
        return web.json_response({"data": [*bases, *cards]})

    async def serve(self, request):
        path = request.path
        body = json.loads(self.received[-1].body or "{}")
        name = body.get("lora_name") or body.get("model")
        if path in self.refuses:
            return refusal(500, "no memory")
        if path == GENERATE and request.method == "GET":
            return web.json_response({"detail": "Method Not Allowed"}, status=405)
        if path in (CHAT, LOAD):
            await self.gate.wait()
        if path == CHAT:
            await self.running.wait()
        if path == LOAD:
            if name in self.paths and not body.get("load_inplace"):
                return refusal(400, "already loaded")
            if not (body["lora_path"].startswith("/") or body["lora_path"] == "org/on-hub"):
                return refusal(404, "no such adapter")
            self.paths[name] = body["lora_path"]
            return web.Response(text="Success")
        if path in (CHAT, UNLOAD) and name not in (*self.models, *self.paths):
            return refusal(404, "not found")
        if path == UNLOAD:
            del self.paths[name]
        if path in ("/sleep", "/wake_up"):
            self.is_sleeping = path == "/sleep"
        if path in ("/sleep", "/pause"):
            self.running.clear()
        if path in ("/wake_up", "/resume"):
            self.running.set()
        self.weights = body.get("update_info", self.weights)
        version = body.get("new_version") or body.get("weight_version")
        self.weight_version = version or self.weight_version
        held = {"adapter": self.paths.get(name), "weights": self.weights}
        return web.json_response({"engine": self.name, "results": [1]} | held)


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


async def restart(rig, number, **lora_modules):
    rig.engines[number].kill()
    await until_state(rig, number, "down")
    await rig.engines[number].boot(**lora_modules)


async def join(rig, name, **lora_modules):
    rig.callback((engine := await Vllm(name).boot(**lora_modules)).kill)
    await rig.admin("POST", "engines", json={"url": f"127.0.0.1:{engine.port}", "name": name})
    return engine


async def status_of(rig):
    return await (await rig.client.get("/status.json")).json()


async def until_states(rig, *states):
    """This needs no admin key, so it serves for a spare router too."""

    async def hold():
        return tuple(each["state"] for each in (await status_of(rig))["engines"]) == states

    await until(hold)


async def update(rig, weights, **finish):
    await call(rig, "/start_weight_update")
    await call(rig, "/update_weights", {"update_info": weights})
    return await call(rig, "/finish_weight_update", finish)


async def stop_router(rig):
    await rig.router.__aexit__()
