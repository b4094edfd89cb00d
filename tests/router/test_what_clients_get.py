"""Each model's verdict follows what its clients get, whatever its engines' health checks say."""

import asyncio
from contextlib import suppress
from itertools import count

import pytest
from aiohttp import web

from tests.bodies import chat
from tests.router.faults import stream
from tests.router.rig import ADMIN_KEY
from tests.router.test_accounts import CLIENTS, OCR, OPERATOR, PEOPLE
from tests.waiting import until

TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
ASLEEP = 'vllm:engine_sleep_state{sleep_state="awake"} 0\n'
STALLED, GIVEN_UP = "have had no answer for", "Clients gave up waiting on"


def gauges(running, tokens=0):
    return (
        f"vllm:num_requests_running {running}\nvllm:num_requests_waiting 0\n"
        f"vllm:generation_tokens_total {tokens}\n"
    )


async def status(rig, headers=OPERATOR):
    return await (await rig.client.get("/status.json", headers=headers)).json()


async def verdict(rig):
    document = await status(rig)
    return document["verdict"], *document["causes"]


async def for_ever(_=None):
    await asyncio.Event().wait()


async def test_hangs_and_refusals_are_told_from_long_answers_and_sleep(rig):
    """Every case is a model of one router, so that they all take their seconds together."""
    expected = {
        "hung": ("failing", STALLED),
        "hung with no counters": ("failing", STALLED),
        "hung before its model": ("failing", STALLED),
        "frozen in mid-stream": ("failing", STALLED),
        "busy": ("failing", "engines turn them away with 503"),
        "hung, and given up": ("failing", GIVEN_UP),
        "frozen, and given up": ("failing", GIVEN_UP),
        "busy, and given up": ("failing", "engines turn them away with 503"),
        "refuses all": ("degraded", "lately with 400. Several clients"),
        "refuses one client": ("serving", "lately with 400. One client"),
        "writes": ("serving", ""),
        "writes with no counters": ("serving", ""),
        "writes, and its metrics stop": ("serving", ""),
        "writes, past an impatient client": ("serving", ""),
        "streams, and is left": ("serving", ""),
        "asleep": ("asleep", ""),
        "quick": ("serving", ""),
    }
    engines = {
        name: await rig.new_engine(f"e{n}", models=[name]) for n, name in enumerate(expected)
    }
    rig.engines = list(engines.values())
    for name, engine in engines.items():
        if name.startswith(("hung", "writes", "asleep")):
            engine.answer = for_ever
        elif name.startswith("frozen"):
            stream(engine, *[TOKEN] * 5, for_ever)
        elif name.startswith(("busy", "refuses")):
            engine.fail_with(503 if name.startswith("busy") else 400)
    for name in ("hung", "hung with no counters", "busy", "writes"):
        engines[name].answer_probe = None
    engines["hung"].metrics, engines["hung before its model"].metrics = gauges(1), gauges(0)

    async def flow(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while True:
            await response.write(TOKEN)
            await asyncio.sleep(0.05)

    async def count_tokens():
        for tokens in count():
            for name in ("writes", "writes, past an impatient client"):
                engines[name].metrics = gauges(1, tokens)
            await asyncio.sleep(0.1)

    async def client(model, key, patience=None):
        body = chat(model=model) | {"stream": model.startswith(("frozen", "streams"))}
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(rig.post(body, headers=key), patience)
            await asyncio.sleep(0.4)

    engines["streams, and is left"].answer = flow
    engines["writes, and its metrics stop"].metrics = gauges(0)
    await rig.new_router(clients=CLIENTS)
    engines["asleep"].metrics = gauges(0) + ASLEEP
    await rig.until_metric("limpet_engine_asleep", 1)
    engines["writes, and its metrics stop"].metrics = ""
    work = [client(m, OCR, 0.6 if m.endswith(("given up", "left")) else None) for m in expected]
    work += [client("refuses all", PEOPLE), client("writes, past an impatient client", PEOPLE, 0.5)]
    for task in map(asyncio.create_task, [*work, count_tokens()]):
        rig.callback(task.cancel)

    pending = dict(expected)

    async def is_as_expected():
        await asyncio.sleep(0.2)
        for model in (await status(rig))["models"]:
            wanted, cause = expected[model["name"]]
            assert wanted not in ("serving", "asleep") or model["verdict"] == wanted, model
            pending[model["name"]] = model
            if model["verdict"] == wanted and cause in " ".join(model["causes"]):
                del pending[model["name"]]
        return not pending

    try:
        await until(is_as_expected)
    except AssertionError as error:
        error.add_note(f"not as expected: {pending}")
        raise
    for name, (wanted, _) in expected.items():
        trouble = {"failing": 2, "degraded": 1}.get(wanted, 0)
        assert await rig.metric("limpet_model_trouble", model=name) == trouble
    document = await status(rig, PEOPLE)
    assert (document["verdict"], "ocr" in str(document)) == ("degraded", False)
    assert sum(document["history"]["given_up"]) >= 9
    assert max(document["history"]["longest_wait_seconds"]) >= 3


@pytest.mark.parametrize("code", [401, 404, 500])
async def test_a_small_model_that_fails_is_named(rig, code):
    rig.engines = [await rig.new_engine(name, models=[name]) for name in ("big", "small")]
    await rig.new_router(clients=CLIENTS)
    rig.engines[1].fail_with(code)
    for model in ["big"] * 5 + ["small"] * 3:
        await rig.post(chat(model=model), headers=OCR)
    cause = f"3 of the last 3 requests for small failed with {code}."
    assert await verdict(rig) == ("degraded", cause)
    assert [model["verdict"] for model in (await status(rig))["models"]] == ["serving", "failing"]


async def test_tokenizing_hides_no_failure(rig):
    [engine] = (await rig.start(1)).engines
    engine.fail_with(404)
    for _ in range(3):
        await rig.post(chat())
    engine.answer = engine.ok
    for _ in range(4):
        assert (await rig.post(chat(), path="/tokenize")).status == 200
    assert await verdict(rig) == ("failing", "3 of the last 3 requests for m failed with 404.")


async def test_a_404_that_the_request_explains_is_no_failure(rig):
    [engine] = (await rig.start(1)).engines
    engine.fail_with(404)
    await rig.post(chat(model="mistyped"))
    await rig.post(chat(), path="/v1/embeddings")
    await rig.post(chat() | {"previous_response_id": "resp_1"}, path="/v1/responses")
    assert await verdict(rig) == ("serving",)
    assert (await status(rig))["requests"]["refused"] == 3


async def test_a_model_that_has_gone_fails_its_clients(rig):
    [engine] = (await rig.start(1)).engines
    engine.models, engine.health = ["renamed"], 503
    await rig.until_healthy(0)
    engine.health = 200
    await rig.until_metric("limpet_model_engines", 1, model="renamed")
    for _ in range(3):
        await rig.post(chat())
    cause = "3 of the last 3 requests for a model that no engine lists failed with 404."
    assert await verdict(rig) == ("failing", cause)


async def test_one_clients_500s_are_its_own_until_another_gets_one(rig):
    [engine] = (await rig.start(1, clients=CLIENTS)).engines
    await rig.post(chat(), headers=PEOPLE)
    engine.fail_with(500)
    for _ in range(3):
        await rig.post(chat(), headers=OCR)
    assert await verdict(rig) == (
        "serving",
        "3 of the last 4 requests for m failed with 500, for one client alone. Others are served.",
    )
    await rig.post(chat(), headers=PEOPLE)
    assert await verdict(rig) == ("failing", "4 of the last 5 requests for m failed with 500.")


async def test_a_key_sees_only_its_own_waits(rig):
    await rig.start(1, admin_key=ADMIN_KEY, clients=CLIENTS)
    await rig.admin("POST", "pause")
    for headers in (OCR, OCR, OCR | {"x-limpet-priority": "low"}, PEOPLE):
        rig.post_soon(chat(), headers=headers)
    await rig.until_metric("limpet_queued_requests", 4)

    async def rows(headers):
        waiting = (await status(rig, headers))["waiting"]
        return [(row["client"], row["priority"], row["requests"]) for row in waiting]

    assert await rows(OPERATOR) == [("people", "high", 1), ("ocr", "normal", 2), ("ocr", "low", 1)]
    assert await rows(PEOPLE) == [("people", "high", 1)]


async def test_sleep_is_no_fault(rig):
    first, second = (await rig.start(2)).engines
    first.metrics = gauges(0) + ASLEEP
    await rig.until_healthy(1)
    assert await verdict(rig) == ("serving", "1 engine is asleep.")
    second.metrics = first.metrics
    await rig.until_healthy(0)
    assert await verdict(rig) == ("asleep", "2 engines are asleep. Requests wait until one wakes.")
