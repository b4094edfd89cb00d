import base64
import codecs
import json
import textwrap

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from limpet.router.media.hints import read_hints
from limpet.router.media.skeleton import MAX_STRUCTURE_BYTES
from tests.bodies import b64, chat, data_url, encode, image, image_part, user


def keys(document):
    return read_hints(document if isinstance(document, bytes) else encode(document)).media


def key_of(content):
    return xxh3_64_intdigest(b64(content).rstrip("=").encode())


def in_chat(part, role="user"):
    return {"messages": [{"role": role, "content": [part]}]}


def at_url(url):
    return in_chat({"type": "image_url", "image_url": {"url": url}})


FILE = image(1, 5000)
URL, BARE = data_url(FILE), b64(FILE)
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BARE}}
RESPONSES = {"type": "input_image", "image_url": URL, "file_id": None}
SHAPES = {
    "chat": at_url(URL),
    "bare string": in_chat({"type": "image_url", "image_url": URL}),
    "no type": in_chat({"image_url": URL}),
    "tool role": in_chat(image_part(FILE), role="tool"),
    "video": in_chat({"type": "video_url", "video_url": {"url": URL}}),
    "audio url": in_chat({"type": "audio_url", "audio_url": {"url": URL}}),
    "input audio": in_chat({"type": "input_audio", "input_audio": {"data": BARE, "format": "wav"}}),
    "embeddings": in_chat({"type": "image_embeds", "image_embeds": BARE}),
    "embeddings with a grid": in_chat(
        {"image_embeds": {"image_embeds": BARE, "image_grid_thw": "AAAA"}}
    ),
    "file": in_chat({"type": "file", "file": {"filename": "a.pdf", "file_data": URL}}),
    "rerank": {"query": "q", "documents": {"content": [image_part(FILE)]}},
    "score": {"text_1": "q", "text_2": {"content": [image_part(FILE)]}},
    "responses": {"input": [{"role": "user", "content": [RESPONSES]}]},
    "responses file": {"input": [user({"type": "input_file", "file_data": URL})]},
    "function output": {"input": [{"type": "function_call_output", "output": [RESPONSES]}]},
    "screenshot": {"input": [{"output": {"type": "computer_screenshot", "image_url": URL}}]},
    "anthropic": in_chat(ANTHROPIC),
    "anthropic tool result": in_chat({"type": "tool_result", "content": [ANTHROPIC]}),
    "sglang": {"text": "q", "image_data": BARE},
    "sglang embedding": {"input": [{"text": "q"}, {"text": "q", "image": URL, "video": None}]},
    "sglang video embedding": {"input": [{"video": URL}]},
    "cohere": {"images": [URL], "input_type": "image"},
    "llama.cpp": {"prompt": {"prompt_string": "<__media__>", "multimodal_data": [BARE]}},
    "sglang list": {"text": ["q"], "image_data": [[URL]]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_one_file_has_one_key_in_every_shape(shape):
    assert keys(SHAPES[shape]) == (key_of(FILE),)


def wrapped(text, newline):
    return newline.join(text[n : n + 76] for n in range(0, len(text), 76)) + newline


HEAD = "data:image/png;base64,"
SPELLINGS = {
    "plain": lambda file: HEAD + b64(file),
    "lf": lambda file: HEAD + wrapped(b64(file), "\n"),
    "crlf": lambda file: HEAD + wrapped(b64(file), "\r\n"),
    "unpadded": lambda file: HEAD + b64(file).rstrip("="),
    "url-safe": lambda file: HEAD + base64.urlsafe_b64encode(file).decode(),
    "space": lambda file: f"{HEAD} {b64(file)}",
    "upper case": lambda file: "DATA:IMAGE/JPG;BASE64," + b64(file),
    "parameters": lambda file: "data:image/jpeg;charset=utf-8;base64," + b64(file),
    "bare": b64,
}
ESCAPES = {
    "none": ("/", "/"),
    "php": ("/", r"\/"),
    ".net": ("+", r"\u002B"),
    "gson": ("=", r"\u003d"),
}


@pytest.mark.parametrize("size", [1, 200, 5000, 700_000])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_file_has_one_key_in_every_spelling(spelling, size):
    file = image(size, size)
    text = json.dumps(at_url(SPELLINGS[spelling](file)))
    for plain, escaped in ESCAPES.values():
        assert keys(text.replace(plain, escaped).encode()) == (key_of(file),)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_the_text_encoding_does_not_matter(encoding):
    assert keys(json.dumps(chat(FILE)).encode(encoding)) == (key_of(FILE),)


def test_half_an_emoji_in_the_text_does_not_hide_the_image():
    assert keys(chat(FILE, text="cut short \ud83d")) == (key_of(FILE),)


@given(
    texts=st.lists(st.text('ab"\\,: \n{é😀', max_size=8), max_size=3),
    repeats=st.sampled_from([1, 300, 3000]),
    head=st.sampled_from([HEAD, "", "http://a/", "data:" + "x" * 300 + ",", " data:a,", "é,"]),
    unit=st.text('Ab+/-_= \n\t"\\,:é😀', min_size=1, max_size=7),
    length=st.sampled_from([1, 2100, 70_000]),
    escaped=st.sets(st.sampled_from("+/=Ad:,")),
    indent=st.sampled_from([None, 1, 600]),
    ascii_only=st.booleans(),
)
def test_the_fast_path_agrees_with_a_plain_parse(
    texts, repeats, head, unit, length, escaped, indent, ascii_only
):
    part = {"image_url": head + unit * length}
    document = {"messages": [user(*(text * repeats for text in texts), part)], "ids": [7] * repeats}
    text = json.dumps(document, indent=indent, ensure_ascii=ascii_only)
    literal = json.dumps(part["image_url"], ensure_ascii=ascii_only)

    def respell(chars):
        plain = (json.dumps(char, ensure_ascii=ascii_only)[1:-1] for char in chars)
        return "".join(f"\\u{ord(char):04x}" if char in escaped else char for char in plain)

    body = text.replace(literal, f'"{respell(head)}{respell(unit) * length}"').encode()
    assert json.loads(body) == document
    assume(text.count(",") < 90_000)  # or only the fast path reads it at all
    # In UTF-16 no string is lifted, so this is the plain parse.
    plain = text.encode("utf-16")
    assume(len(plain) <= MAX_STRUCTURE_BYTES)  # past that, it is not parsed at all
    assert keys(body) == keys(plain) != ()


def test_keys_follow_the_order_of_the_document_without_repeats():
    a, b, c = image(1), image(2), image(3)
    assert keys(chat(b, a, b, c)) == (key_of(b), key_of(a), key_of(c))


def test_a_remote_url_is_keyed_by_its_text():
    url = "https://example.com/a-b.png?signature=" + "s" * 3000
    anthropic = in_chat({"type": "image", "source": {"type": "url", "url": url}})
    assert keys(at_url(url)) == keys(anthropic) == keys({"image_data": url})
    assert keys(at_url(url)) != keys(at_url(url.replace("-", "+")))


def test_a_uuid_is_the_key_with_or_without_a_payload():
    full = keys(in_chat(image_part(FILE) | {"uuid": "page-1"}))
    assert full == keys(in_chat({"type": "image_url", "image_url": None, "uuid": "page-1"}))
    assert full == keys(in_chat({"type": "image_url", "uuid": "page-1"}))
    assert full not in [(), keys(in_chat(image_part(FILE) | {"uuid": "page-2"}))]


@pytest.mark.parametrize("left_out", [None, {}, "", {"url": None}, {"url": "", "detail": "low"}])
def test_only_a_uuid_without_its_payload_needs_a_cache(left_out):
    parts = image_part(FILE) | {"uuid": "a"}, {"image_url": left_out, "uuid": "b"}
    hints = read_hints(encode({"messages": [user(*parts)]}))
    assert (hints.uuids, hints.bare_uuids) == (hints.media, hints.media[1:])


@pytest.mark.parametrize("tokens", [10, 130_000])
def test_the_token_api_is_keyed_by_its_hashes(tokens):
    document = {"token_ids": [7] * tokens, "features": {"mm_hashes": {"image": ["h1", "h2"]}}}
    parts = ({"type": "image_url", "uuid": name} for name in ("h1", "h2"))
    assert keys(document) == keys({"messages": [user(*parts)]}) != ()


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize(
    "bulk",
    [
        lambda: [7] * 130_000,
        lambda: [{"model": "decoy", "content": "cut \ud83d and \ude00 \\ud83d"}] * 60_000,
        lambda: ['"model": "decoy" ' * 100] * 6000,
    ],
    ids=["token ids", "messages", "quotes"],
)
def test_a_body_too_big_to_search_keeps_its_own_fields(bulk, start):
    fields = {"model": "eye 😀", "background": True, "request_id": "r", "previous_response_id": "p"}
    hints = read_hints(start + encode({"input": bulk(), **fields}))
    found = hints.model, hints.is_background, hints.request_id, hints.previous_response
    assert found == tuple(fields.values())


def test_a_file_id_is_one_key_across_apis():
    responses = keys({"input": [user({"type": "input_image", "file_id": "f1"})]})
    assert responses == keys(in_chat({"type": "file", "file": {"file_id": "f1"}})) != ()


@pytest.mark.parametrize(
    "document",
    [
        chat(text=json.dumps(image_part(FILE))),
        chat(text=URL),
        chat(tools=[{"function": {"parameters": {"examples": [{"image_url": URL}]}}}]),
        in_chat({"image": URL, "images": [URL]}),
        chat(metadata={"image_url": URL}),
        in_chat({"type": "tool_use", "input": {"image_url": URL}}),
        in_chat({"type": "text", "text": "a", "uuid": "not media"}),
    ],
)
def test_what_only_looks_like_media_is_not(document):
    assert keys(document) == ()


def test_an_upload_keeps_its_key_under_any_boundary():
    def upload(boundary, quote):
        body = textwrap.dedent(f"""\
            --{boundary}
            Content-Disposition: form-data; name="model"

            whisper
            --{boundary}
            Content-Disposition: form-data; name="file"; filename="a.wav"

            FILE
            --{boundary}--
            """).replace("\n", "\r\n")
        content_type = f"multipart/form-data; boundary={quote}{boundary}{quote}"
        return read_hints(body.encode().replace(b"FILE", sound), content_type).media

    sound = image(5, 500_000)
    assert upload("abc", "") == upload("x y", '"') == (key_of(sound),)


@pytest.mark.parametrize(
    ("fields", "model"),
    [
        (["model=a", "model=a"], "a"),
        (["model=a", "model=b"], None),
        (["model=a", *["other=1"] * 300, "model=b"], None),
    ],
)
def test_a_form_names_a_model_only_if_every_server_would_read_the_same(fields, model):
    part = '--x\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
    body = "".join(part.format(*field.split("=")) for field in fields) + "--x--\r\n"
    assert read_hints(body.encode(), "multipart/form-data; boundary=x").model == model


FIELDS = ["type", "image_url", "url", "uuid", "source", "messages", "content", "role", "input"]
FIELDS += ["images", "image", "features", "mm_hashes", "request_id"]
JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "user", "base64", "image_url", "\ud800"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(FIELDS), inner),
)


@given(JSON.map(encode) | st.binary())
def test_any_body_gives_hints_and_no_error(body):
    assert all(0 <= key < 2**64 for key in keys(body))
