"""A trainer generates and updates through one URL, with the calls that TRL 1.21 makes."""

import asyncio
import re

import aiohttp
import pytest

from tests.bodies import chat, image
from tests.router.rig import ADMIN_KEY, CHAT, METRICS_KEY, in_both_modes
from tests.router.test_lists import COMPLETIONS, LIST, answer_lists, reply_to
from tests.router.trainable import GENERATE, LOAD, UNLOAD, call, load, start

KEYS = {
    "open": {},
    "one key": {"api_key": ["client"]},
    "named": {"clients": [{"name": "team", "api_key": "client"}]},
}


class Trainer:
    """Knows only a base URL and the password in it."""

    def __init__(self, rig, prefix="", key=ADMIN_KEY):
        self.rig, self.prefix = rig, prefix
        self.headers = {"Authorization": aiohttp.encode_basic_auth("trainer", key)}

    async def send(self, route, body=None):
        method = "GET" if body is None else "POST"
        options = {"json": body, "headers": self.headers}
        async with self.rig.client.request(method, self.prefix + route, **options) as reply:
            is_json = reply.content_type == "application/json"
            return reply.status, await (reply.json() if is_json else reply.text())

    async def ok(self, route, body=None):
        status, reply = await self.send(route, body)
        assert status == 200, reply
        return reply

    async def status(self, route, body=None):
        return (await self.send(route, body))[0]


@in_both_modes
@pytest.mark.parametrize(
    ("keys", "prefix"), [("open", ""), ("one key", ""), ("named", "/admin/models/m")]
)
async def test_the_synchronous_trainer(rig, keys, prefix):
    engines = await start(rig, "nmm" if prefix else "mm", **KEYS[keys])
    trainer = Trainer(rig, prefix)
    await trainer.ok("/health")
    model = (await trainer.ok("/v1/models"))["data"][0]["id"]
    config = (await trainer.ok("/server_info?config_format=json"))["vllm_config"]
    assert config["weight_transfer_config"] == {"backend": "nccl"}
    # With more, TRL would give up sending only its adapter.
    assert config["parallel_config"]["data_parallel_size"] == 1
    size = (await trainer.ok("/get_world_size"))["world_size"]
    info = {"rank_offset": 1, "world_size": size + 1, "packed": True}
    await trainer.ok("/init_weight_transfer_engine", {"init_info": info})

    for step in range(2):
        weights = {"names": ["w"], "shapes": [[step]]}
        await trainer.ok("/start_weight_update", {})
        await trainer.ok("/update_weights", {"update_info": weights})
        for route in ("/finish_weight_update", "/reset_prefix_cache", "/reset_encoder_cache"):
            await trainer.ok(route, {})
        await trainer.ok(f"{CHAT}/render", chat(image(step), model=model))
        for route, fields in (("/v1/completions", "prompt"), (GENERATE, "token_ids")):
            reply = await trainer.ok(route, {"model": model, fields: [1, 2]})
            assert reply["weights"] == weights
    assert not any("Authorization" in each.headers for e in engines for each in e.received)


async def test_the_asynchronous_trainer(rig):
    other, *engines = await start(rig, "nmm", api_key=["client"])
    for engine in rig.engines:
        engine.gauges = (
            'vllm:cache_config_info{engine="0",kv_cache_size_tokens="1000"} 1.0\n'
            'vllm:kv_cache_usage_perc{engine="0"} 0.25\n'
        )
    trainer = Trainer(rig, "/admin/models/m")
    assert (await trainer.ok("/version"))["engine"] != other.name
    assert await trainer.status(GENERATE) == 405  # TRL finds out by this that the route exists.
    text = await trainer.ok("/metrics")
    sizes = re.findall(r'^vllm:cache_config_info\{.*kv_cache_size_tokens="(\d+)"', text, re.M)
    assert sizes == ["1000"] * 2
    assert 'vllm:kv_cache_usage_perc{server="e2",engine="0"} 0.25\n' in text

    await trainer.ok(LOAD, load("/v1", lora_name="policy-v1"))
    await trainer.ok("/pause?mode=keep&clear_cache=false", {})
    rollout = asyncio.create_task(trainer.ok(CHAT, chat(model="policy-v1")))
    await trainer.ok(LOAD, load("/v2", lora_name="policy-v2"))
    await trainer.ok("/resume", {})
    assert (await rollout)["adapter"].startswith("/v1")
    await trainer.ok(UNLOAD, {"lora_name": "policy-v1"})
    assert [list(engine.paths) for engine in engines] == [["policy-v2"]] * 2
    assert not other.received


@pytest.mark.parametrize(
    ("model", "written"),
    [("org/m", "org/m"), ("org/m", "org%2Fm/"), ("/models/m", "/models/m"), ("m", "default")],
)
async def test_a_models_url_reaches_that_model_alone(rig, model, written):
    other, own = await start(rig, ["n", model], aliases={"default": model, "second": "n"})
    trainer = Trainer(rig, f"/admin/models/{written}")
    await call(rig, f"/admin/models/n{LOAD}", load(lora_name="theirs"))
    await trainer.ok(LOAD, load())
    other.received.clear()
    assert [card["id"] for card in (await trainer.ok("/v1/models"))["data"]] == [
        *(model, "a", "default")
    ]
    for name in (model, "a", "default"):
        assert (await trainer.ok(CHAT, chat(model=name)))["engine"] == own.name
    for number in range(8):
        assert (await trainer.ok(GENERATE, {"token_ids": [number]}))["engine"] == own.name
    for name in ("n", "theirs", "second", "unknown"):
        assert await trainer.status(CHAT, chat(model=name)) == 404
        assert await trainer.status(f"/v1/models/{name}") == 404
    assert not other.received


@in_both_modes
async def test_a_whole_step_in_one_request_is_spread_over_that_models_engines(rig):
    engines = await start(rig, "nmm", api_key=["client"])
    for engine in engines:
        answer_lists(engine)
    assert await Trainer(rig, "/admin/models/m").ok(COMPLETIONS, LIST) == reply_to(LIST)
    assert await Trainer(rig, "/admin/models/n").status(COMPLETIONS, LIST) == 404
    assert [bool(engine.received) for engine in engines] == [False, True, True]


async def test_a_url_with_an_unknown_model_is_not_guessed_at(rig):
    await start(rig, "m")
    trainer = Trainer(rig, "/admin/models/x")
    for route, body in ((CHAT, chat()), ("/v1/models", None), ("/metrics", None)):
        assert (await trainer.send(route, body))[1]["error"]["code"] == "model_not_found"


@pytest.mark.parametrize("keys", KEYS)
async def test_only_the_admin_key_reads_settings_or_uses_a_models_url(rig, keys):
    [engine] = await start(rig, "m", **KEYS[keys])
    for key in ("client", METRICS_KEY, ""):
        assert await Trainer(rig, key=key).status("/server_info") == 401
        trainer = Trainer(rig, "/admin/models/m", key)
        for route in ("/server_info", "/v1/models", "/metrics", "/version"):
            assert await trainer.status(route) == 401
        assert await trainer.status(CHAT, chat()) == 401
        await trainer.ok("/health")  # TRL would poll for ever, and never show the 401.
    assert (engine.received, engine.asked["/server_info"]) == ([], 0)


async def test_server_info_says_only_what_holds_for_every_engine(rig):
    first, _ = await start(rig, "mm")
    first.parallel["world_size"] = 4
    reply = await Trainer(rig).ok("/server_info?config_format=json")
    assert reply["vllm_config"]["parallel_config"] == {"data_parallel_size": 1}
    assert [each["body"]["vllm_config"]["instance_id"] for each in reply["engines"]] == ["e0", "e1"]


async def test_a_clients_key_works_as_a_password_and_the_metrics_key_generates_nothing(rig):
    await start(rig, "m", **KEYS["named"])
    await Trainer(rig, key="client").ok(CHAT, chat())
    for key in (METRICS_KEY, "wrong", ""):
        assert await Trainer(rig, key=key).status(CHAT, chat()) == 401


async def test_the_trainer_shares_no_cache_with_a_named_client(rig):
    [engine] = await start(rig, "m", **KEYS["named"])
    for key in ("client", ADMIN_KEY):
        await Trainer(rig, key=key).ok(CHAT, chat(image(1)))
    theirs, trainers = engine.bodies(CHAT)
    assert theirs["cache_salt"] != trainers["cache_salt"]
    # The client is still alone, so it may use a route whose cache cannot be parted.
    body = {"model": "m", "texts": ["a"]}
    await Trainer(rig, key="client").ok("/v2/embed", body)
    assert (await Trainer(rig).send("/v2/embed", body))[1]["error"]["code"] == "cannot_be_scoped"
