"""Bad input gets an OpenAI-shaped error that names the cause, and the engine goes on."""

import asyncio

import openai
import pytest

from .pictures import file_of, noise, user
from .tiny_model import CONTEXT_LENGTH


def saying(*parts):
    return {"messages": [user(*parts)]}


PART = "messages[0].content[0]"
CASES = [
    (saying({"type": "text"}), PART, "needs `text`"),
    (saying("x" * CONTEXT_LENGTH), "messages", "maximum context length is 512"),
    (saying("x" * 2_000_000), "messages", "characters"),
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
    ({"n": 0}, "n", "greater than or equal to 1"),
    ({"n": 129}, "n", "128"),
    ({"top_k": -2}, "top_k", "-1"),
    ({"repetition_penalty": 0}, "repetition_penalty", "0.01"),
    ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "max_tokens"),
    ({"top_logprobs": 2}, "top_logprobs", "`logprobs`"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
    ({"logit_bias": {"cat": 1}}, "logit_bias.cat", "integer"),
    ({"logit_bias": {"-1": 1}}, "logit_bias.-1", "greater than or equal to 0"),
    ({"logit_bias": {"1": float("nan")}}, "logit_bias.1", "finite"),
    ({"logit_bias": {"99999": 1}}, "logit_bias", "token ids end at"),
    ({"stop_token_ids": [2**70]}, "stop_token_ids", "token ids end at"),
    ({"response_format": {"type": "yaml"}}, "response_format.type", "json_schema"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema.schema"),
    ({"tools": [{"type": "function"}]}, "tools", "vLLM"),
    ({"tool_choice": "required"}, "tool_choice", "vLLM"),
    ({"functions": [{"name": "f"}]}, "functions", "vLLM"),
    ({"guided_json": {}}, "guided_json", "response_format"),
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


@pytest.mark.parametrize(
    "rest",
    [
        b"Authorization: Bearer secret\x00\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nsecret\r\n",
        b"Content-Encoding: gzip\r\nContent-Length: 600000\r\n\r\nsecret, and no gzip",
    ],
)
async def test_broken_http_logs_no_error_and_so_quotes_nothing(engine, caplog, rest):
    reader, writer = await asyncio.open_connection("127.0.0.1", engine.url.rpartition(":")[2])
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: engine\r\n" + rest)
    assert b" 400 " in (await reader.read()).splitlines()[0]
    writer.close()
    assert [each.exc_text for each in caplog.records if each.levelname == "ERROR"] == []
