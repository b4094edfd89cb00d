"""Replies on their way to clients that are old, slow, or quick to leave."""

import asyncio
import socket
import sys

import pytest
from aiohttp import web

from tests.bodies import chat
from tests.router.faults import EVENTS, head, stream, until_nothing_is_held

LARGE = b"".join(b"data: %08d%b\n\n" % (n, b"a" * 4000) for n in range(3000))
OLD_REQUEST = (
    b"POST /v1/completions HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n"
)


def answer_with(engine, headers, body, then=None):
    async def answer(request):
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        await response.write(body)
        if then:
            await then(request)
        return response

    engine.answer = answer


async def test_an_http_1_0_client_gets_a_stream_with_no_chunks_and_then_a_close(rig):
    await rig.start(1)
    stream(rig.engines[0], b"data: 1\n\n", lambda _: asyncio.sleep(0.01), b"data: [DONE]\n\n")
    reply = await rig.send_raw(OLD_REQUEST)
    assert reply.partition(b"\r\n\r\n")[2] == b"data: 1\n\ndata: [DONE]\n\n"


@pytest.mark.parametrize("headers", [EVENTS, {}])
async def test_an_http_1_0_client_can_tell_that_a_reply_was_cut(rig, headers):
    await rig.start(1)
    answer_with(rig.engines[0], headers, b"data: 1\n\n", lambda _: asyncio.Event().wait())
    reader, writer = await rig.connect()
    writer.write(OLD_REQUEST)
    await reader.readuntil(b"data: 1\n\n")
    rig.engines[0].kill()
    if headers:
        assert (await reader.read()).startswith(b"event: error\n")
    else:
        with pytest.raises(ConnectionResetError):
            await reader.read()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows progress this fine")
@pytest.mark.parametrize("headers", [EVENTS, {"Content-Length": str(len(LARGE))}])
async def test_a_client_that_reads_slowly_but_steadily_gets_it_all(rig, silence_clock, headers):
    await rig.start(1, client_timeout=0.4, request_timeout=0.8)
    answer_with(rig.engines[0], headers, LARGE)

    # On the router's own loop, so that whatever stalls this client stalls the router's timers too.
    reply, loop = bytearray(), asyncio.get_running_loop()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        client.setblocking(False)
        await loop.sock_connect(client, (rig.address[0], int(rig.address[1])))
        await loop.sock_sendall(client, head(2, version="1.0") + b"{}")
        while piece := await loop.sock_recv(client, 2**16):
            reply += piece
            if silence_clock.now < 1.2:
                await asyncio.sleep(0.02)
                silence_clock.now += 0.02
    is_whole = reply.partition(b"\r\n\r\n")[2] == LARGE
    assert is_whole
    await until_nothing_is_held(rig)


async def test_a_client_that_leaves_at_the_last_event_keeps_its_usage(rig):
    usage = b'data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 1}}\n\n'
    await rig.start(1)
    stream(
        rig.engines[0],
        b"data: 1\n\n",
        usage + b"data: [DONE]\n\n",
        lambda _: asyncio.Event().wait(),
    )
    async with rig.client.post("/v1/chat/completions", json=chat(stream=True)) as reply:
        await reply.content.readuntil(b"[DONE]\n\n")
        reply.close()
    await rig.until_metric("limpet_client_prompt_tokens_total", 7)
    assert await rig.metric("limpet_requests_total", status="200") == 1
