import asyncio
import itertools
import json

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from limpet.router.http.sse import EventSplitter
from tests.bodies import chat
from tests.router.faults import EVENTS, stream, until_nothing_is_held
from tests.router.rig import CHAT
from tests.router.timed import on_virtual_clock

WORKERS = 2

QUESTION = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}


def event(name, **data):
    return f"event: {name}\ndata: {json.dumps({'type': name, **data})}\n\n".encode()


async def openai_chat(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as client:
        async for item in await client.chat.completions.create(**QUESTION, stream=True):
            yield item


async def openai_responses(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as client:
        async for item in await client.responses.create(model="m", input="Hi", stream=True):
            yield item


async def anthropic_messages(url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="k", max_retries=0) as client:
        async for item in await client.messages.create(**QUESTION, stream=True):
            yield item


@pytest.mark.parametrize("ending", ["abort", "silence"])
@pytest.mark.parametrize("half_an_event", [b"", b'data: {"choices": [{"del'])
@pytest.mark.parametrize(
    ("client", "first", "error"),
    [
        (openai_chat, b'data: {"choices": []}\n\n', openai.APIError),
        (openai_responses, event("response.created", response={}), openai.APIError),
        (anthropic_messages, event("message_start", message={}), anthropic.APIError),
    ],
)
@on_virtual_clock
async def test_the_sdks_raise_on_a_cut_stream(rig, client, first, error, half_an_event, ending):
    await rig.start(2, request_timeout=3)
    began = asyncio.Event()

    async def end(request):
        await began.wait()
        if ending == "silence":
            await asyncio.Event().wait()
        request.transport.abort()

    for engine in rig.engines:
        stream(engine, first + half_an_event, end)
    items = client(rig.router.url)
    await anext(items)
    began.set()
    with pytest.raises(error, match="part-way"):
        await anext(items)
    assert sum(len(engine.received) for engine in rig.engines) == 1
    await until_nothing_is_held(rig)


@pytest.mark.parametrize(
    ("sent", "is_whole"),
    [
        (b"data: 1\n\ndata: [DONE]\n\n", True),
        (b"data: 1\n\ndata: [DONE]", True),
        (event("message_stop"), True),
        (b"data: 1\n\n", False),
        (b'data: 1\n\ndata: {"a"', False),
    ],
)
async def test_a_stream_without_framing_needs_its_final_event(rig, sent, is_whole):
    await rig.start(1)

    async def answer(request):
        request.transport.write(
            b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + sent
        )
        request.transport.close()
        return web.Response()

    rig.engines[0].answer = answer
    if is_whole:
        assert await (await rig.post(chat())).read() == sent
    else:
        with pytest.raises(aiohttp.ClientPayloadError):
            await rig.post(chat())


@pytest.mark.parametrize("headers", [EVENTS, {}, {"Content-Length": "9000000"}])
async def test_a_plain_client_sees_a_broken_reply(rig, headers):
    await rig.start(1)
    began = asyncio.Event()

    async def answer(request):
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        await began.wait()
        request.transport.abort()
        return response

    rig.engines[0].answer = answer
    async with rig.client.post(CHAT, json=chat()) as reply:
        await reply.content.readany()
        began.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()
    await rig.until_metric("limpet_requests_total", 1, status="502")


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 60)))
def test_events_come_out_whole_and_unchanged_however_they_are_chunked(newline, cuts):
    sent = b"event: a\ndata: 1\n\n: ping\n\ndata: 2\n\ndata: [DONE]\n\n".replace(b"\n", newline)
    splitter, edges = EventSplitter(), [0, *sorted(cuts), len(sent)]
    pieces = [splitter.feed(sent[start:end]) for start, end in itertools.pairwise(edges)]
    assert b"".join(pieces) == sent
    assert all(piece.endswith(newline * 2) for piece in pieces if piece)
