"""What a request is guessed to cost, and its chain of prefixes."""

import base64
import json
import struct
from io import BytesIO

import pytest
from hypothesis import given
from hypothesis import strategies as st

from limpet.router.media.hints import read_hints
from limpet.router.media.sizes import Kind, read_dimensions
from tests.bodies import chat, encode, image, image_part, png, user

ANSWER = {"role": "assistant", "content": "OK"}


def blocks(document):
    return read_hints(document if isinstance(document, bytes) else encode(document)).blocks


def shared_tokens(first, second):
    pairs = zip(blocks(first), blocks(second), strict=False)
    return sum(one.tokens for one, other in pairs if one.key == other.key)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("PNG", {}),
        ("GIF", {}),
        ("JPEG", {}),
        ("JPEG", {"progressive": True, "icc_profile": bytes(200_000)}),
        ("WEBP", {}),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"icc_profile": bytes(100)}),
    ],
)
def test_an_image_is_priced_by_the_size_in_its_header(kind, options):
    pillow = pytest.importorskip("PIL.Image")
    pillow.new("RGB", (560, 280)).save(file := BytesIO(), kind, **options)
    assert read_dimensions(lambda size: file.getvalue()[:size]) == (560, 280)
    wrapped = base64.encodebytes(file.getvalue()).decode()
    for text in (json.dumps(chat(file.getvalue())), json.dumps({"image_data": wrapped})):
        for body in (text, text.replace("/", r"\/")):
            [found] = (block for block in blocks(body.encode()) if block.media)
            assert (found.kind, found.tokens) == (Kind.IMAGE, 201)


@given(
    st.sampled_from([b"\x89PNG\r\n\x1a\n", b"GIF89a", b"RIFF....WEBPVP8X", b"\xff\xd8\xff"]),
    st.binary(max_size=60),
)
def test_any_header_gives_a_bounded_price(start, rest):
    [found] = (block for block in blocks(chat(start + rest)) if block.media)
    assert 0 < found.tokens <= 16_384


def test_a_jpeg_with_endless_metadata_is_read_only_so_far():
    file, asked = b"\xff\xd8" + (b"\xff\xe1" + struct.pack(">H", 60_002) + bytes(60_000)) * 99, []
    assert read_dimensions(lambda size: asked.append(size) or file[:size]) is None
    assert sum(asked) < 2**20


def test_other_media_is_priced_by_its_bytes_and_a_url_by_default():
    def media(url):
        document = {"messages": [user({"type": "video_url", "video_url": {"url": url}})]}
        return blocks(document)[-1][1:3]

    short, long = (media(base64.b64encode(image(1, size)).decode()) for size in (10**5, 10**6))
    assert (short[0], long[1] / short[1]) == (Kind.FILE, pytest.approx(10, rel=0.01))
    assert media("https://example.com/a.mp4")[0] == Kind.UNSEEN


@pytest.mark.parametrize("length", [400, 10_000, 3_000_000])
@pytest.mark.parametrize("field", ["prompt", "input", "system"])
def test_text_is_priced_by_its_length_in_few_blocks(field, length):
    found = blocks({field: "a" * length})
    assert sum(block.tokens for block in found) == pytest.approx(length / 4, rel=0.02)
    assert len(found) < 40


def test_token_ids_are_priced_by_their_number():
    tokens = sum(block.tokens for block in blocks({"prompt": list(range(5000))}))
    assert tokens == pytest.approx(5000, abs=10)


@given(st.integers(2000, 60_000), st.sampled_from(["a", 'é"\n']))
def test_texts_share_the_blocks_of_nearly_all_that_they_share(length, unit):
    manual = (unit * length)[:length]
    shared = shared_tokens(chat(text=manual + "one" * 9), chat(text=manual + "other" * 900))
    tokens = len(manual.encode()) / 4
    assert min(0.8 * tokens, tokens - 256) <= shared <= tokens + 1


def test_only_a_prefix_is_shared():
    page, first, second = png(1000, "page"), "What is the total?", "Who signed it?"
    assert shared_tokens(chat(page, text=first), chat(page, text=second)) > 1000
    text_first = ({"messages": [user(text, image_part(page))]} for text in (first, second))
    assert shared_tokens(*text_first) == 0
    turn = chat(page)
    assert (
        shared_tokens(turn, turn | {"messages": [*turn["messages"], ANSWER, user("Why?")]}) > 1000
    )


@pytest.mark.parametrize(
    "field",
    [
        {"model": "adapter"},
        {"cache_salt": "tenant"},
        {"lora_path": "adapter"},
        {"mm_processor_kwargs": {"max_pixels": 1}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"tools": [{"function": {"name": "click"}}]},
    ],
)
def test_what_partitions_a_cache_partitions_the_chain_but_only_a_salt_moves_a_home(field):
    plain = chat(png(1000, "page"))
    assert shared_tokens(plain, plain | field) == 0
    assert shared_tokens(plain | field, plain | field | {"temperature": 1}) > 1000
    is_at_home = read_hints(encode(plain)).media == read_hints(encode(plain | field)).media
    assert is_at_home == ("cache_salt" not in field)


def test_a_request_of_many_images_keeps_its_price_in_a_bounded_chain():
    found = blocks(chat(*(png(100, str(number)) for number in range(500))))
    assert len(found) < 140
    assert sum(block.tokens for block in found) == pytest.approx(50_500, rel=0.01)
