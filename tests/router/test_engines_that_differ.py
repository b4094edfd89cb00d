"""Replicas with different contexts, and engines that load an adapter when it is first named."""

import json

import pytest
from aiohttp import web

from tests.bodies import chat, image
from tests.router.rig import placed
from tests.waiting import until

TOO_LONG = (
    "This model's maximum context length is 4096 tokens.",
    "max_tokens=20000 cannot be greater than max_model_len=4096.",
)


async def start_with_contexts(rig, *contexts, message=TOO_LONG[0]):
    async def answer(request, engine):
        if json.loads(engine.received[-1].body).get("max_tokens", 0) > engine.card["max_model_len"]:
            return web.json_response({"error": {"message": message}}, status=400)
        return await engine.ok(request)

    rig.engines = []
    for number, context in enumerate(contexts):
        engine = await rig.new_engine(f"e{number}", card={"max_model_len": context})
        engine.answer = lambda request, engine=engine: answer(request, engine)
        rig.engines.append(engine)
    await rig.new_router()


async def test_a_long_text_goes_where_it_fits_and_a_short_one_anywhere(rig):
    await start_with_contexts(rig, 4096, 32_768)
    long = [await rig.post(chat(text=f"{n} " + "word " * 6000)) for n in range(12)]
    short = [await rig.post(chat(image(n))) for n in range(24)]
    assert {placed(reply)[0] for reply in long} == {"e1"}
    assert {placed(reply)[0] for reply in short} == {"e0", "e1"}
    assert await rig.metric("limpet_retries_total") == 0


@pytest.mark.parametrize(("tokens", "status"), [(20_000, 200), (40_000, 400)])
async def test_one_that_proves_too_long_tries_only_larger_contexts(rig, tokens, status):
    await start_with_contexts(rig, 4096, 4096, 32_768, 32_768)
    page = next(rig.images_at_home_on(rig.engines[0]))
    assert (await rig.post(chat(page, max_tokens=tokens))).status == status
    counts = [len(engine.received) for engine in rig.engines]
    assert (counts[:2], sum(counts[2:])) == ([1, 0], 1)
    assert await rig.metric("limpet_retries_total", cause="too_long") == 1


@pytest.mark.parametrize("message", TOO_LONG)
async def test_it_waits_for_a_larger_context_that_is_down(rig, message):
    await start_with_contexts(rig, 4096, 32_768, message=message)
    rig.engines[1].health = 503
    await rig.until_healthy(1)
    waiting = rig.post_soon(chat(max_tokens=20_000))
    await rig.until_metric("limpet_queued_requests", 1)
    rig.engines[1].health = 200
    assert placed(await waiting)[0] == "e1"


async def start_resolving(rig, **bases):
    """Each vLLM has loaded one adapter, and can find those whose names begin with its base's."""

    async def answer(request, engine):
        model = json.loads(engine.received[-1].body)["model"]
        if not model.startswith(engine.models[0]):
            return web.json_response({"error": {"message": "No such model."}}, status=404)
        return await engine.ok(request)

    rig.engines = []
    for name, base in bases.items():
        adapters = {f"{base}-first": base}
        engine = await rig.new_engine(name, models=[base], adapters=adapters, owner="vllm")
        engine.answer = lambda request, engine=engine: answer(request, engine)
        rig.engines.append(engine)


async def test_an_adapter_that_nobody_lists_reaches_an_engine_that_can_resolve_it(rig):
    await start_resolving(rig, a="eye", b="eye", c="ear")
    rig.engines.append(takes_any_name := await rig.new_engine("d", models=["nose"]))
    router = await rig.new_router()
    assert placed(await rig.post(chat(model="eye-second")))[0] in "ab"
    assert placed(await rig.post(chat(model="ear-second")))[0] == "c"

    for engine in rig.engines:
        engine.received.clear()
    reply = await rig.post(chat(model="typo"))
    assert reply.status == 404
    assert "eye-first" in await reply.text()
    assert sum(len(engine.received) for engine in rig.engines) == 2
    assert not takes_any_name.received

    rig.engines[2].adapters["ear-second"] = "ear"
    await until(lambda: "ear-second" in router.fleet.engines[2].listing.models)
    assert placed(await rig.post(chat(model="ear-second")))[0] == "c"


async def test_a_replica_with_no_resolver_does_not_hide_one_that_has(rig):
    await start_resolving(rig, a="eye", b="eye")
    plain = rig.engines[0]
    plain.adapters = {}
    plain.fail_with(404)
    await rig.new_router()
    replies = [await rig.post(chat(image(n), model="eye-second")) for n in range(3)]
    replies += [await rig.post(chat(text=str(n), model="eye-second")) for n in range(3)]
    assert plain.received
    assert {placed(reply)[0] for reply in replies} == {"b"}
