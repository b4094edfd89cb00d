"""What load balancers, nginx and single sign-on in front of a router need from it."""

import asyncio
import shutil
import socket

import anthropic
import openai
import pytest
from aiohttp import web

from tests.bodies import chat, encode
from tests.ports import free_port
from tests.router.faults import EVENTS, head, stream, until_nothing_is_held
from tests.router.rig import ADMIN_KEY, CHAT
from tests.router.test_cut_streams import anthropic_messages, event, openai_chat, openai_responses
from tests.router.timed import DONE, TOKEN, on_virtual_clock
from tests.waiting import until

COMMENT = b": waiting\n\n"
NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    server { listen 127.0.0.1:%d; location / { proxy_pass %s; } }
}
"""


@on_virtual_clock
async def test_a_stream_that_waits_gets_comments_and_can_still_move(rig):
    await rig.start(2, admin_key=ADMIN_KEY)
    await rig.admin("POST", "pause")
    body, began = chat(b"page", stream=True), rig.now
    first, second = rig.ranking(b"page")
    first.fail_with(500)
    async with rig.client.post(CHAT, json=body, timeout=None) as reply:
        times = []
        for _ in range(4):
            assert await reply.content.readexactly(len(COMMENT)) == COMMENT
            times.append(round(rig.now - began))
        await rig.admin("POST", "resume")
        assert await reply.read() == TOKEN * 8 + DONE
    assert times == [25, 40, 55, 70]
    assert (len(first.received), len(second.received)) == (1, 1)
    assert reply.content_type == "text/event-stream"
    assert "x-request-id" in reply.headers
    assert "x-limpet-engine" not in reply.headers


@on_virtual_clock
async def test_a_shorter_wait_or_an_answer_that_is_no_stream_gets_none(rig):
    await rig.start(1, seats=1)
    results = await asyncio.gather(rig.ask(seconds=20), rig.ask(stream=True), rig.ask(seconds=90))
    assert [(each.is_whole, each.engine) for each in results] == [(True, "e0")] * 3


def delay_answers(engine):
    """Makes its current answer come late enough for the router to send a comment first."""
    answer = engine.answer

    async def answer_late(request):
        await asyncio.sleep(26)
        return await answer(request)

    engine.answer = answer_late


@pytest.mark.parametrize(
    ("client", "events", "error"),
    [
        (openai_chat, TOKEN + DONE, openai.APIError),
        (openai_responses, event("response.completed", response={}), openai.APIError),
        (anthropic_messages, event("message_stop"), anthropic.APIError),
    ],
    ids=["chat", "responses", "messages"],
)
@on_virtual_clock
async def test_the_sdks_skip_the_comments_and_raise_on_a_late_failure(rig, client, events, error):
    [engine] = (await rig.start(1, queue_timeout=0.05)).engines

    async def read():
        delay_answers(engine)
        return [item async for item in client(rig.router.url)]

    stream(engine, events)
    assert len(await read()) == 1
    engine.fail_with(400)
    with pytest.raises(error, match="e0") as raised:
        await read()
    assert getattr(raised.value, "status_code", 200) == 200
    engine.fail_with(429)
    with pytest.raises(error, match="No engine could take"):
        await read()
    await until_nothing_is_held(rig)
    assert await rig.metric("limpet_requests_total", status="400") == 1


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@on_virtual_clock
async def test_a_whole_stream_with_a_length_follows_the_comments(rig, version):
    async def answer(request):
        return web.Response(body=TOKEN + DONE, content_type="text/event-stream")

    (await rig.start(1)).engines[0].answer = answer
    delay_answers(rig.engines[0])
    body = encode(chat(stream=True))
    reply = await rig.send_raw(head(len(body), version=version) + body)
    assert reply.index(COMMENT) < reply.index(TOKEN + DONE)
    assert b"error" not in reply


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
async def test_stock_nginx_passes_each_token_on_at_once(rig, tmp_path):
    [engine], finish, port = (await rig.start(1)).engines, asyncio.Event(), free_port()
    stream(engine, TOKEN, lambda _: finish.wait(), DONE)
    (tmp_path / "nginx.conf").write_text(NGINX % (port, rig.router.url))
    flags = "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"
    nginx = await asyncio.create_subprocess_exec("nginx", *flags)
    rig.push_async_callback(nginx.wait)
    rig.callback(nginx.kill)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    await until(is_listening)
    async with rig.client.post(f"http://127.0.0.1:{port}{CHAT}", json=chat(stream=True)) as reply:
        assert await reply.content.readexactly(len(TOKEN)) == TOKEN
        finish.set()
        assert await reply.read() == DONE


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
async def test_the_ipv6_wildcard_takes_ipv4_too(rig):
    rig.engines = []
    port = free_port()

    async def use_ipv4(_, engines, use=rig.use):
        await use(f"http://127.0.0.1:{port}", engines)

    rig.use = use_ipv4
    await rig.new_router(host="::", port=port, api_key=["k"])
    assert (await rig.client.get("/health")).status == 200


@pytest.mark.parametrize(
    ("sizes", "status"),
    [([9000], 200), ([65_536], 200), ([8000] * 8, 200), ([70_000], 431), ([8000] * 60, 431)],
)
async def test_headers_of_up_to_64_kib_work(rig, sizes, status):
    [engine] = (await rig.start(1)).engines
    body, lines = encode(chat()), [f"x-{n}: {'a' * size}" for n, size in enumerate(sizes)]
    reader, writer = await rig.connect()
    for sent, expected in ((head(len(body)), 200), (head(len(body), *lines), status)):
        writer.write(sent.replace(b"Connection: close\r\n", b"") + body)
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 %d" % expected)
    assert [len(each.headers.get("x-0", "")) for each in engine.received[1:]] == sizes[:1] * (
        status == 200
    )


async def test_a_stray_slash_in_a_known_path_works_and_opens_no_other(rig):
    [engine] = (await rig.start(1)).engines

    async def status(method, path):
        request = f"{method} {path} HTTP/1.1\r\nHost: limpet\r\nConnection: close\r\n\r\n"
        return int((await rig.send_raw(request.encode()))[9:12])

    for path in ("/v1/models/", "/v1//models", "//health", "/ready/", "/v1/models/m"):
        assert await status("GET", path) == 200
    for path in (f"{CHAT}/?a=//", f"/{CHAT}", "/v1//chat/completions"):
        assert await status("POST", path) == 200
    assert [each.target for each in engine.received] == [f"{CHAT}?a=//", CHAT, CHAT]
    for path in ("/sleep/", f"{CHAT}/../../../sleep", f"{CHAT}/.", f"{CHAT}%2F", "//"):
        assert await status("POST", path) == 404


@on_virtual_clock
async def test_a_silence_in_the_middle_of_a_stream_gets_comments_between_its_events(rig):
    [engine] = (await rig.start(1)).engines
    half = len(TOKEN) // 2
    stream(engine, TOKEN + TOKEN[:half], lambda _: asyncio.sleep(100), TOKEN[half:] + DONE)
    async with rig.client.post(CHAT, json=chat(stream=True), timeout=None) as reply:
        assert await reply.read() == TOKEN + COMMENT * 5 + TOKEN + DONE


@pytest.mark.parametrize("wait", [0, 30])
@on_virtual_clock
async def test_a_gzipped_stream_arrives_whether_or_not_it_was_opened_early(rig, wait):
    async def answer(request):
        await asyncio.sleep(wait)
        response = web.StreamResponse(headers=EVENTS)
        response.enable_compression(web.ContentCoding.gzip)
        await response.prepare(request)
        await response.write_eof(TOKEN + DONE)
        return response

    [engine] = (await rig.start(1)).engines
    engine.answer = answer
    async with rig.client.post(CHAT, json=chat(stream=True), timeout=None) as reply:
        assert await reply.read() == COMMENT * bool(wait) + TOKEN + DONE
    assert engine.received[0].headers["Accept-Encoding"] == "identity"
