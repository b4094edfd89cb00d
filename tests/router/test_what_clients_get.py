"""Each model's verdict follows what its clients get, whatever its engines' health checks say."""

import asyncio
from contextlib import suppress
from itertools import count

import pytest
from aiohttp import web

from tests.bodies import chat
from tests.router.faults import stream
from tests.router.rig import ADMIN_KEY
from tests.router.sicknesses import hang_on_images
from tests.router.test_accounts import CLIENTS, OCR, OPERATOR, PEOPLE
from tests.router.timed import on_virtual_clock
from tests.waiting import until

TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
ASLEEP = 'vllm:engine_sleep_state{sleep_state="awake"} 0\n'
STALLED, GIVEN_UP = "have had no answer for", "waited until their clients gave up"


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
        "busy, and given up": ("failing", GIVEN_UP),
        "refuses all": ("failing", "failed with 400"),
        "refuses one client": ("serving", ""),
        "writes": ("serving", ""),
        "writes with no counters": ("serving", ""),
        "writes, and its metrics stop": ("serving", ""),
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
            engines["writes"].metrics = gauges(1, tokens)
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
    work += [client("refuses all", PEOPLE)]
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


@pytest.mark.parametrize("is_streamed", [True, False])
@on_virtual_clock
async def test_the_tokens_of_a_probe_are_no_work_for_clients(rig, is_streamed):
    for engine in (await rig.start(2)).engines:
        engine.work = hang_on_images(engine)
    for _ in range(8):
        rig.ask_soon(seconds=1, stream=is_streamed)
    await asyncio.sleep(40)
    assert all(engine.tokens for engine in rig.engines)
    word, cause = await verdict(rig)
    assert (word, STALLED in cause) == ("failing", True)


@pytest.mark.parametrize("has_counters", [True, False])
@on_virtual_clock
async def test_a_long_answer_is_no_fault_for_five_minutes(rig, has_counters):
    [engine] = (await rig.start(1)).engines
    if not has_counters:
        engine.report = lambda: ""
    engine.work = lambda request, fields: engine.generate(
        request, fields, tokens=1000 if "seconds" in fields else 1
    )
    result = rig.ask_soon(seconds=3)  # 375 s in all
    await asyncio.sleep(290)
    assert await verdict(rig) == ("serving",)
    await asyncio.sleep(20)
    assert (await verdict(rig))[0] == "degraded"
    await result
    await asyncio.sleep(4)
    assert await verdict(rig) == ("serving",)


@on_virtual_clock
async def test_a_cancelled_job_is_no_fault(rig):
    await rig.start(1)
    await asyncio.gather(*(rig.ask(seconds=20, patience=10) for _ in range(50)))
    await asyncio.sleep(20)
    assert await verdict(rig) == ("serving",)


@pytest.mark.parametrize("code", [401, 403])
@pytest.mark.parametrize("settings", [{}, {"engine_api_key": "k"}])
async def test_engines_that_refuse_every_key_are_failing(rig, code, settings):
    [engine] = (await rig.start(1, **settings)).engines
    engine.fail_with(code)
    for _ in range(3):
        await rig.post(chat())
    assert await verdict(rig) == ("failing", f"3 of the last 3 requests for m failed with {code}.")


@pytest.mark.parametrize(
    ("kept", "expected"), [("", "failing"), ("c", "failing"), ("bc", "serving")]
)
@on_virtual_clock
async def test_an_edit_that_shuts_clients_out_shows(rig, tmp_path, kept, expected):
    """One client that was removed on purpose is no fault, and nor are strangers."""

    def write(names):
        clients = ", ".join(f"{{name: {name}, api_key: key-{name}}}" for name in names)
        file.write_text(f"clients: [{clients}]")

    file = tmp_path / "limpet.yaml"
    write("abc")
    await rig.start(1, config=file)
    write(kept)
    await asyncio.sleep(5)
    keys = ["key-a", "guess-1", "guess-2", *["key-b"] * ("b" not in kept)]
    for _ in range(20):
        for key in keys:
            assert (await rig.ask(headers={"x-api-key": key})).status == 401
        await asyncio.sleep(1)
    assert (await verdict(rig))[0] == expected


async def test_a_model_whose_engines_are_drained_or_paused_is_named(rig):
    rig.engines = [await rig.new_engine(name, models=[name]) for name in ("big", "small")]
    await rig.new_router(admin_key=ADMIN_KEY)
    await rig.admin("POST", "pause?model=small")
    paused = "Requests for small wait, since it is paused on 1 engine."
    assert await verdict(rig) == ("serving", paused)
    await rig.admin("POST", "resume?model=small")

    await rig.admin("POST", "engines/small/drain")
    rig.post_soon(chat(model="small"))

    async def is_noticed():
        await rig.post(chat(model="big"))
        drained = "Requests for small wait, and all its engines are drained."
        return await verdict(rig) == ("degraded", drained)

    await until(is_noticed)
