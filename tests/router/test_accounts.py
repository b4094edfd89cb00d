"""Who used what, in the metrics, the status and the access log."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from aiohttp import web

from limpet.router.clients import usage as usage_ledger
from tests.bodies import chat, encode
from tests.router.rig import ADMIN_KEY, CHAT, METRICS_KEY
from tests.router.test_access_log import entries
from tests.router.test_usage import COUNTED, OPENAI, events
from tests.waiting import until

CLIENTS = [{"name": "people", "api_key": "a", "priority": "high"}, {"name": "ocr", "api_key": "b"}]
PEOPLE, OCR = {"x-api-key": "a"}, {"x-api-key": "b"}
OPERATOR = {"x-api-key": METRICS_KEY}
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "replies_without_usage")


def report_usage(engine):
    async def answer(request):
        return web.json_response({"usage": OPENAI})

    engine.answer = answer


async def counts(rig, **labels):
    return [await rig.metric(f"limpet_client_{name}_total", **labels) for name in COUNTS]


async def scrape(rig):
    return await (await rig.client.get("/metrics", headers=OPERATOR)).text()


async def test_each_client_and_model_has_its_own_counts(rig, tmp_path):
    rig.engines = [await rig.new_engine("e", models=["m", "n"])]
    await rig.new_router(clients=CLIENTS, access_log=(log := tmp_path / "log"))
    assert 'limpet_client_requests_total{client="ocr",model="n"} 0' in await scrape(rig)
    await rig.post(chat(model="m"), headers=OCR)
    report_usage(rig.engines[0])
    for headers, model in [(OCR, "m"), (OCR, "m"), (OCR, "n"), (PEOPLE, "m")]:
        await rig.post(chat(model=model), headers=headers)

    assert await counts(rig, client="ocr", model="m") == [3, 180, 128, 14, 1]
    assert await counts(rig, client="people") == await counts(rig, model="n") == [1, 90, 64, 7, 0]
    usage = (await (await rig.client.get("/status.json", headers=OPERATOR)).json())["usage"]
    assert [(each["client"], each["model"], each["output_tokens"]) for each in usage] == [
        ("ocr", "m", 14),
        ("ocr", "n", 7),
        ("people", "m", 7),
    ]
    first, *_, last = await entries(log, 5)
    fields = ("client", "priority", "prompt_tokens", "cached_tokens", "output_tokens")
    assert [first[name] for name in fields] == ["ocr", "normal", None, None, None]
    assert [last[name] for name in fields] == ["people", "high", 90, 64, 7]


@pytest.mark.parametrize(
    ("key", "seen"),
    [
        *((key, set()) for key in ("", "wrong")),
        *(("a", {"people"}), ("b", {"ocr"}), ("plain", {"anonymous"})),
        *((key, {"people", "ocr", "anonymous"}) for key in (ADMIN_KEY, METRICS_KEY)),
    ],
)
async def test_a_client_sees_only_its_own_figures(rig, key, seen):
    await rig.start(1, clients=CLIENTS, api_key=["plain"], admin_key=ADMIN_KEY)
    for each in ("a", "b", "plain"):
        await rig.post(chat(), headers={"x-api-key": each})
    headers = {"Authorization": f"Bearer {key}"}
    metrics = await (await rig.client.get("/metrics", headers=headers)).text()
    status = await (await rig.client.get("/status.json", headers=headers)).text()
    assert "limpet_requests_total{" in metrics
    for text in (metrics, status):
        assert {name for name in ("people", "ocr", "anonymous") if f'"{name}"' in text} == seen


async def test_the_metrics_key_opens_nothing_else(rig):
    await rig.start(1, clients=CLIENTS, admin_key=ADMIN_KEY)
    assert (await rig.post(chat(), headers=OPERATOR)).status == 401
    assert (await rig.client.post("/admin/pause", headers=OPERATOR)).status == 401


async def test_a_broken_edit_shows_until_it_is_mended(rig, tmp_path):
    (config := tmp_path / "limpet.yaml").write_text("clients: [{name: ocr, api_key: b}]")
    await rig.start(1, config=config)
    config.write_text("clients: [{name: secret-team, api_key_file: missing}]")
    await rig.until_metric("limpet_config_broken", 1)
    for headers in (OCR, OPERATOR):
        status = await (await rig.client.get("/status.json", headers=headers)).json()
        [cause] = status["causes"]
        assert (status["verdict"], "earlier keys" in cause) == ("degraded", True)
        assert ("line 1: clients: secret-team" in cause) == (headers is OPERATOR)
    config.write_text("clients: [{name: ocr, api_key: c}]")
    await rig.until_metric("limpet_config_broken", 0)


async def test_a_wait_is_put_down_to_its_client_and_priority(rig):
    await rig.start(1, clients=CLIENTS, admin_key=ADMIN_KEY)
    await rig.post(chat(), headers=OCR)
    await rig.admin("POST", "pause")
    held = rig.post_soon(chat(), headers=PEOPLE)
    await rig.until_metric("limpet_queued_requests", 1)
    await rig.admin("POST", "resume")
    await held
    waited = await rig.metric("limpet_client_wait_seconds_total", client="people")
    assert await rig.metric("limpet_priority_wait_seconds_sum", priority="high") == waited > 0
    assert await rig.metric("limpet_client_wait_seconds_total", client="ocr") == 0


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("application/json", COUNTED["after huge data"]),
        ("application/json", COUNTED["before token ids"]),
        ("text/event-stream", events(*[{"text": "long" * 50}] * 99, {"usage": OPENAI})),
    ],
    ids=["huge", "token ids", "stream"],
)
async def test_usage_is_found_however_a_reply_ends(rig, kind, reply):
    await rig.start(1)
    rest, last_bytes = reply[1000:-3], reply[-3:]
    is_read = asyncio.Event()

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": kind})
        await response.prepare(request)
        await response.write(reply[:1000])
        await is_read.wait()
        await response.write(rest)
        for byte in last_bytes:
            await rig.client.get("/health")  # so that the router reads each by itself
            await response.write(bytes([byte]))
        return response

    rig.engines[0].answer = answer
    response = await rig.client.post(CHAT, data=encode(chat()))
    is_read.set()
    assert await response.read() == reply
    assert await counts(rig) == [1, 90, 64, 7, 0]


async def test_only_an_answer_from_a_model_has_tokens_or_lacks_them(rig):
    [engine] = (await rig.start(1)).engines
    await rig.post(chat(), path="/tokenize")
    report_usage(engine)
    assert (await rig.client.get("/v1/responses/resp_1")).status == 200
    engine.fail_with(400)
    await rig.post(chat())
    assert await counts(rig) == [3, 0, 0, 0, 0]


async def test_no_request_can_add_a_label(rig):
    await rig.start(1, clients=CLIENTS)
    for number in range(3):
        await rig.post(chat(model=f"made-up-{number}"), headers=OCR)
        await rig.post(chat(), headers={"x-api-key": f"made-up-{number}"})
    assert "made-up" not in await scrape(rig)
    for client in ("ocr", "anonymous"):
        assert await rig.metric("limpet_client_requests_total", client=client, model="(other)") == 3


async def test_what_is_removed_is_scraped_for_a_while_and_then_goes(rig, tmp_path, monkeypatch):
    config = tmp_path / "limpet.yaml"
    config.write_text("clients: [{name: people, api_key: a}, {name: ocr, api_key: b}]")
    rig.engines = [engine := await rig.new_engine("e", models=["m", "old"])]
    await rig.new_router(config=config)
    for headers, model in [(PEOPLE, "m"), (PEOPLE, "old"), (OCR, "m")]:
        await rig.post(chat(model=model), headers=headers)
    engine.models = ["m"]
    config.write_text("clients: [{name: people, api_key: a}]")

    async def both_are_removed():
        is_refused = (await rig.client.get("/v1/models", headers=OCR)).status == 401
        return is_refused and await rig.metric("limpet_model_engines", model="old") == 0

    await until(both_are_removed)
    assert await rig.metric("limpet_client_requests_total") == 3
    five_minutes_on = SimpleNamespace(monotonic=lambda: time.monotonic() + 300)
    monkeypatch.setattr(usage_ledger, "time", five_minutes_on)
    assert await rig.metric("limpet_client_requests_total") == 1
    assert 'client="ocr"' not in await scrape(rig)
    assert 'model="old"' not in await scrape(rig)
