import asyncio
import gzip

import pytest
from aiohttp import web

from limpet.router.config.settings import RouterSettings
from tests.bodies import chat, encode, image
from tests.router.rig import CHAT, placed
from tests.waiting import until

WORKERS = 2


async def test_an_image_goes_home_whatever_the_question(rig):
    await rig.start()
    for seed in range(12):
        for text in ("Colour?", "Shape?"):
            reply = await rig.post(chat(image(seed), text=text))
            assert placed(reply) == (rig.ranking(image(seed))[0].name, "home")
    assert all(engine.received for engine in rig.engines)


@pytest.mark.parametrize(
    "body",
    [
        b'{ "new" :1.00,"messages":[{"role":"x","content":[{"type":"hologram"}]}], "a":"\\/"}',
        encode(chat(image(1, 3_000_000))),
        encode(chat(image(1, 15_000_000))),
        b'{"messages": [',
        b"\xff\xfe\x00",
        b"",
    ],
    ids=["unknown fields", "large", "over 16 MiB", "cut short", "binary", "empty"],
)
async def test_a_body_arrives_byte_for_byte(rig, body):
    await rig.start(1)
    assert (await rig.post(body, path=CHAT + "?a=%26&b")).status == 200
    [received] = rig.engines[0].received
    assert (received.body, received.target) == (body, CHAT + "?a=%26&b")


async def test_an_unreadable_body_goes_to_the_least_loaded_engine(rig):
    await rig.start(2)
    for busy, idle in (rig.engines, reversed(rig.engines)):
        release = busy.hold()
        held = rig.post_soon(chat(next(rig.images_at_home_on(busy))))
        await rig.until_metric("limpet_in_flight_requests", 1, engine=busy.name)
        assert placed(await rig.post(b"{oops")) == (idle.name, "least-loaded")
        release.set()
        await held


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_body_past_the_limit_gets_a_json_413(rig, chunked):
    await rig.start(1, max_body_mb=1)
    reply = await rig.post(b" " * (2**20 + 1), chunked=chunked or None)
    assert reply.status == 413
    assert "1 MiB" in (await reply.json())["error"]["message"]
    assert (await rig.post(b" " * 2**20, chunked=chunked or None)).status == 200
    assert len(rig.engines[0].received) == 1


async def test_end_to_end_headers_pass_both_ways(rig):
    await rig.start(1)
    packed = gzip.compress(b"an answer")

    async def answer(request):
        headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip")]
        return web.Response(body=packed, headers=[*headers, ("Keep-Alive", "timeout=5")])

    rig.engines[0].answer = answer
    sent = {"Authorization": "Bearer k", "X-Mine": "1", "Connection": "x-hop", "X-Hop": "1"}
    for _ in range(2):
        reply = await rig.post(chat(), headers=sent, skip_auto_headers=["User-Agent"])
    seen = rig.engines[0].received[-1].headers
    assert (seen["Authorization"], seen["X-Mine"]) == ("Bearer k", "1")
    assert not any(name in seen for name in ("X-Hop", "Cookie", "User-Agent"))
    assert reply.headers.getall("Set-Cookie") == ["a=1", "b=2"]
    assert "Keep-Alive" not in reply.headers
    assert (reply.content_length, await reply.read()) == (len(packed), b"an answer")


async def test_a_trace_stays_whole_across_a_retry(rig):
    await rig.start(2)
    trace = {
        "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01",
        "tracestate": "one=1,two=2",
        "baggage": "tenant=a",
    }
    rig.ranking(image(1))[0].fail_with(503)
    await rig.post(chat(image(1)), headers=trace)
    for [received] in (engine.received for engine in rig.engines):
        assert {name: received.headers[name] for name in trace} == trace


async def test_a_redirect_is_relayed_and_not_followed(rig):
    await rig.start(1)

    async def answer(request):
        return web.Response(status=307, headers={"Location": "/sleep"})

    rig.engines[0].answer = answer
    assert (await rig.post(chat())).status == 307
    assert len(rig.engines[0].received) == 1


async def test_a_request_id_is_kept_or_made(rig):
    await rig.start(1)
    kept = await rig.post(chat(), headers={"x-request-id": "mine"})
    made = await rig.post(chat())
    ids = [received.headers["x-request-id"] for received in rig.engines[0].received]
    assert ids == [kept.headers["x-request-id"], made.headers["x-request-id"]]
    assert ids[0] == "mine" != ids[1]
    assert "x-request-id" in (await rig.post(b"", path="/nowhere")).headers


async def test_a_stream_is_relayed_as_it_arrives(rig):
    await rig.start(1)
    first_was_read = asyncio.Event()

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        await first_was_read.wait()
        await response.write(b"data: [DONE]\n\n")
        return response

    rig.engines[0].answer = answer
    async with rig.client.post(CHAT, json=chat(stream=True)) as reply:
        assert await reply.content.readany() == b"data: 1\n\n"
        first_was_read.set()
        assert await reply.read() == b"data: [DONE]\n\n"


async def test_inference_routes_and_named_paths_are_forwarded(rig):
    await rig.start(1, extra_path=["/v1/ocr"])
    paths = ["/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank"]
    paths += ["/score", "/v1/audio/transcriptions", "/tokenize", "/generate", "/v1/ocr"]
    for path in paths:
        await rig.post(chat(), path=path)
    assert [received.target for received in rig.engines[0].received] == paths


async def test_harmless_routes_of_each_engine_are_forwarded(rig):
    await rig.start(1)
    posted = ["/cohere/v2/chat", "/v1/chat/completions/render", "/completion", "/apply-template"]
    read = ["/version", "/tokenizer_info", "/props"]
    for path in posted:
        await rig.post(chat(), path=path)
    for path in read:
        await rig.client.get(path)
    assert (await rig.post({}, path="/props")).status == 404
    assert [received.target for received in rig.engines[0].received] == posted + read


async def test_the_router_answers_ping_and_load_itself(rig):
    await rig.start(1, max_in_flight=1)
    rig.engines[0].hold()
    for _ in range(3):
        rig.post_soon(chat())
    await rig.until_metric("limpet_queued_requests", 2)
    assert await (await rig.client.get("/load")).json() == {"server_load": 3}
    assert [(await rig.client.request(how, "/ping")).status for how in ("GET", "POST")] == [200] * 2
    rig.engines[0].health = 500
    await rig.until_healthy(0)
    assert (await rig.client.get("/ping")).status == 503


@pytest.mark.parametrize(
    "path",
    [
        *("/pause_generation", "/continue_generation", "/slow_down", "/freeze_gc"),
        *("/hicache/storage-backend", "/clear_hicache_storage_backend", "/dumper/configure"),
        *("/load_lora_adapter_from_tensors", "/start_expert_distribution_record"),
        *("/update_weights_from_disk", "/prefix/set_trace_level/", "/add_external_corpus"),
    ],
)
def test_an_admin_route_of_sglang_cannot_be_added(path):
    with pytest.raises(ValueError, match="changes a server"):
        RouterSettings(extra_path=[path])


@pytest.mark.parametrize("path", ["/server_info", "/get_server_info", "/prefix/server_info/"])
def test_a_route_that_shows_a_servers_settings_cannot_be_added(path):
    with pytest.raises(ValueError, match="secrets"):
        RouterSettings(extra_path=[path])


async def test_the_probe_asks_for_the_path_that_is_set(rig):
    rig.engines = [engine := await rig.new_engine("e0", health=500)]
    await rig.new_router(health_path="/v1/health/ready")
    assert engine.received[0].target == "/v1/health/ready"
    engine.fail_with(503)
    await rig.until_healthy(0)


@pytest.mark.parametrize("body_id", ["mine", "two\r\nlines"])
async def test_a_made_up_id_does_not_replace_the_one_in_the_body(rig, body_id):
    await rig.start(1)
    reply = await rig.post(chat(request_id=body_id))
    assert (reply.headers["x-request-id"] == body_id) == (body_id == "mine")
    await rig.post(chat(request_id=body_id), headers={"x-request-id": "header"})
    sent = [received.headers.get("x-request-id") for received in rig.engines[0].received]
    assert sent == [None, "header"]


async def test_no_spelling_reaches_a_route_that_changes_a_server(rig):
    await rig.start(1)
    for target in [
        *("/sleep", "/collective_rpc", "/v1/load_lora_adapter", "//sleep", "/SLEEP", "/%73leep"),
        *(f"{CHAT}/../../../sleep", f"{CHAT}/%2e%2e/%2e%2e/%2e%2e/sleep", f"{CHAT}%2f..%2fsleep"),
        *(f"/sleep?{CHAT}", f"/sleep#{CHAT}", f"/sleep;{CHAT}", f"//sleep{CHAT}/.."),
        *("/v1/responses/../../sleep", "/v1/responses/..%2f..%2fsleep", "/v1/responses/.."),
        "/v1/models/../load_lora_adapter",
        f"http://127.0.0.1:{rig.engines[0].port}/sleep",
    ]:
        request = f"POST {target} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
        assert (await rig.send_raw(request.encode())).startswith(b"HTTP/1.1 404"), target
    assert rig.engines[0].received == []


async def test_a_dead_engine_is_skipped_and_gets_its_images_back(rig):
    await rig.start()
    home, second, _ = rig.ranking(image(1))
    home.kill()
    assert placed(await rig.post(chat(image(1)))) == (second.name, "failover")
    await rig.until_healthy(2)
    await home.start()
    await rig.until_healthy(3)
    assert placed(await rig.post(chat(image(1)))) == (home.name, "home")


async def test_readiness_follows_the_engines_and_liveness_does_not(rig):
    async def statuses():
        return [(await rig.client.get(path)).status for path in ("/health", "/ready", "/v1/models")]

    await rig.start(1)
    assert await statuses() == [200, 200, 200]
    rig.engines[0].health = 503
    await rig.until_healthy(0)
    assert await statuses() == [200, 503, 503]


async def test_an_engine_with_no_health_route_is_judged_by_its_model_list(rig):
    rig.engines = [await rig.new_engine("e0")]
    rig.engines[0].health = 404
    await rig.new_router()
    assert (await rig.post(chat())).status == 200


async def test_metrics_count_requests_under_bounded_labels(rig):
    await rig.start(1)
    await rig.post(chat(image(1)), path=CHAT + "?secret")
    await rig.post(b"", path="/secret")
    await until(lambda: rig.metric("limpet_requests_total", engine="e0", route=CHAT, status="200"))
    assert await rig.metric("limpet_decisions_total", reason="home") == 1
    assert await rig.metric("limpet_time_to_first_byte_seconds_count", engine="e0") == 1
    assert await rig.metric("limpet_request_duration_seconds_count", engine="e0") == 1
    assert await rig.metric("limpet_in_flight_requests") == 0
    assert "secret" not in await (await rig.client.get("/metrics")).text()
