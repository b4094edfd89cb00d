"""The chat API, as the OpenAI SDK sees it."""

import asyncio
import shutil
import string
import subprocess

import openai
import pytest
import torch
from transformers import AutoModelForImageTextToText, GenerationConfig

from limpet.router.dialects.metrics import Exposition

from .pictures import noise, user
from .tiny_model import CONTEXT_LENGTH

QUESTION = user(noise(1), "What is this?")

load_reference = AutoModelForImageTextToText.from_pretrained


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
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert last.usage.prompt_tokens_details.cached_tokens > 0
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


async def test_ignore_eos_and_min_tokens_outlast_the_end_token(engine):
    [end] = engine.model.end_token_ids
    for options, length, reason in [
        ({}, 1, "stop"),
        ({"min_tokens": 4}, 5, "stop"),
        ({"ignore_eos": True}, 12, "length"),
    ]:
        reply = await engine.chat(QUESTION, logit_bias={end: 100}, extra_body=options)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (length, reason)


async def test_special_tokens_are_shown_on_request(engine):
    token = engine.model.processor.tokenizer.convert_tokens_to_ids("<global-img>")
    options = {"logit_bias": {token: 100}, "max_tokens": 2}
    assert await engine.say(QUESTION, **options) == ""
    shown = await engine.say(QUESTION, **options, extra_body={"skip_special_tokens": False})
    assert shown == "<global-img>" * 2


async def test_how_a_repeated_letter_stops(engine):
    [letter] = engine.model.processor.tokenizer.encode("a")
    for options, text in [
        ({"stop_token_ids": [letter], "ignore_eos": True}, ""),
        ({"stop_token_ids": [letter], "include_stop_str_in_output": True}, "a"),
        ({"stop": "aa", "include_stop_str_in_output": True}, "aa"),
        ({"stop": "a", "min_tokens": 3}, "aaa"),
    ]:
        assert await engine.say(QUESTION, logit_bias={letter: 100}, extra_body=options) == text


async def test_n_answers_differ_and_stream_as_they_come_whole(engine):
    options = {"n": 4, "temperature": 2, "seed": 1, "max_tokens": 30, "logprobs": True}
    options["extra_body"] = {"return_token_ids": True, "stop_token_ids": list(range(20))}
    whole = await engine.chat(QUESTION, **options)
    lengths = [len(choice.token_ids) for choice in whole.choices]
    assert len({choice.message.content for choice in whole.choices}) == 4
    assert len(set(lengths)) > 1
    assert whole.usage.completion_tokens == sum(lengths)
    assert whole.usage.total_tokens == len(whole.prompt_token_ids) + sum(lengths)

    stream = await engine.chat(
        QUESTION, **options, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert last.usage.total_tokens == whole.usage.total_tokens
    for index, choice in enumerate(whole.choices):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert choice.index == index
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [part.logprobs.content[0].bytes for part in parts] == [
            token.bytes for token in choice.logprobs.content
        ]
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", choice.finish_reason)


async def test_logprobs_are_the_models_own_whatever_the_sampling(engine):
    reply = await engine.chat(
        user("Hi"),
        temperature=2,
        seed=0,
        max_tokens=30,
        logit_bias={5: 3},
        logprobs=True,
        top_logprobs=3,
        extra_body={"return_token_ids": True, "top_k": 50, "repetition_penalty": 2},
    )
    [choice] = reply.choices
    network = load_reference(engine.name)
    logits = network(torch.tensor([reply.prompt_token_ids + choice.token_ids[:-1]])).logits
    expected = logits[0, len(reply.prompt_token_ids) - 1 :].log_softmax(-1).tolist()
    tokens = choice.logprobs.content
    for token, token_id, row in zip(tokens, choice.token_ids, expected, strict=True):
        assert token.logprob == pytest.approx(row[token_id], abs=1e-3)
        likeliest = sorted(row, reverse=True)[:3]
        assert [top.logprob for top in token.top_logprobs] == pytest.approx(likeliest, abs=1e-3)

    joined = bytes(byte for token in tokens for byte in token.bytes)
    assert not joined.isascii()
    assert joined.decode(errors="replace") == choice.message.content


async def test_the_repetition_penalty_is_that_of_generate(engine):
    options = {"return_token_ids": True, "repetition_penalty": 1.8}
    reply = await engine.chat(user(string.printable), max_tokens=40, extra_body=options)
    expected = load_reference(engine.name).generate(
        torch.tensor([reply.prompt_token_ids]), max_new_tokens=40, repetition_penalty=1.8
    )
    assert reply.choices[0].token_ids == expected[0, -40:].tolist()
    assert reply.choices[0].message.content != await engine.say(
        user(string.printable), max_tokens=40
    )


async def test_every_served_name_is_listed_and_answers_as_the_first(start):
    engine = await start(served_model_name=["ocr", "gpt-4o"])
    assert [model.id async for model in engine.sdk.models.list()] == ["ocr", "gpt-4o"]
    assert (await engine.chat(QUESTION, model="gpt-4o")).model == "ocr"
    with pytest.raises(openai.NotFoundError, match="use 'ocr'"):
        await engine.chat(QUESTION, model=engine.name)


async def test_running_out_of_memory_is_named(engine):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with (
        engine.model.network.get_decoder().register_forward_pre_hook(run_out),
        pytest.raises(openai.InternalServerError, match="ran out of memory"),
    ):
        await engine.chat(QUESTION)
    assert await engine.say(QUESTION)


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
    answers = await engine.together(*(engine.say(QUESTION, temperature=2, seed=s) for s in seeds))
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


async def test_the_defaults_that_vllm_router_adds_to_a_request_are_accepted(engine):
    added = dict.fromkeys(["no_stop_trim", "return_hidden_states", "continue_final_message"], False)
    added |= dict.fromkeys(["separate_reasoning", "stream_reasoning", "include_reasoning"], True)
    assert await engine.say(user("Hi"), extra_body=added) == await engine.say(user("Hi"))


async def test_a_last_message_can_be_continued_as_in_vllm(engine):
    async def prompt(*messages, **fields):
        body = {"messages": messages, "max_tokens": 1, "return_token_ids": True, **fields}
        async with engine.http.post("/v1/chat/completions", json=body) as reply:
            return bytes(
                n for n in (await reply.json())["prompt_token_ids"] if n < 256
            ), reply.status

    question, begun = user("Hi"), {"role": "assistant", "content": "Well"}
    asked, _ = await prompt(question)
    for fields in ({}, {"add_generation_prompt": False}):
        continued, _ = await prompt(question, begun, continue_final_message=True, **fields)
        assert len(continued) == len(asked) + len("Well")
    closed, _ = await prompt(question, add_generation_prompt=False)
    assert len(closed) == len(asked) - len("assistant:")
    both = {"continue_final_message": True, "add_generation_prompt": True}
    with pytest.raises(openai.BadRequestError, match="add_generation_prompt"):
        await engine.chat(question, extra_body=both)


async def test_it_publishes_its_size_for_the_router(engine):
    async with engine.http.get("/metrics") as response:
        reading = Exposition(await response.read()).reading()
    assert reading.kv_tokens >= CONTEXT_LENGTH
    assert reading.seats >= 1
