"""Bad input gets an OpenAI-shaped error that names the cause, and the engine goes on."""

import asyncio

import openai
import pytest
from PIL import Image

from .pictures import file_of, noise, user
from .tiny_model import CONTEXT_LENGTH


def saying(*parts):
    return {"messages": [user(*parts)]}


def at_url(url):
    return saying({"type": "image_url", "image_url": {"url": url}})


PART = "messages[0].content[0]"
CASES = [
    (saying(b"%PDF-1.7"), PART, "not an image"),
    (saying(b""), PART, "not an image"),
    (saying("Look", file_of(noise(1))[:-900]), "messages[0].content[1]", "truncated"),
    (saying(file_of(noise(1), "JPEG")[:-300]), PART, "truncated"),
    (saying(file_of(Image.new("1", (9000, 9000)))), PART, "80,000,000 pixels"),
    (at_url("data:image/png;base64,a*b!"), PART, "not valid base64"),
    (at_url("data:image/png;base64,é"), PART, "not valid base64"),
    (at_url("http://127.0.0.1:1/cat.png"), PART, "does not fetch"),
    (at_url("cat.png"), PART, "expected a data URL"),
    (saying({"type": "image_url", "uuid": "cat"}), PART, "uuid"),
    (saying({"type": "input_audio", "input_audio": {}}), PART, "input_audio"),
    (saying({"type": "text"}), PART, "needs `text`"),
    (saying("An <image> tag"), "messages", "may not contain <image>"),
    (saying("x" * CONTEXT_LENGTH), "messages", "maximum context length is 512"),
    (saying("x" * 2_000_000), "messages", "characters"),
    (saying(*[noise(1)] * 80), "messages", "maximum context length"),
    ({"max_tokens": CONTEXT_LENGTH}, "messages", "max_tokens is 512"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [{"role": "user"}]}, "messages[0]", "no content"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "valid"),
    ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0]", "tool calls"),
    ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0]", "role"),
    ({"max_tokens": 0}, "max_tokens", "greater than or equal to 1"),
    ({"temperature": -1}, "temperature", "greater than or equal to 0"),
    ({"temperature": float("nan")}, "temperature", "finite"),
    ({"top_p": 1.5}, "top_p", "less than or equal to 1"),
    ({"stop": [""]}, "stop[0]", "at least 1"),
    ({"n": 2}, "n", "does not support"),
    ({"logprobs": True}, "logprobs", "does not support"),
    ({"response_format": {"type": "json_object"}}, "response_format", "does not support"),
    ({"tools": [{"type": "function"}]}, "tools", "does not support"),
    ({"temprature": 0}, "temprature", "does not support"),
]


@pytest.mark.parametrize("stream", [False, True])
async def test_each_mistake_is_named_and_harms_nothing(engine, subtests, stream):
    good = user(noise(1), "What is this?")
    before = await engine.say(good)
    for change, param, cause in CASES:
        body = {"messages": [user("Hi")], "stream": stream} | change
        async with engine.http.post("/v1/chat/completions", json=body) as response:
            with subtests.test(cause):
                assert response.status == 400
                error = (await response.json())["error"]
                assert (error["type"], error["param"]) == ("invalid_request_error", param)
                assert cause in error["message"]
    assert await engine.say(good) == before
    assert await engine.metric("requests_total", outcome="refused") == len(CASES)
    assert await engine.metric("mm_cache_items") == 1
    assert await engine.metric("requests_waiting") == 0


async def test_a_body_that_is_no_request(engine):
    for body in [b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"model": "\\ud800"}', b"[" * 10_000]:
        async with engine.http.post("/v1/chat/completions", data=body) as response:
            assert response.status == 400
            assert (await response.json())["error"]["message"].startswith("request body: ")


async def test_a_prompt_that_is_too_long_costs_no_encoding(engine):
    with engine.encoder() as encoder, pytest.raises(openai.BadRequestError) as refusal:
        await engine.chat(user(noise(1), "x" * CONTEXT_LENGTH))
    assert (refusal.value.code, encoder.calls) == ("context_length_exceeded", 0)


async def test_another_models_name_gets_the_right_one(engine):
    with pytest.raises(openai.NotFoundError, match=engine.name):
        await engine.chat(user("Hi"), model="gpt-4o")


async def test_wrong_routes_get_json(engine):
    for path, status in [("/v1/embeddings", 404), ("/v1/chat/completions", 405)]:
        async with engine.http.get(path) as response:
            assert response.status == status
            assert path in (await response.json())["error"]["message"]


async def test_a_large_body_is_read_and_one_over_the_limit_is_refused_unread(engine):
    assert await engine.say(user(file_of(noise(1, (1500, 1500)), "BMP")))

    reader, writer = await asyncio.open_connection("127.0.0.1", engine.url.rpartition(":")[2])
    writer.write(
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 268435457\r\n\r\n"
    )
    reply = await reader.readuntil(b"}}")
    writer.close()
    assert reply.startswith(b"HTTP/1.1 413")
    assert b"256 MiB" in reply
