"""What is encoded, what is kept, and what makes room."""

import asyncio
import threading
from unittest.mock import patch

import openai
import pytest
from PIL import ImageFile

from limpet.engine.media.sources import read_files
from limpet.engine.records import FrameOptions, MediaRef

from .pictures import data_url, file_of, noise, user
from .prompt_maker import making

A, B, C, D = (noise(seed) for seed in range(4))
# Four float32 rows of 32, and the text that stands for them.
ITEM_BYTES = 4 * 32 * 4 + len("<fake_token_around_image>" * 2 + "<global-img>" + "<image>" * 4)


def room_for(items):
    """With no prefix cache, which would spare an evicted image its encoding."""
    return {"mm_cache_gb": items * ITEM_BYTES / 2**30, "prefix_cache_gb": 0}


async def encodings(engine, *images, **options):
    with engine.encoder() as encoder:
        await engine.chat(user(*images), max_tokens=1, **options)
    return encoder.calls


async def test_a_hit_does_not_open_the_file(engine, monkeypatch):
    first, second = user(A, "One question"), user(A, "Another")
    await engine.say(first)
    monkeypatch.delattr("PIL.Image.open")
    await engine.say(second)
    assert await engine.metric("mm_cache_queries_total") == 2
    assert await engine.metric("mm_cache_hits_total") == 1
    assert await engine.metric("mm_cache_bytes") == ITEM_BYTES


async def test_the_least_recently_used_goes_first(start):
    engine = await start(**room_for(2))
    assert [await encodings(engine, image) for image in (A, B, A, C, A, B)] == [1, 1, 0, 1, 0, 1]
    assert await engine.metric("mm_cache_evictions_total") == 2
    assert await engine.metric("mm_cache_bytes") == 2 * ITEM_BYTES


async def test_a_request_does_not_evict_its_own_images(start, engine):
    small = await start(**room_for(2))
    await encodings(small, A, B)
    message = user(C, A, D, B)
    assert await small.say(message) == await engine.say(message)
    assert await small.metric("mm_cache_evictions_total") == 0
    assert await encodings(small, A, B) == 0
    assert [await encodings(small, C), await encodings(small, C)] == [1, 0]


@pytest.mark.parametrize("items", [0, 0.9])
async def test_an_image_larger_than_the_cache_is_served_uncached(start, engine, items):
    small = await start(**room_for(items))
    assert await small.say(user(A)) == await engine.say(user(A))
    assert await encodings(small, A, A) == 1
    assert await small.metric("mm_cache_bytes") == 0


async def test_salts_do_not_share(engine):
    salts = [None, "alice", "bob", "alice", None]
    counts = [await encodings(engine, A, extra_body={"cache_salt": salt}) for salt in salts]
    assert counts == [1, 1, 1, 0, 0]


def test_processor_options_are_part_of_the_key():
    image = MediaRef("image", data_url(b"file"), "image")
    options = [{}, {"do_image_splitting": True}, {"do_image_splitting": False}]
    assert (
        len({read_files([image], {}, [each], FrameOptions(), None)[0].key for each in options}) == 3
    )


def test_a_url_that_is_repeated_is_hashed_once():
    url = "https://example.com/page.png"
    media = [MediaRef("image", url, f"place {number}") for number in range(100)]
    options = [{"max_pixels": number} for number in range(100)]
    with patch("hashlib.sha256") as sha256:
        sha256.return_value.digest.return_value = b""
        files = read_files(media, {url: b"file"}, options, FrameOptions(), None)
    sha256.return_value.update.assert_called_once_with(b"file")
    assert [file.param for file in files] == [item.param for item in media]


async def test_concurrent_misses_encode_once(engine):
    with engine.encoder() as encoder:
        encoder.gate.clear()
        answers = asyncio.gather(*(engine.say(user(A)) for _ in range(6)))
        await engine.until("mm_cache_queries_total", 6)
        encoder.gate.set()
        assert len(set(await answers)) == 1
    assert encoder.calls == 1
    assert await engine.metric("mm_cache_hits_total") == 5


async def test_a_uuid_is_no_key(engine):
    def labelled(image, uuid):
        return user(user(image)["content"][0] | {"uuid": uuid})

    expected = [await engine.say(user(image)) for image in (A, B)]
    assert expected[0] != expected[1]
    assert [await engine.say(labelled(image, "same")) for image in (A, B)] == expected
    assert await engine.metric("mm_cache_hits_total") == 2


async def test_a_hit_is_served_while_decoding_is_stuck(engine, monkeypatch):
    expected = await engine.say(user(A))
    gate, load = threading.Event(), ImageFile.ImageFile.load
    misses = [user(noise(10 + seed)) for seed in range(12)]
    hit = user(A)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: gate.wait() and load(image))
    answers = asyncio.gather(*(engine.say(miss, max_tokens=1) for miss in misses))
    try:
        await engine.until("mm_cache_queries_total", 1 + len(misses))
        assert await engine.say(hit) == expected
        assert await engine.metric("mm_cache_items") == 1
    finally:
        gate.set()
        await answers


async def test_misses_take_turns_in_order_and_wait_undecoded(tiny_folder):
    held = asyncio.Queue()

    async def hold(media):
        release = asyncio.Event()
        held.put_nowait((media.key, release))
        await release.wait()

    async with making(tiny_folder, before_encoding=hold) as maker:
        requests = []
        for seed in range(6):
            requests.append(asyncio.create_task(maker.make(user(noise(seed)))))
            while maker.queries <= seed:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        turns = [await held.get(), await held.get()]
        for _, release in turns:
            assert held.empty(), "no third miss is preprocessed until one of two is encoded"
            release.set()
            if len(turns) < len(requests):
                turns.append(await held.get())
        keys = [prompt.media[0].key for prompt in await asyncio.gather(*requests)]
    assert [key for key, _ in turns[2:]] == keys[2:]


async def test_a_bad_file_is_named_by_its_place_in_each_request(engine):
    cut = file_of(C)[:-900]
    with engine.encoder() as encoder:
        encoder.gate.clear()
        ahead = asyncio.create_task(engine.say(user(A, B)))
        await encoder.entered()
        both = asyncio.gather(
            engine.say(user(cut)), engine.say(user("Look", cut)), return_exceptions=True
        )
        await engine.until("mm_cache_queries_total", 4)
    assert [error.param[-10:] for error in await both] == ["content[0]", "content[1]"]
    assert await ahead


async def test_a_failed_encoding_leaves_nothing_behind(start, engine):
    small = await start(**room_for(1))
    with small.encoder() as encoder:
        encoder.fail_call = 1
        with pytest.raises(openai.InternalServerError):
            await small.say(user(A))
    assert await small.metric("mm_cache_bytes") == 0
    assert await small.say(user(A)) == await engine.say(user(A))
    assert [await encodings(small, B), await encodings(small, B)] == [1, 0], "A is not left pinned"


async def test_answers_stay_right_while_a_small_cache_churns(start, engine):
    messages = [user(noise(i % 7), noise(i % 3)) for i in range(21)]
    expected = [await engine.say(message, max_tokens=4) for message in messages]
    small = await start(**room_for(2))
    answers = await asyncio.gather(*(small.say(each, max_tokens=4) for each in messages * 2))
    assert answers == expected * 2
    assert await small.metric("mm_cache_bytes") <= 2 * ITEM_BYTES
