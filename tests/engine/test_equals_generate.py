"""Greedy answers are those of transformers' own `generate`: cold, cached and batched."""

import asyncio
import random
from functools import cache

import pytest
import torch
from PIL import Image, ImageDraw

from limpet.engine.download import model_folder
from limpet.engine.settings import DEFAULT_MODEL

from .pictures import noise, user
from .reference import Answer, Clip, Reference
from .tiny_model import FAMILIES, VIDEO_FAMILIES

TILING_FAMILIES = ("SmolVLM", "Idefics3")
TOKENS = 12
QUESTION = "What is in this, and what is it for?"
A, B, WIDE, TALL = noise(1), noise(2), noise(3, (90, 20)), noise(4, (20, 70))
CONVERSATIONS = {
    "text alone": [("user", [QUESTION])],
    "an image": [("user", [A, QUESTION])],
    "another of the same size": [("user", [B, QUESTION])],
    "a new question": [("user", [A, "What is in this, and who made it?"])],
    "a different prefix": [("system", ["Be brief."]), ("user", ["Look.", A, QUESTION])],
    "two images": [("user", [A, B, QUESTION])],
    "the two swapped": [("user", [B, A, QUESTION])],
    "odd shapes and a repeat": [("user", ["Compare", WIDE, "with", TALL, TALL])],
    "several turns": [("user", [TALL, "This?"]), ("assistant", ["Noise."]), ("user", [WIDE])],
}

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def tiling_of(family):
    return {"do_image_splitting": True} if family in TILING_FAMILIES else {}


async def reply_to(engine, conversation, **options):
    messages = [
        user(*(part.part() if isinstance(part, Clip) else part for part in parts)) | {"role": role}
        for role, parts in conversation
    ]
    return await engine.chat(*messages, extra_body={"return_token_ids": True}, **options)


async def ask(engine, conversation, max_tokens=TOKENS):
    """The answer, and how many of the prompt's tokens were cached."""
    reply = await reply_to(engine, conversation, max_tokens=max_tokens)
    choice, usage = reply.choices[0], reply.usage
    answer = Answer(reply.prompt_token_ids, choice.token_ids, choice.message.content)
    assert usage.prompt_tokens == len(answer.prompt_token_ids)
    assert usage.completion_tokens == len(answer.token_ids)
    return answer, usage.prompt_tokens_details.cached_tokens


async def check_in_turn(engine, conversations, expected):
    """Returns each one's cached tokens."""
    cached = {}
    for name, conversation in conversations.items():
        answer, cached[name] = await ask(engine, conversation)
        assert answer == expected[name], name
    return cached


async def check_cold_then_warm(engine, conversations, expected):
    await check_in_turn(engine, conversations, expected)
    with engine.encoder() as encoder:
        cached = await check_in_turn(engine, conversations, expected)
    assert all(cached.values()), cached
    assert encoder.calls == 0


async def check_all_at_once(engine, conversations, expected):
    """Half come together. Each that ends brings in another, which joins a batch under way."""
    requests = list(conversations) * 2
    places = asyncio.Semaphore(len(conversations))

    async def check(number, name):
        length = TOKENS - 5 * number % 9
        async with places:
            answer, _ = await ask(engine, conversations[name], length)
        assert answer.token_ids == expected[name].token_ids[:length], name

    await asyncio.gather(*map(check, range(len(requests)), requests))


def answers_of(reference, conversations):
    answers = {name: reference.answer(each, TOKENS) for name, each in conversations.items()}
    distinct = {tuple(answer.token_ids) for answer in answers.values()}
    assert len(distinct) == len(answers), "the input must matter"
    return answers


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def references(tiny_folders, device):
    return cache(lambda family: Reference(tiny_folders(family), device, **tiling_of(family)))


@pytest.fixture(scope="module")
def expected(references):
    return cache(lambda family: answers_of(references(family), CONVERSATIONS))


@pytest.fixture
def serve(start, tiny_folders, family, device):
    usual = {"model": str(tiny_folders(family)), "mm_processor_kwargs": tiling_of(family)}
    return lambda **options: start(device=device, **usual | {"dtype": "float32"} | options)


@pytest.mark.parametrize("family", FAMILIES)
class TestEveryFamily:
    async def test_cold_and_warm(self, serve, expected, family):
        await check_cold_then_warm(await serve(), CONVERSATIONS, expected(family))

    async def test_with_the_prefix_cache_off(self, serve, expected, family):
        engine = await serve(prefix_cache_gb=0)
        await check_all_at_once(engine, CONVERSATIONS, expected(family))
        with engine.encoder() as encoder:
            cached = await check_in_turn(engine, CONVERSATIONS, expected(family))
        assert not any(cached.values())
        assert encoder.calls == 0

    async def test_with_the_encoder_cache_off(self, serve, expected, family):
        engine = await serve(mm_cache_gb=0)
        await check_cold_then_warm(engine, CONVERSATIONS, expected(family))
        await engine.http.post("/reset_prefix_cache")
        await check_all_at_once(engine, CONVERSATIONS, expected(family))

    async def test_all_at_once(self, serve, expected, family):
        await check_all_at_once(await serve(), CONVERSATIONS, expected(family))

    async def test_follow_ups_that_include_the_last_answer(self, serve, references, family):
        engine, conversation, known = await serve(), [], 0
        for parts in ([A, QUESTION], ["Why?"], ["And this?", WIDE]):
            conversation.append(("user", parts))
            answer, cached = await ask(engine, conversation)
            assert answer == references(family).answer(conversation, TOKENS)
            assert known / 2 <= cached < len(answer.prompt_token_ids)
            conversation.append(("assistant", [answer.text]))
            known = len(answer.prompt_token_ids)

    async def test_a_known_image_behind_a_new_prefix_is_not_encoded(self, serve, expected, family):
        engine, name = await serve(), "a different prefix"
        with engine.encoder() as first:
            await ask(engine, CONVERSATIONS["an image"])
        with engine.encoder() as second:
            answer, _ = await ask(engine, CONVERSATIONS[name])
        assert answer == expected(family)[name]
        assert first.calls > second.calls == 0

    async def test_long_prompts_with_images_in_the_middle(self, serve, references, family):
        reference = references(family)
        images = 3 if family in TILING_FAMILIES else 14
        conversations = {
            f"{length} letters first": long_conversation(length, images) for length in (90, 99)
        }
        answers = answers_of(reference, conversations)
        assert all(len(answer.prompt_token_ids) > 300 for answer in answers.values())
        await check_cold_then_warm(await serve(), conversations, answers)
        await check_all_at_once(await serve(prefix_cache_gb=0), conversations, answers)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_half_precision_is_as_close_to_float32_as_generate_is(
    serve, references, tiny_folders, family, device, dtype
):
    """Rounding changes which token wins, so this compares the logprobs of the engine's tokens."""
    if device == "cpu" and (family, dtype) != ("Qwen2_5_VL", "bfloat16"):
        pytest.skip("one case is enough on a CPU, where float32 is the default")
    engine = await serve(dtype=dtype)
    rounded = Reference(tiny_folders(family), device, dtype, **tiling_of(family))
    conversations = CONVERSATIONS.values()
    replies = await asyncio.gather(*(reply_to(engine, c, logprobs=True) for c in conversations))
    our_error = their_error = 0
    for conversation, reply in zip(conversations, replies, strict=True):
        choice = reply.choices[0]
        ours = torch.tensor([token.logprob for token in choice.logprobs.content])
        exact = references(family).logprobs(conversation, choice.token_ids)
        our_error += (ours - exact).abs().sum()
        their_error += (rounded.logprobs(conversation, choice.token_ids) - exact).abs().sum()
    assert our_error < 2 * their_error


def long_conversation(first_letters, image_count):
    """Mostly images, so that the edges of prefill chunks and of cache blocks fall inside some."""
    letters = "".join(random.Random(0).choices("abcdefghij", k=first_letters))
    images = [noise(seed) for seed in range(image_count)]
    return [("user", [letters]), ("assistant", ["Go on."]), ("user", [*images, QUESTION])]


@pytest.mark.parametrize("family", TILING_FAMILIES)
async def test_without_tiling(serve, tiny_folders, family, device):
    options = {"do_image_splitting": False}
    answers = answers_of(Reference(tiny_folders(family), device, **options), CONVERSATIONS)
    await check_cold_then_warm(await serve(mm_processor_kwargs=options), CONVERSATIONS, answers)


def video_conversations():
    clip, other = Clip.of(1), Clip.of(2)
    return {
        "a video": [("user", [clip, QUESTION])],
        "another of the same size": [("user", [other, QUESTION])],
        "the same frames, slower": [("user", [Clip.of(1, rate=1), QUESTION])],
        "a different prefix": [("user", ["Watch.", clip, QUESTION])],
        "after an image": [("user", [A, clip, QUESTION])],
        "before an image": [("user", [clip, "and", WIDE, QUESTION])],
        "two videos": [("user", [other, clip, QUESTION])],
    }


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
async def test_video_alone_and_with_an_image(serve, references, family):
    conversations = video_conversations()
    answers = answers_of(references(family), conversations)
    await check_cold_then_warm(await serve(mm_cache_gb=0), conversations, answers)
    await check_all_at_once(await serve(prefix_cache_gb=0), conversations, answers)


async def test_the_default_model_cold_cached_and_batched(start):
    circle = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(circle).ellipse((70, 30, 250, 210), fill="red")
    conversations = [
        [("user", [circle, "What color is the circle?"])],
        [("user", [circle, "Describe the image."])],
        [("user", ["What is the capital of France?"])],
    ]
    reference = Reference(model_folder(DEFAULT_MODEL), do_image_splitting=False)
    colour, description, capital = (reference.answer(each, 16) for each in conversations)
    assert "red" in colour.text.lower()
    assert len(colour.token_ids) < 16, "the answer must end by itself"

    engine = await start(model=DEFAULT_MODEL)
    assert await ask(engine, conversations[0], 16) == (colour, 0)
    with engine.encoder() as encoder:
        answer, cached = await ask(engine, conversations[1], 16)
        together = await asyncio.gather(*(ask(engine, each, 16) for each in conversations))
    assert answer == description
    assert cached >= reference.processor.image_seq_len
    assert [answer for answer, _ in together] == [colour, description, capital]
    assert encoder.calls == 0
