"""The token counts in each kind of reply."""

import json
from pathlib import Path

import pytest

from limpet.router.dialects.usage import Usage, UsageReader, read_usage
from tests.bodies import encode

RECORDED = json.loads(Path(__file__).with_name("vllm_replies.json").read_text())
OPENAI = {
    "prompt_tokens": 90,
    "completion_tokens": 7,
    "prompt_tokens_details": {"cached_tokens": 64},
}
RESPONSES = {"input_tokens": 90, "input_tokens_details": {"cached_tokens": 64}, "output_tokens": 7}
ANTHROPIC = {"input_tokens": 10, "cache_read_input_tokens": 64, "cache_creation_input_tokens": 16}
SGLANG = {"prompt_tokens": 90, "logprobs": [0] * 9000, "completion_tokens": 7, "cached_tokens": 64}
COHERE = {"tokens": {"input_tokens": 90.0, "output_tokens": 7.0}, "cached_tokens": 64.0}
DECOY = {"usage": {"prompt_tokens": 1, "input_tokens": 1}}
HUGE = [0.5] * 2**18


def events(*documents):
    return b"".join(b"data: %s\n\n" % encode(each) for each in documents) + b"data: [DONE]\n\n"


COUNTED = {
    "chat": encode({"choices": [{"text": json.dumps(DECOY)}], "usage": OPENAI}),
    "indented": json.dumps({"usage": OPENAI}, indent=2).encode(),
    "before token ids": encode({"usage": OPENAI, "prompt_token_ids": [151655] * 20_000}),
    "after huge data": encode({"data": HUGE, "usage": OPENAI}),
    "before huge results": encode({"usage": OPENAI, "results": HUGE}),
    "between huge fields": encode({"choices": HUGE, "usage": OPENAI, "prompt_logprobs": HUGE}),
    "before echoed tools": events({"response": {"usage": RESPONSES, "tools": [DECOY] * 999}}),
    "among nulls": events({"usage": None}, {"usage": OPENAI}, {"usage": None}),
    "in every event": events(DECOY, {"usage": OPENAI}),
    "responses": events({"response": {"usage": None}}, {"response": {"usage": RESPONSES}}),
    "after a tool call": encode({"input": DECOY, "usage": ANTHROPIC | {"output_tokens": 7}}),
    "anthropic stream": events(
        {"message": {"usage": ANTHROPIC | {"output_tokens": 1}}}, {"usage": {"output_tokens": 7}}
    ),
    "vllm's anthropic stream": events(
        {"message": {"usage": {"input_tokens": 90}}}, {"usage": ANTHROPIC | {"output_tokens": 7}}
    ),
    "cohere": encode({"usage": COHERE}),
    "sglang": encode({"text": "", "meta_info": SGLANG}),
    "llama.cpp": events({"timings": {"cache_n": 64, "prompt_n": 26, "predicted_n": 7}}),
}
UNCOUNTED = {
    "nulls": events(*[{"usage": None}] * 9),
    "in the answer": encode({"text": json.dumps(DECOY | {"meta_info": SGLANG})}),
    "a transcription's seconds": encode({"usage": {"type": "duration", "seconds": 3}}),
    "zeros": encode({"usage": {"prompt_tokens": 0}}),
    "a batch": encode([{"meta_info": SGLANG}] * 2),
    "an early llama.cpp": encode({"timings": {"prompt_n": 26, "predicted_n": 7}}),
    "wrong types": encode({"usage": {"prompt_tokens": "9", "prompt_tokens_details": 1}}),
    "out of range": b'{"usage":{"prompt_tokens":-1,"output_tokens":1e999,"cached_tokens":NaN}}',
    "cut": b'{"usage":{"prompt_tokens":9',
    "deep": b'{"usage":{"a":' + b"[" * 5000,
    "empty": b"",
}


@pytest.mark.parametrize("name", COUNTED)
def test_every_shape_gives_the_same_counts(name):
    assert read_usage(COUNTED[name]) == Usage(prompt=90, cached=64, output=7)


@pytest.mark.parametrize("name", [name for name in COUNTED if name != "sglang"])
def test_the_counts_are_found_wherever_the_pieces_end(name):
    reader, reply = UsageReader(is_stream=True), COUNTED[name]
    for start in range(0, len(reply), 701):
        reader.feed(reply[start : start + 701])
    assert (reader.finish(), reader.size) == (Usage(prompt=90, cached=64, output=7), len(reply))


@pytest.mark.parametrize("name", UNCOUNTED)
def test_nothing_else_is_taken_for_a_count(name):
    assert read_usage(UNCOUNTED[name]) is None


@pytest.mark.parametrize(
    ("name", "usage"),
    [
        ("chat", (21, 0, 2)),
        ("completions", (13, 0, 2)),
        ("responses", (21, 0, 2)),
        ("messages", (21, 0, 2)),
        ("responses stream", (21, 0, 2)),
        ("messages stream", (21, 0, 2)),
        ("chat stream", None),
        ("completions stream", None),
    ],
)
def test_replies_recorded_from_vllm(name, usage):
    reply = RECORDED[f"serving {name}"]["body"].encode()
    assert read_usage(reply) == usage
