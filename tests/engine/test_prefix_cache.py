"""What was read once is not read again, within a budget and within a salt."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from limpet.engine.generation.jobs import PrefixReset
from limpet.engine.generation.prefix_cache import PrefixCache
from limpet.engine.generation.slots import Slots

from .harness import gib_for, submitted
from .pictures import noise, user
from .properties import seeded


async def usage(engine, *messages, **extra):
    counts = (await engine.chat(*messages, max_tokens=4, extra_body=extra)).usage
    return counts.prompt_tokens, counts.prompt_tokens_details.cached_tokens


async def test_only_what_is_new_is_read(engine):
    first, cached = await usage(engine, user(noise(1), "What is it?"))
    assert cached == 0
    assert await usage(engine, user(noise(1), "What is it?")) == (first, first - 1)
    after_the_question = len("?") + 1 + len("\nassistant:")
    shared = first - after_the_question
    assert await usage(engine, user(noise(1), "What is it!")) == (first, shared)
    assert await engine.metric("prefix_cache_queries_total") == 3 * first
    assert await engine.metric("prefix_cache_hits_total") == first - 1 + shared


async def test_another_image_of_the_same_size_shares_only_what_comes_before_it(engine):
    await usage(engine, user("Look here", noise(1), "and say a good deal about it"))
    _, cached = await usage(engine, user("Look here", noise(2), "and say a good deal about it"))
    assert len("user:Look here") < cached < len("user:Look here") + 5


async def test_salts_share_nothing(engine):
    assert (await usage(engine, user("Secret"), cache_salt="a"))[1] == 0
    assert (await usage(engine, user("Secret"), cache_salt="b"))[1] == 0
    assert (await usage(engine, user("Secret"), cache_salt="None"))[1] == 0
    assert (await usage(engine, user("Secret")))[1] == 0
    assert (await usage(engine, user("Secret"), cache_salt="a"))[1] > 0


async def test_the_least_recently_used_goes_first(start):
    engine = await start(prefix_cache_gb=gib_for(250))
    a, b, c = (user(letter * 80) for letter in "abc")
    for message in (a, b, a, c):
        length, _ = await usage(engine, message)
    assert (await usage(engine, a))[1] == length - 1
    assert (await usage(engine, b))[1] < length - 1
    size = await engine.metric("prefix_cache_bytes")
    assert size == await engine.metric("prefix_cache_capacity_bytes") == 250 * 256


async def test_equal_requests_at_once_read_their_prompt_once(engine):
    replies = await engine.together(*(usage(engine, user(noise(1), "x" * 200)) for _ in range(4)))
    length = replies[0][0]
    assert sorted(cached for _, cached in replies) == [0, *[length - 1] * 3]


async def test_an_image_that_it_covers_is_not_encoded_again(start, engine):
    forgetful = await start(mm_cache_gb=0)
    await forgetful.say(user(noise(1), "What is it?"))
    question = user(noise(1), "Who made it?")
    with forgetful.encoder() as encoder:
        assert await forgetful.say(question) == await engine.say(question)
    assert encoder.calls == 0
    assert await forgetful.metric("mm_cache_queries_total") == 2
    assert await forgetful.metric("mm_cache_hits_total") == 1


@pytest.mark.parametrize("n", [1, 5])
async def test_only_the_images_past_its_end_are_encoded_again(start, engine, n):
    forgetful = await start(mm_cache_gb=0)
    await forgetful.say(user(noise(1), noise(2)))
    moved = user(noise(1), "and then", noise(2))
    with forgetful.encoder() as encoder:
        reply = await forgetful.chat(moved, n=n)
    assert [each.message.content for each in reply.choices] == [await engine.say(moved)] * n
    assert encoder.calls == 1
    assert await forgetful.metric("mm_cache_queries_total") == 4
    assert await forgetful.metric("mm_cache_hits_total") == 1


async def test_a_paused_answer_whose_image_was_evicted_meanwhile_is_unchanged(start, engine):
    small = await start(mm_cache_gb=0, kv_cache_gb=gib_for(640), prefix_cache_gb=gib_for(100))
    first, second = user("The first of two"), user(noise(1), "The second")
    alone = [await engine.say(each, max_tokens=330) for each in (first, second)]
    await small.say(second, max_tokens=1)
    with small.encoder() as encoder:
        answers = await small.together(*(small.say(e, max_tokens=330) for e in (first, second)))
    assert answers == alone
    assert (await small.metric("preemptions_total"), encoder.calls) == (1, 1)


async def test_a_client_may_leave_while_its_image_is_encoded_again(start):
    engine = await start(mm_cache_gb=0)
    await engine.say(user(noise(1)))
    with engine.encoder() as encoder:
        encoder.gate.clear()
        leaving = asyncio.create_task(engine.say(user("Look", noise(1))))
        await encoder.entered()
        leaving.cancel()
        await engine.until("requests_total", 1, outcome="abandoned")
    assert await engine.say(user("Look", noise(1)))
    await engine.until("kv_cache_bytes", 0)


async def reset(engine, cache):
    async with engine.http.post(f"/reset_{cache}_cache") as reply:
        return (await reply.json())["success"]


@pytest.mark.parametrize("other", ["mm", "encoder"])
async def test_a_reset_makes_the_engine_cold(engine, other):
    await usage(engine, user(noise(1)))
    assert await reset(engine, other)
    assert await reset(engine, "prefix")
    assert await engine.metric("prefix_cache_bytes") == await engine.metric("mm_cache_bytes") == 0
    assert (await usage(engine, user(noise(1))))[1] == 0
    assert await engine.metric("mm_cache_hits_total") == 0


async def test_a_reset_is_declined_while_a_request_runs(engine):
    with engine.decoder() as decoder:
        decoder.gate.clear()
        running = asyncio.create_task(engine.say(user("Hi"), max_tokens=5))
        await decoder.entered()
        resetting = await submitted(reset(engine, "prefix"), PrefixReset)
    assert not await resetting
    assert await running


@seeded
@given(st.integers(0, 12), st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8)))
def test_a_slot_that_is_found_always_holds_that_very_prefix(capacity, prompts):
    slots, written = Slots(capacity + 8), {}
    cache = PrefixCache(capacity, slots)
    for prompt in prompts:
        known = cache.match(b"", prompt)
        slots.share(known)
        held = known + slots.take(len(prompt) - len(known)).tolist()
        written |= {held[at]: prompt[: at + 1] for at in range(len(known), len(prompt))}
        assert [written[slot] for slot in held] == [prompt[: at + 1] for at in range(len(prompt))]
        cache.keep(b"", prompt, held)
        slots.release(held)
        assert len(cache.match(b"", prompt)) == min(len(prompt), capacity)
        assert slots.in_use == len(cache) <= capacity
