"""`limpet up` with two real engines."""

import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import count

import anthropic
import openai
import pytest

from tests.bodies import b64, data_url, image_part, user
from tests.cli.process import eventually
from tests.vllm.fleets import (
    ENGINES,
    MODEL,
    QUESTION,
    ask,
    client,
    engine_of,
    metric,
    picture,
)

PICTURE = picture("shared")
GREEDY = {"model": MODEL, "temperature": 0}


def on_engines(up, name):
    return sum(metric(up.engine_url(engine), name) for engine in ENGINES)


def chat(url):
    reply = ask(url, PICTURE, QUESTION, tokens=8).parse()
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def streamed_chat(url):
    chunks = ask(url, PICTURE, QUESTION, tokens=8, stream=True).parse()
    choices = [chunk.choices[0] for chunk in chunks]
    return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason


def completion(url):
    reply = client(url).completions.create(prompt="One, two, three,", max_tokens=8, **GREEDY)
    return reply.choices[0].text, reply.usage.total_tokens


def response(url):
    content = [
        {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"},
        {"type": "input_text", "text": QUESTION},
    ]
    reply = client(url).responses.create(
        input=[{"role": "user", "content": content}], max_output_tokens=8, **GREEDY
    )
    return reply.output_text, reply.usage.total_tokens


def anthropic_message(url):
    source = {"type": "base64", "media_type": "image/png", "data": b64(PICTURE)}
    reply = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages.create(
        model=MODEL,
        messages=[user({"type": "image", "source": source}, QUESTION)],
        max_tokens=8,
        extra_body={"temperature": 0},
    )
    return reply.content[0].text, reply.stop_reason


def schema(url):
    colours = {"type": "string", "enum": ["red", "green", "blue"]}
    reply = client(url).chat.completions.create(
        messages=[user(image_part(PICTURE), QUESTION)],
        response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": colours}},
        max_tokens=16,
        **GREEDY,
    )
    text = reply.choices[0].message.content
    assert json.loads(text) in colours["enum"]
    return text, reply.usage.total_tokens


@pytest.mark.parametrize(
    "call", [chat, streamed_chat, completion, response, anthropic_message, schema]
)
def test_a_routed_answer_equals_a_direct_one(up, call):
    routed = call(up.url)
    assert all(routed)
    assert routed == call(up.engine_url("engine-0"))


def test_a_uuid_finds_its_image_again_and_an_unknown_one_is_refused(up):
    def by_name(uuid):
        return {"type": "image_url", "image_url": None, "uuid": uuid}

    first = ask(up.url, image_part(picture("named")) | {"uuid": "named"}, QUESTION)
    routed = ask(up.url, by_name("named"), QUESTION)
    # The engine knows the image by a digest of that uuid, so it is asked with the image itself.
    direct = ask(up.engine_url(engine_of(first)), picture("named"), QUESTION)
    assert len({each.parse().choices[0].message.content for each in (first, routed, direct)}) == 1
    with pytest.raises(openai.BadRequestError, match="Cache miss"):
        ask(up.url, by_name("never sent"), QUESTION)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work(up, stream):
    tokens, before = 1900, on_engines(up, "vllm:generation_tokens_total")
    body = {"prompt": "Once", "max_tokens": tokens, "ignore_eos": True, "stream": stream, **GREEDY}
    with closing(HTTPConnection("127.0.0.1", up.port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        eventually(lambda: on_engines(up, "vllm:num_requests_running") == 1)
    eventually(lambda: on_engines(up, "vllm:num_requests_running") == 0)
    assert 0 < on_engines(up, "vllm:generation_tokens_total") - before < tokens
    assert metric(up.url, "limpet_in_flight_requests") == 0


def test_the_routers_counters_agree_with_the_engines(up):
    def answered(engine):
        return (
            metric(up.url, "limpet_requests_total", engine=engine, status="200"),
            # Answers of 4 tokens, which leaves out any probe that a slow engine was sent.
            metric(up.engine_url(engine), "vllm:request_params_max_tokens_bucket", le="5.0"),
        )

    def cache_counters_agree():
        return all(
            metric(up.url, f"limpet_cache_{kind}_total", engine=engine, cache=cache)
            == metric(up.engine_url(engine), f"vllm:{cache}_cache_{kind}_total")
            for engine in ENGINES
            for cache in ("mm", "prefix")
            for kind in ("hits", "queries")
        )

    before = {engine: answered(engine) for engine in ENGINES}
    hits = on_engines(up, "vllm:mm_cache_hits_total")
    homes = [engine_of(ask(up.url, picture(seed), QUESTION)) for seed in "abc" * 2]
    assert homes[:3] == homes[3:]
    for engine, (routed, finished) in before.items():
        expected = (routed + homes.count(engine), finished + homes.count(engine))
        eventually(lambda: answered(engine) == expected)  # noqa: B023
    assert on_engines(up, "vllm:mm_cache_hits_total") == hits + 3
    eventually(cache_counters_agree)


def test_probes_stay_out_of_the_engines_logs(up):
    ask(up.url, "Hello")
    eventually(lambda: '"POST /v1/chat/completions' in up.output)
    assert not re.search(r'"GET /(health|metrics|v1/models)', up.output)


@contextmanager
def under_load(up, streams):
    """A client for each of `streams` asks without pause. Every answer must be whole."""
    engines, is_over, numbers = [], threading.Event(), count()

    def keep_asking(stream):
        while not is_over.is_set():
            reply = ask(up.url, f"Count from {next(numbers)}.", tokens=16, stream=stream)
            *_, last = reply.parse() if stream else [reply.parse()]
            assert last.choices[0].finish_reason == "length"
            engines.append(engine_of(reply))

    with ThreadPoolExecutor(len(streams)) as pool:
        clients = [pool.submit(keep_asking, stream) for stream in streams]
        try:
            eventually(lambda: set(engines) == set(ENGINES) or any(c.done() for c in clients))
            yield
            so_far = len(engines)
            eventually(lambda: len(engines) > so_far + 8 or any(c.done() for c in clients))
        finally:
            is_over.set()
            for each in clients:
                each.result()


def test_no_request_is_lost_to_sigterm_not_even_a_stream(up):
    url = up.engine_url("engine-0")
    with under_load(up, streams=[False, True] * 3):
        # One long answer keeps the engine draining, so that new requests meet it in that state.
        chunks = ask(url, "Tell a story.", tokens=100, stream=True).parse()
        next(chunks), next(chunks)
        os.kill(up.engine_pids("engine-0")[-1], signal.SIGTERM)
        *_, last = chunks
        assert last.choices[0].finish_reason == "length"
        up.wait_for(lambda: "engine-0 exited" in up.output or "engine-0 was" in up.output, 120)
    assert metric(up.url, "limpet_retries_total", engine="engine-0") > 0


def test_no_request_that_is_not_streamed_is_lost_to_sigkill(up):
    with under_load(up, streams=[False] * 6):
        eventually(lambda: metric(up.engine_url("engine-1"), "vllm:num_requests_running"))
        os.kill(up.engine_pids("engine-1")[-1], signal.SIGKILL)
    assert metric(up.url, "limpet_retries_total", engine="engine-1", cause="died") > 0
