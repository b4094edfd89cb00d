"""What a named key may do: its priority, its models and its quotas."""

import asyncio

import aiohttp
import openai
import pytest
from aiohttp import web

from limpet.router.clients.quotas import TokenBucket
from limpet.router.telemetry.metrics import Metrics
from tests.bodies import chat
from tests.router.faults import stream
from tests.router.rig import ADMIN_KEY, CHAT, in_one_process
from tests.waiting import until

WORKERS = 2


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def named(name, **fields):
    return {"name": name, "api_key": f"{name}-key"} | fields


async def ask(rig, name, body=None, path=CHAT, **headers):
    return await rig.post(body or chat(), path, headers=bearer(f"{name}-key") | headers)


async def get(rig, name, path):
    async with rig.client.get(path, headers=bearer(f"{name}-key")) as reply:
        return reply.status, await reply.json()


async def code(reply):
    return reply.status, (await reply.json())["error"]["code"]


@pytest.fixture
def finished(monkeypatch):
    """Each request's client and priority, as observers hear of them."""
    seen, on_finish = [], Metrics.on_finish

    def record(metrics, exchange):
        seen.append((exchange.client.name, exchange.client.weight, exchange.priority))
        on_finish(metrics, exchange)

    monkeypatch.setattr(Metrics, "on_finish", record)
    return seen


@in_one_process
async def test_a_key_names_its_client_and_never_reaches_an_engine(rig, finished):
    await rig.start(1, api_key=["plain-key"], clients=[named("a", weight=3), named("b")])
    assert (await ask(rig, "a")).status == (await ask(rig, "plain")).status == 200
    assert (await rig.post(chat(), headers=bearer("no") | {"x-api-key": "b-key"})).status == 200
    assert finished == [("a", 3, "normal"), ("anonymous", 1, "normal"), ("b", 1, "normal")]
    assert "-key" not in str([each.headers for each in rig.engines[0].received])


async def test_named_keys_alone_close_the_router(rig):
    await rig.start(1, clients=[named("a")], admin_key=ADMIN_KEY)
    assert (await rig.post(chat())).status == (await ask(rig, "b")).status == 401
    for path in ("/status.json", "/v1/models"):
        assert [(await get(rig, name, path))[0] for name in "ab"] == [200, 401]
    assert (await get(rig, "a", "/admin/engines"))[0] == 401


async def test_an_engine_that_wants_the_clients_own_key_is_down(rig, caplog):
    caplog.set_level("INFO")
    rig.engines = [await rig.new_engine("e", key="a-key")]
    await rig.new_router(healthy=0, clients=[named("a")])
    await until(lambda: "set --engine-api-key" in caplog.text)


@in_one_process
async def test_the_header_sets_a_priority_up_to_the_keys_own(rig, finished):
    clients = [named("people", priority="High"), named("batch", priority="low")]
    await rig.start(1, api_key=["plain-key"], clients=clients)
    expected = {
        "people": ["high", "high", "normal", "low"],
        "plain": ["normal", "normal", "normal", "low"],
        "batch": ["low", "low", "low", "low"],
    }
    for name, priorities in expected.items():
        await ask(rig, name)
        for value in ("HIGH", "Normal", "low"):
            await ask(rig, name, **{"X-Limpet-Priority": value})
        assert [priority for *_, priority in finished[-4:]] == priorities
    assert not any("x-limpet-priority" in each.headers for each in rig.engines[0].received)


async def test_the_header_needs_no_key_and_a_browser_may_send_it(rig, finished):
    await rig.start(1, allowed_origins=["*"])
    for value in ("high", "low", "urgent"):
        reply = await rig.post(chat(), headers={"x-limpet-priority": value})
    assert [priority for *_, priority in finished[:2]] == ["normal", "low"]
    assert await code(reply) == (400, "invalid_priority")
    assert "high, normal or low" in await reply.text()
    asked = {"Access-Control-Request-Headers": "x-limpet-priority", "Origin": "http://a"}
    reply = await rig.client.options(
        CHAT, headers=asked | {"Access-Control-Request-Method": "POST"}
    )
    assert reply.headers["Access-Control-Allow-Headers"] == "x-limpet-priority"


async def test_a_key_uses_and_sees_only_its_models(rig):
    rig.engines = [await rig.new_engine("e", models=["m", "secret", "eye:latest"])]
    await rig.new_router(clients=[named("a", models=["m", "eye"]), named("b")])
    adapters = chat(lora_path="secret"), chat(lora_path=["m", "secret"]), chat(lora=[{"id": 0}])
    twice = b'{"model": "m", "model": "secret"}'
    for body in (chat(model="secret"), chat(model="unknown"), {"messages": []}, twice, *adapters):
        assert await code(await ask(rig, "a", body)) == (403, "model_not_allowed")
    assert (await ask(rig, "a", path=f"{CHAT}?model=secret")).status == 403
    assert (await ask(rig, "a", chat(model="secret"), "/v1/responses/compact")).status == 404
    assert (await get(rig, "a", "/props"))[0] == 403
    assert not rig.engines[0].received

    assert (await ask(rig, "a")).status == (await ask(rig, "b", chat(model="secret"))).status == 200
    for path in ("/version", "/v1/models/m", "/v1/models/eye"):
        assert (await get(rig, "a", path))[0] == 200
    assert (await get(rig, "a", "/v1/models/secret"))[0] == 404
    for name, models in {"a": ["m", "eye:latest"], "b": ["m", "secret", "eye:latest"]}.items():
        assert [card["id"] for card in (await get(rig, name, "/v1/models"))[1]["data"]] == models


async def test_a_key_whose_model_nobody_lists_does_not_reach_the_only_other_one(rig):
    await rig.start(1, clients=[named("a", models=["gone"]), named("b")])
    assert (await ask(rig, "b", chat(model="gone"))).status == 200
    assert await code(await ask(rig, "a", chat(model="gone"))) == (404, "model_not_found")


async def test_requests_at_once_are_limited_for_each_client(rig):
    await rig.start(1, clients=[named("a", max_concurrent=2), named("b", max_concurrent=1)])
    release = rig.engines[0].hold()
    held = [rig.post_soon(chat(), headers=bearer(f"{name}-key")) for name in "aab"]
    await until(lambda: rig.engines[0].open_requests == 3)
    for _ in range(3):  # a refusal gives back no place
        reply = await ask(rig, "a")
        assert await code(reply) == (429, "concurrency_limit_exceeded")
        assert reply.headers["Retry-After"] == "1"
    release.set()
    assert [reply.status for reply in await asyncio.gather(*held)] == [200] * 3
    assert (await ask(rig, "a")).status == 200


@in_one_process
async def test_every_ending_gives_back_its_place(rig, finished, monkeypatch):
    await rig.start(1, clients=[named("a", max_concurrent=1, models="m")], max_body_mb=0.01)
    [engine] = rig.engines
    assert (await ask(rig, "a", chat(model="other"))).status == 403
    assert (await ask(rig, "a", chat(text="x" * 20_000))).status == 413
    with monkeypatch.context() as patch:
        patch.setattr("limpet.router.datapath.inspection.scope_body", lambda *_: 1 / 0)
        assert (await ask(rig, "a")).status == 500

    reader, writer = await rig.connect()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nx-api-key: a-key\r\nContent-Length: 99\r\n"
    writer.write(head.encode() + b"Expect: 100-continue\r\n\r\n")
    assert b"100 Continue" in await reader.readline()
    writer.close()
    await until(lambda: len(finished) == 4)

    engine.hold()
    left = rig.post_soon(chat(), headers=bearer("a-key"))
    await until(lambda: engine.open_requests)
    left.cancel()
    await until(lambda: len(finished) == 5)
    engine.answer = engine.ok
    assert (await ask(rig, "a")).status == 200


async def test_a_client_that_is_still_uploading_gets_its_429(rig):
    await rig.start(1, clients=[named("a", max_concurrent=1)])
    rig.engines[0].hold()
    rig.post_soon(chat(), headers=bearer("a-key"))
    await until(lambda: rig.engines[0].open_requests)

    def upload():
        with openai.OpenAI(base_url=f"{rig.router.url}/v1", api_key="a-key", max_retries=0) as sdk:
            sdk.chat.completions.create(**chat(text="x" * 30_000_000))

    with pytest.raises(openai.RateLimitError):
        await asyncio.to_thread(upload)
    with pytest.raises(aiohttp.ClientResponseError, match="429"):
        await rig.post(b"x" * 30_000_000, headers=bearer("a-key"), raise_for_status=True)


@pytest.mark.parametrize(("cost", "served"), [(10, 20), (100_000, 3)])
async def test_a_burst_waits_for_its_estimates_to_settle_and_cannot_overspend(rig, cost, served):
    await rig.start(1, clients=[named("a", tokens_per_minute=60_000)])
    release, [engine] = asyncio.Event(), rig.engines

    async def answer(request):
        await release.wait()
        return web.json_response({"usage": {"prompt_tokens": cost}})

    engine.answer = answer
    body = chat(text="x" * 40_000, max_tokens="10000.0", n=2)  # about 30,000 tokens
    burst = [rig.post_soon(body, headers=bearer("a-key")) for _ in range(20)]
    await until(lambda: engine.open_requests == 3)  # the third, as soon as one token is back

    async def all_are_read():
        return await rig.metric("limpet_buffered_bytes") > 20 * 40_000

    await until(all_are_read)
    assert (engine.open_requests, any(each.done() for each in burst)) == (3, False)
    release.set()
    statuses = sorted(reply.status for reply in await asyncio.gather(*burst))
    assert statuses == [200] * served + [429] * (20 - served)


async def test_an_answer_with_no_limit_is_guessed_to_be_as_long_as_the_last_ones(rig):
    async def answer(request):
        return web.json_response({"usage": {"prompt_tokens": 1, "completion_tokens": 50_000}})

    [engine] = (await rig.start(1, clients=[named("a", tokens_per_minute=60_000)])).engines
    engine.answer = answer
    await ask(rig, "a")
    engine.hold()
    for _ in range(3):
        rig.post_soon(chat(), headers=bearer("a-key"))
    await until(lambda: engine.open_requests)
    await ask(rig, "a", b"{")  # by its end, the others have been read
    assert engine.open_requests == 1


TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'
LITTLE = b'data: {"usage": {"input_tokens": 1, "output_tokens": 1}}\n\n'


@pytest.mark.parametrize(
    ("fields", "events", "hangs_up"),
    [
        ({"a_field_of_its_own": "some words " * 9000}, [TOKEN], False),
        ({"stream": True}, [TOKEN] * 9000, False),
        (
            {"stream": True, "stream_interval": 9000},
            [TOKEN.replace(b'"a"', b'"%b"' % (b"word" * 9000))],
            False,
        ),
        ({"stream": True}, [LITTLE, TOKEN], True),
        ({}, [], True),
    ],
    ids=["unread prompt", "no usage", "long events", "cut stream", "cut before any byte"],
)
async def test_what_an_engine_computes_is_charged_though_it_gives_no_count(
    rig, finished, fields, events, hangs_up
):
    [engine] = (await rig.start(1, clients=[named("a", tokens_per_minute=600)])).engines
    rig.router.fleet.engines[0].pace = 10**9  # so that any time at all is a whole answer
    forever = [lambda _: asyncio.Event().wait()] * hangs_up
    stream(engine, *events, *forever)
    body, headers = chat(max_tokens=9000, **fields), bearer("a-key")
    posting = asyncio.ensure_future(rig.client.post(CHAT, json=body, headers=headers))
    if not events:
        await until(lambda: engine.open_requests)
        posting.cancel()
    else:
        (await posting).close() if hangs_up else await (await posting).read()
    await until(lambda: finished)
    assert 700 < int((await ask(rig, "a")).headers["Retry-After"]) < 1300


async def test_a_failed_request_costs_no_tokens(rig):
    await rig.start(1, clients=[named("a", tokens_per_minute=60)])
    rig.engines[0].fail_with(400)
    assert [(await ask(rig, "a", chat(text="x" * 4000))).status for _ in range(2)] == [400, 400]


async def test_the_engines_count_settles_the_quota_and_retry_after_is_true(rig):
    async def answer(request):
        return web.json_response({"usage": {"prompt_tokens": 61_900, "completion_tokens": 0}})

    await rig.start(1, clients=[named("a", tokens_per_minute=60_000), named("b")])
    rig.engines[0].answer = answer
    assert (await ask(rig, "a")).status == 200
    reply = await ask(rig, "a")
    assert await code(reply) == (429, "rate_limit_exceeded")
    told = int(reply.headers["Retry-After"])
    assert told <= 2
    assert (await ask(rig, "b")).status == (await ask(rig, "a", path="/tokenize")).status == 200
    await asyncio.sleep(told)
    assert (await ask(rig, "a")).status == 200
    assert 55 < int((await ask(rig, "a")).headers["Retry-After"]) <= 62


def test_a_bucket_saves_up_one_minute_and_keeps_its_debt_under_a_new_limit():
    bucket = TokenBucket()
    bucket.set_limit(600, now=0)
    bucket.spend(899, now=1000)
    assert (bucket.wait(now=1000), bucket.wait(now=1010)) == (30, 20)
    bucket.set_limit(60, now=1010)
    assert bucket.wait(now=1010) == 740
    bucket.spend(-5000, now=1010)
    bucket.spend(60, now=1010)
    assert bucket.wait(now=1010) == 1
