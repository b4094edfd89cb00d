"""Several models in one fleet."""

import asyncio
from functools import partial

import aiohttp
import brotli
import openai
import pytest

from limpet.router.fleet.catalog import Catalog
from limpet.router.fleet.listing import Listing
from tests.bodies import chat, encode, image
from tests.router.rig import ADMIN_KEY, placed
from tests.waiting import until


async def start(rig, *lists, **settings):
    rig.engines = [await rig.new_engine(f"e{n}", models=each) for n, each in enumerate(lists)]
    rig.router = await rig.new_router(**settings)
    return rig.engines


async def served_by(rig, model):
    replies = [await rig.post(chat(image(seed), model=model)) for seed in range(16)]
    assert {placed(reply)[1] for reply in replies} == {"home"}
    return {placed(reply)[0] for reply in replies}


async def listed(rig, key="none"):
    async with openai.AsyncOpenAI(base_url=f"{rig.router.url}/v1", api_key=key) as sdk:
        return sorted([model.id async for model in sdk.models.list()])


async def test_a_request_goes_to_the_engines_of_its_model_or_adapter(rig):
    await start(rig, ["a"], ["a", "a-lora"], ["b"])
    assert await served_by(rig, "a") == {"e0", "e1"}
    assert await served_by(rig, "a-lora") == {"e1"}
    assert await served_by(rig, "b") == {"e2"}
    assert await served_by(rig, None) == {"e0", "e1", "e2"}
    assert await listed(rig) == ["a", "a-lora", "b"]


async def test_a_models_pool_lasts_while_its_engines_change(rig):
    await start(rig, ["a"], [])
    fleet = rig.router.fleet
    catalog, (named, wildcard) = Catalog(fleet), fleet.engines
    find = partial(catalog.find, may_guess=False)
    pool = find("a")
    assert find("b") is find("c")
    assert (pool.engines, find("b").engines) == ([wildcard, named], [wildcard])
    fleet.mark_listed(wildcard, Listing({"b": False}))
    assert (find("a"), pool.engines, find("c")) == (pool, [named], None)


async def test_a_waiting_request_for_an_unlisted_name_outlasts_thousands_of_other_names(rig):
    [engine] = await start(rig, ["a"], max_in_flight=1)
    engine.records, release = False, asyncio.Event()

    async def answer(request):
        if request.path != "/tokenize":
            await release.wait()
        return await engine.ok(request)

    async def tokenize(names):
        for name in names:
            await rig.post({"model": str(name)}, path="/tokenize")

    engine.answer = answer
    running = rig.post_soon(chat(model="a"))
    await until(lambda: engine.open_requests)
    waiting = rig.post_soon(chat(model="unlisted"))
    await rig.until_metric("limpet_queued_requests", 1)
    await asyncio.gather(*(tokenize(range(start, 4100, 20)) for start in range(20)))
    release.set()
    assert [(await each).status for each in (running, waiting, rig.post(chat(model="a")))] == [
        200
    ] * 3


async def test_a_form_is_routed_by_its_model_too(rig):
    await start(rig, ["a"], ["whisper"])
    for seed in range(8):
        form = aiohttp.FormData({"model": "whisper"})
        form.add_field("file", image(seed), filename="a.wav")
        assert placed(await rig.post(form, path="/v1/audio/transcriptions"))[0] == "e1"


@pytest.mark.parametrize("name", ["c", "c" * 100_000, "\ud800"], ids=["plain", "long", "broken"])
async def test_an_unknown_model_gets_a_404_that_names_the_known_ones(rig, name):
    await start(rig, ["a"], ["b"])
    reply = await rig.post(chat(model=name))
    error = (await reply.json())["error"]
    assert (reply.status, error["code"]) == (404, "model_not_found")
    assert error["message"].endswith("The models are: a, b.")
    assert len(error["message"]) < 300


async def test_with_one_model_the_engine_judges_the_name(rig):
    await start(rig, ["a"], ["a"])
    assert await served_by(rig, "an alias") == {"e0", "e1"}


async def test_an_adapter_can_be_used_the_moment_it_is_loaded(rig):
    _, second = await start(rig, ["a"], ["b"], health_interval=600)
    second.models.append("fresh")
    assert await served_by(rig, "fresh") == {"e1"}


async def test_the_list_is_kept_fresh(rig):
    first, _ = await start(rig, ["a", "old"], ["b"])
    first.models = ["a", "new"]

    async def has_changed():
        return await listed(rig) == ["a", "b", "new"]

    await until(has_changed)
    assert (await rig.post(chat(model="old"))).status == 404


async def test_a_request_waits_for_its_model_while_others_are_served(rig):
    _, second = await start(rig, ["a"], ["b"])
    second.kill()
    await rig.until_healthy(1)
    waiting = rig.post_soon(chat(model="b"))
    await rig.until_metric("limpet_queued_requests", 1)
    assert await served_by(rig, "a") == {"e0"}
    assert await listed(rig) == ["a", "b"]
    await second.start()
    assert placed(await waiting)[0] == "e1"


@pytest.mark.parametrize(("models", "status"), [(["b"], 200), (["c"], 404)])
async def test_a_request_waits_while_a_healthy_engine_has_yet_to_list(rig, models, status):
    rig.engines = [await rig.new_engine("e0"), await rig.new_engine("e1", listing=500)]
    router = await rig.new_router(healthy=1)
    await until(lambda: router.fleet.engines[1].state == "listing")
    waiting = rig.post_soon(chat(model="b"))
    await rig.until_metric("limpet_queued_requests", 1)
    assert (await rig.post(chat())).status == 200
    rig.engines[1].models, rig.engines[1].listing = models, 200
    assert (await waiting).status == status


@pytest.mark.parametrize("others", [["a"], ["a", "c"]])
@pytest.mark.parametrize("in_two_edits", [False, True])
async def test_requests_wait_while_their_models_only_engine_is_replaced(
    rig, tmp_path, others, in_two_edits
):
    *rest, old, new = [
        await rig.new_engine(name, models=[name[0]]) for name in (*others, "b-old", "b-new")
    ]
    config = tmp_path / "limpet.yaml"

    async def become(*engines):
        config.write_text(f"engines: {[f'127.0.0.1:{e.port},name={e.name}' for e in engines]}")
        names = [engine.name for engine in engines]
        await until(lambda: [engine.name for engine in router.fleet.engines] == names)

    config.write_text("engines: []")
    router = await rig.new_router(config=config, max_in_flight=1)
    await become(*rest, old)
    await rig.until_healthy(len(others) + 1)
    release, new.health = old.hold(), 503
    waiting = [rig.post_soon(chat(image(seed), model="b")) for seed in range(20)]
    await rig.until_metric("limpet_queued_requests", 19)
    if in_two_edits:
        await become(*rest)
        assert (await rig.post(chat(model="b"))).status == 404
    await become(*rest, new)
    waiting.append(rig.post_soon(chat(model="b")))
    await rig.until_metric("limpet_queued_requests", 20)
    release.set()
    new.health = 200
    engines = [placed(reply)[0] for reply in await asyncio.gather(*waiting)]
    assert sorted(engines) == ["b-new"] * 20 + ["b-old"]


async def test_a_model_that_is_gone_is_no_alias_of_the_one_that_is_left(rig):
    first, second = await start(rig, ["a"], ["b:latest"])
    second.models = ["a"]

    async def has_changed():
        return await listed(rig) == ["a"]

    await until(has_changed)
    assert [(await rig.post(chat(model=name))).status for name in ("b", "b:latest")] == [404, 404]
    assert not first.received + second.received


async def test_while_an_engine_starts_only_a_known_alias_goes_to_the_one_model(rig):
    await start(rig, ["a"], admin_key=ADMIN_KEY)
    assert (await rig.post(chat(model="alias"))).status == 200
    loading = await rig.new_engine("loading", models=["b"], health=503)
    await rig.admin("POST", "engines", json=f"127.0.0.1:{loading.port}")
    assert [(await rig.post(chat(model=name))).status for name in ("alias", "b")] == [200, 404]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b'{"model": "b", "x": ' + b"[" * 5000 + b"]" * 5000 + b"}", {}),
        (encode({"model": "b", "x": [float("nan")] * 130_000}), {}),
        (encode({"model": ["b"]}), {}),
        (encode({"model": "b"}), {"Content-Encoding": "gzip"}),
        (encode({"model": "b"}), {"Content-Type": "multipart/form-data; boundary=x"}),
    ],
    ids=["deep", "intricate", "a list", "not gzip", "not a form"],
)
async def test_a_body_whose_model_cannot_be_read_needs_a_fleet_that_is_all_alike(
    rig, body, headers
):
    await start(rig, ["a"], ["b"])
    reply = await rig.post(body, headers=headers)
    assert (reply.status, (await reply.json())["error"]["code"]) == (400, "unreadable_body")
    await start(rig, ["a", "b"], ["a", "b"])
    assert (await rig.post(body, headers=headers)).status == 200


async def test_an_engine_that_was_never_up_holds_up_nothing(rig):
    rig.engines = [await rig.new_engine(name, models=[name]) for name in "abc"]
    rig.engines[2].kill()
    rig.router = await rig.new_router(healthy=2)
    assert await listed(rig) == ["a", "b"]
    assert (await rig.post(chat(model="c"))).status == 404


@pytest.mark.parametrize("attributes", [{"listing": 404}, {"models": []}, {"models": [None]}])
async def test_an_engine_that_names_no_model_may_serve_any(rig, attributes):
    rig.engines = [await rig.new_engine("e0"), await rig.new_engine("e1", **attributes)]
    await rig.new_router()
    assert await served_by(rig, "other") == {"e1"}
    assert await served_by(rig, "m") == {"e0", "e1"}


async def test_an_error_is_not_retried_on_another_models_engine(rig):
    first, second = await start(rig, ["a"], ["b"])
    first.fail_with(500)
    assert (await rig.post(chat(model="a"))).status == 500
    assert (len(first.received), len(second.received)) == (1, 0)


@pytest.mark.parametrize("all_were_down", [False, True])
async def test_a_down_model_holds_at_most_half_the_budget(rig, all_were_down):
    first, second = await start(rig, ["a"], ["b"], max_buffered_mb=1)
    first.health, second.health = 503 if all_were_down else 200, 503
    await rig.until_healthy(0 if all_were_down else 1)
    stranded = [rig.post_soon(chat(image(seed, 150_000), model="b")) for seed in range(8)]
    if all_were_down:  # then refusing would help nobody
        await rig.until_metric("limpet_buffer_waiting_requests", 3)
        first.health = 200
    await until(lambda: sum(each.done() for each in stranded) == 6)
    assert await rig.metric("limpet_buffered_bytes") <= 2**19
    assert (await rig.post(chat(image(0, 300_000), model="a"))).status == 200

    second.health = 200
    replies = await asyncio.gather(*stranded)
    assert sorted(reply.status for reply in replies) == [200] * 2 + [503] * 6
    assert all("Retry-After" in reply.headers for reply in replies if reply.status == 503)


async def test_engines_that_want_the_clients_key_are_listed_with_it(rig):
    rig.engines = [await rig.new_engine(name, models=[name], key="theirs") for name in "ab"]
    rig.router = await rig.new_router()
    assert await listed(rig, "theirs") == ["a", "b"]
    with pytest.raises(openai.AuthenticationError):
        await listed(rig, "wrong")
    assert (await rig.post(chat(), headers={"Authorization": "Bearer theirs"})).status == 200
    assert (await rig.post(chat())).status == 401


async def test_a_name_finds_its_tagged_or_base_model_unless_it_is_listed_itself(rig):
    listings = {"a": ["eye:latest"], "b": ["base"], "c": ["base:own", "s3://x/y"]}
    rig.engines = [await rig.new_engine(name, models=each) for name, each in listings.items()]
    await rig.new_router()
    expected = {"eye": "a", "base:adapter": "b", "base:own": "c", "s3://x/y:adapter": "c"}
    for model, engine in expected.items():
        assert await (await rig.post(chat(model=model))).json() == {"engine": engine}
    for model in ("eye:7b", "bas", ":base"):
        assert (await rig.post(chat(model=model))).status == 404


@pytest.mark.parametrize("pack", [lambda body: body, brotli.compress], ids=["plain", "br"])
async def test_a_prompt_of_many_token_ids_reaches_its_model(rig, pack):
    rig.engines = [await rig.new_engine(name, models=[name]) for name in "ab"]
    await rig.new_router()
    headers = {"Content-Encoding": "br"} if pack is brotli.compress else {}
    for model in "aabb":
        body = pack(encode({"prompt": [7] * 130_000, "model": model}))
        assert await (await rig.post(body, headers=headers)).json() == {"engine": model}


async def test_one_model_is_shown_by_its_id(rig):
    rig.engines = [await rig.new_engine("a", models=["org/eye", "ear:latest"])]
    router = await rig.new_router(api_key=["k"])
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="k") as client:
        assert (await client.models.retrieve("org/eye")).id == "org/eye"
        assert (await client.models.retrieve("ear")).id == "ear:latest"
        with pytest.raises(openai.NotFoundError):
            await client.models.retrieve("org")
    assert (await rig.client.get("/v1/models/org/eye", headers={"x-api-key": "k"})).status == 200
    assert (await rig.client.get("/v1/models/org/eye")).status == 401
