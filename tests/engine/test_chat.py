"""The chat API, as the OpenAI SDK sees it."""

import asyncio
import shutil
import subprocess

import pytest
from transformers import GenerationConfig

from .pictures import noise, user
from .tiny_model import CONTEXT_LENGTH

QUESTION = user(noise(1), "What is this?")


async def test_a_stream_adds_up_to_the_whole_answer(engine):
    whole = await engine.chat(QUESTION, max_tokens=40)
    stream = await engine.chat(
        QUESTION, max_tokens=40, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]

    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 40


async def test_a_stream_has_no_usage_unless_asked_and_ends_with_done(engine):
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": 3}
    async with engine.http.post("/v1/chat/completions", json=body) as response:
        assert response.content_type == "text/event-stream"
        text = await response.text()
    assert text.endswith("}\n\ndata: [DONE]\n\n")
    assert '"usage"' not in text


async def test_max_completion_tokens_wins_over_max_tokens(engine):
    reply = await engine.chat(QUESTION, max_tokens=9, max_completion_tokens=3)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


async def test_with_no_limit_an_answer_ends_with_the_context(engine):
    reply = await engine.chat(user("x" * 470), max_tokens=None)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT_LENGTH, "length")


async def test_any_of_the_models_end_tokens_ends_the_answer(start, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    GenerationConfig(eos_token_id=list(range(256))).save_pretrained(folder)
    reply = await (await start(model=str(folder))).chat(QUESTION)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")
    assert reply.usage.completion_tokens == 1


async def test_a_stop_string_cuts_the_answer_and_the_work(engine):
    full = await engine.say(QUESTION, max_tokens=60)
    stop = full[10:14]
    for spelling in (stop, ["never said", stop]):
        reply = await engine.chat(QUESTION, max_tokens=60, stop=spelling)
        assert reply.choices[0].message.content == full[: full.index(stop)]
        assert reply.choices[0].finish_reason == "stop"
        assert reply.usage.completion_tokens < 60


async def test_a_seed_fixes_the_answer_whatever_else_runs(engine):
    alone = await engine.say(QUESTION, temperature=2, seed=7)
    seeds = [7, 8, 7, None, None, -(2**70)]
    answers = await asyncio.gather(*(engine.say(QUESTION, temperature=2, seed=s) for s in seeds))
    assert answers[0] == answers[2] == alone
    assert len(set(answers)) == 5


@pytest.mark.parametrize("options", [{"temperature": 1e-40}, {"temperature": 2, "top_p": 0}])
async def test_the_edges_of_sampling_are_greedy(engine, options):
    assert await engine.say(QUESTION, **options) == await engine.say(QUESTION)


async def test_defaults_that_clients_spell_out_are_accepted(engine):
    spelled_out = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "tools": [], "user": "me"}
    nulls = dict.fromkeys(["stop", "seed", "top_p", "stream_options", "response_format"])
    assert await engine.say(QUESTION, extra_body=spelled_out | nulls) == await engine.say(QUESTION)


async def test_a_bare_string_is_one_text_part(engine):
    assert await engine.say({"role": "user", "content": "Hi"}) == await engine.say(user("Hi"))


async def test_the_other_routes_answer_while_the_model_works(engine):
    with engine.encoder() as encoder:
        encoder.gate.clear()
        answer = asyncio.create_task(engine.say(QUESTION))
        await encoder.entered()
        async with engine.http.get("/health") as response:
            assert response.status == 200
        assert [model.id async for model in engine.sdk.models.list()] == [engine.name]
        assert await engine.metric("requests_waiting") == 1
    assert await answer


async def test_metrics_count_the_work(engine):
    reply = await engine.chat(QUESTION)
    assert await engine.metric("requests_total", outcome="completed") == 1
    assert await engine.metric("prompt_tokens_total") == reply.usage.prompt_tokens
    assert await engine.metric("generation_tokens_total") == 12
    assert await engine.metric("requests_running") == await engine.metric("requests_waiting") == 0


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
async def test_metrics_satisfy_promtool(engine):
    await engine.chat(QUESTION)
    async with engine.http.get("/metrics") as response:
        text = await response.read()
    assert b"_created" not in text
    await asyncio.to_thread(
        subprocess.run, ["promtool", "check", "metrics"], input=text, check=True
    )
