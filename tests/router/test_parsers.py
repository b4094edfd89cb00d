"""Each parser of a client's bytes: it agrees with a plain one, and its cost is bounded."""

import asyncio
import email.parser
import email.policy
import gzip
import json
import sys
import tracemalloc
import zlib
from contextlib import suppress

import brotli
import pytest
from hypothesis import given
from hypothesis import strategies as st
from multidict import CIMultiDict

from limpet.router.clients.client import ANONYMOUS
from limpet.router.clients.registry import offered_digests
from limpet.router.clients.scope import Scope
from limpet.router.clients.scoped_body import scope_body
from limpet.router.fleet.catalog import ModelIndex
from limpet.router.http.codings import BROKEN_CODING, decoders_for, zstd
from limpet.router.http.errors import Refusal
from limpet.router.http.headers import Priority
from limpet.router.media.hints import read_hints
from limpet.router.media.multipart import split_form
from limpet.router.media.skeleton import Skeleton, Span
from limpet.router.media.template import Naming, Template
from tests.bodies import chat, encode, image, user
from tests.router.faults import until_nothing_is_held
from tests.router.test_scoping import values_of

SCOPE = Scope("a", None, Priority.LOW, is_alone=False)
FIELDS = ["type", "image_url", "video_url", "url", "uuid", "messages", "content", "output", "n"]
FIELDS += ["features", "mm_hashes", "cache_salt", "priority", "request_id", "max_tokens", "prompt"]
FIELDS += ["chat_template_kwargs", "sampling_params", "lora_path", "input_audio", "file_data"]
TEXTS = st.builds(
    lambda start, unit, times: start + unit * times,
    st.sampled_from(["", "data:,", "http://a/", "image_url", " ", ":"]),
    st.text('a9"\\,:{é😀\n\ud83d', max_size=4),
    st.sampled_from([0, 1, 2100]),
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner),
    max_leaves=12,
)
DOCUMENTS = st.dictionaries(st.sampled_from(FIELDS), VALUES)


def written(template):
    return b"".join(template.write(Naming()))


def damaged(bodies):
    """As they are, or with a stretch replaced."""
    return bodies | st.builds(
        lambda body, at, gone, new: body[:at] + new + body[at + gone :],
        *(bodies, st.integers(0, 300), st.integers(0, 9), st.binary(max_size=4)),
    )


@given(DOCUMENTS, st.sampled_from([None, 1]))
def test_a_skeleton_writes_out_what_it_read(document, indent):
    skeleton = Skeleton(json.dumps(document, indent=indent).encode())
    template = Template(skeleton.body, skeleton.dump(skeleton.parse()), is_needed=True)
    assert encode(json.loads(written(template))) == encode(document)


@given(TEXTS, st.integers(0, 20), st.booleans())
def test_a_long_string_is_the_same_text_wherever_it_is_cut(text, shift, is_ascii):
    text = json.loads(json.dumps("a" * (2**20 - shift) + text.replace("😀", "é")))
    inside = json.dumps(text, ensure_ascii=is_ascii)[1:-1].encode(errors="surrogatepass")
    span = Span(inside, 0, len(inside))
    assert ("".join(span.chunks()), span.decode(7)) == (text, text[:7])


@given(damaged(DOCUMENTS.map(encode)))
def test_any_body_is_scoped_or_refused(body):
    read_hints(body)
    with suppress(Refusal):
        scoped = scope_body(Skeleton(body), "", "", "/v1/responses", SCOPE)
        for kind in (None, "llama.cpp"):
            try:
                got = json.loads(scoped.prefix.for_engine(kind) + written(scoped.template))
            except ValueError:  # a long string that is broken, which no engine reads either
                with pytest.raises(ValueError):  # noqa: PT011
                    json.loads(body)
                return
            assert got["cache_salt"] not in (None, "", json.loads(body).get("cache_salt"))
            assert got.get("priority", 1) >= 1
            assert SCOPE.owns_response(got["request_id"], None)


@given(st.dictionaries(st.sampled_from(FIELDS), VALUES), VALUES, st.sampled_from(FIELDS[5:8]))
def test_no_field_beside_or_above_a_uuid_hides_it(others, kind, holder):
    part = others | {"image_url": None, "uuid": "theirs"}
    document = {"input": [{"type": kind, holder.replace("messages", "content"): [part]}]}
    with suppress(Refusal):
        scoped = scope_body(Skeleton(encode(document)), "", "", "/v1/responses", SCOPE)
        assert "theirs" not in values_of("uuid", json.loads(b"{" + written(scoped.template)))


@given(st.text('ab"\\\né😀', min_size=1, max_size=4), st.sampled_from([1, 100, 3000]))
def test_a_text_in_an_option_counts_by_what_it_says(unit, times):
    def keys(text, encoding="utf-8"):
        body = json.dumps(chat(chat_template_kwargs={"a": [{text: text}]})).encode(encoding)
        return read_hints(body).blocks

    # In UTF-16 no string is lifted, so it has no placeholders.
    assert keys(unit * times) == keys(unit * times, "utf-16") != keys(unit * times + "!")


PARTS = st.builds(
    lambda name, rest, content: (
        b"--x\r\nContent-Disposition: form-data; name=%b%b\r\n\r\n%b\r\n" % (name, rest, content)
    ),
    st.sampled_from(
        [b'"model"', b"model", b'"file"', b'"a;b"', b'"mo\\del"', b"\"a\"; name*=''model"]
    ),
    st.sampled_from([b"", b'; filename="name.wav"', b'; filename="; name=model"', b"\r\n name=a"]),
    st.sampled_from([b"", b"m", b"\r\n--", b"\r\n--xy", b"\r\n\r\n", b"a\n--x\n"]),
)


@given(damaged(st.lists(PARTS, max_size=3).map(lambda parts: b"".join(parts) + b"--x--\r\n")))
def test_a_form_is_read_as_a_mail_parser_reads_it_or_not_at_all(body):
    kind = "multipart/form-data; boundary=x"
    try:
        fields = split_form(body, kind).fields
    except ValueError:
        assert read_hints(body, kind).is_unread
        return
    parser = email.parser.BytesParser(policy=email.policy.HTTP)
    parts = parser.parsebytes(f"Content-Type: {kind}\r\n\r\n".encode() + body).iter_parts()
    names = [part.get_param("name", header="content-disposition") for part in parts]
    assert names.count("model") <= [field.name for field in fields].count(b"model")


PACKERS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": lambda plain: brotli.compress(plain, quality=1),
    "zstd": zstd.compress,
}
PLAIN = st.builds(
    lambda seed, size, times: image(seed, size) * times,
    *(st.integers(0, 9), st.sampled_from([0, 1, 40_000]), st.sampled_from([1, 7])),
) | st.sampled_from([bytes(2**18), bytes(2**19 + 1)])


@given(PLAIN, st.sampled_from(sorted(PACKERS)), st.integers(1, 3), st.integers(1, 40))
def test_a_coding_is_undone_in_small_steps_and_a_cut_one_is_broken(plain, coding, streams, cut):
    [decode], streams = decoders_for(coding), 1 if coding == "br" else streams
    packed = PACKERS[coding](plain)
    steps = list(decode(packed * streams))
    assert b"".join(steps) == plain * streams
    assert max(map(len, steps)) <= 2**19
    with pytest.raises(BROKEN_CODING):
        list(decode(packed[:-cut]))


@given(st.sampled_from(sorted(PACKERS)), st.data())
def test_a_damaged_coding_raises_nothing_else(coding, data):
    packed = data.draw(damaged(st.just(PACKERS[coding](b"some text" * 99))))
    with suppress(*BROKEN_CODING):
        assert all(len(step) <= 2**19 for step in decoders_for(coding)[0](packed))


@given(st.text(), st.text())
def test_any_header_is_read_or_refused(first, second):
    assert len(offered_digests(CIMultiDict({"authorization": first, "x-api-key": second}))) <= 2
    assert SCOPE.cap_priority(first) >= 1
    assert not SCOPE.owns_response(first, None)
    assert read_hints(b"--x--", f"multipart/{first}", second).model is None
    with suppress(Refusal):
        assert ANONYMOUS.grant_priority(first) is not Priority.HIGH


def calls_made_by(work):
    """A measure of time that does not depend on the machine."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def nested(name, depth):
    inner = [[]] * (10 * depth)
    for _ in range(depth):
        inner = {name: inner}
    return inner


GROWING = {
    "nested parts": lambda n: {"messages": [user(nested("file_data", n), {"image_url": "a"})]},
    "nested options": lambda n: {"chat_template_kwargs": nested("a", n)},
    "parts": lambda n: chat(*(image(seed) for seed in range(n))),
    "turns": lambda n: {"messages": [user("a" * 3000), {"role": "assistant"}] * n},
    "quotes": lambda n: chat(text='"' * 3000 * n),
}


@pytest.mark.parametrize("shape", GROWING)
def test_four_times_the_body_is_at_most_about_four_times_the_work(shape):
    def work(size):
        body = encode(GROWING[shape](size))
        return calls_made_by(lambda: scope_body(Skeleton(body), "", "", "/", SCOPE))

    assert work(200) < 4.5 * work(50)


@given(st.sampled_from([":", "a:", "m:"]), st.sampled_from([1, 80_000]))
def test_a_long_model_name_costs_no_more_than_the_longest_that_is_listed(unit, times):
    index = ModelIndex(
        [type("Engine", (), {"state": "up"})], lambda _: frozenset({"m", "eye:latest"})
    )
    model = read_hints(encode({"model": unit * times})).model
    assert len(model) <= 1024
    assert calls_made_by(lambda: index.get(model)) < 150


HUNGRY = {
    "a url": lambda: encode({"image_data": "http://" + "😀a" * 900_000}),
    "a name": lambda: encode(chat(cache_salt="😀a" * 900_000, prompt_cache_key="é" * 10**6)),
    "texts": lambda: encode({"messages": [user("😀" + "a" * 60_000)] * 200}),
    "objects": lambda: b'{"a":[' + b"{}," * 45_000 + b"{}]}",
    "token ids": lambda: b'{"prompt":[' + b"1," * 5_000_000 + b"1]}",
}


@pytest.mark.parametrize("shape", HUNGRY)
def test_reading_a_body_takes_no_more_memory_than_is_reserved_for_it(shape):
    skeleton = Skeleton(HUNGRY[shape]())
    tracemalloc.start()
    try:
        scope_body(skeleton, "", "", "/", SCOPE)
        assert tracemalloc.get_traced_memory()[1] < skeleton.working_memory + 8 * 2**20
    finally:
        tracemalloc.stop()


async def test_small_gzip_bodies_stay_within_the_budget_and_a_bomb_is_refused(rig):
    [engine] = (await rig.start(1, max_buffered_mb=8, max_body_mb=4)).engines
    large, bomb = (gzip.compress(b'{"a":[' + b"1," * n + b"1]}") for n in (2 * 10**6, 10**7))
    tracemalloc.start()
    try:
        headers = {"Content-Encoding": "gzip"}
        replies = await asyncio.gather(*(rig.post(b, headers=headers) for b in [large, bomb] * 12))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [reply.status for reply in replies] == [200, 413] * 12
    assert peak < 32 * 2**20  # the budget, and the one request that may overdraw it
    assert {each.body for each in engine.received} == {large}
    await until_nothing_is_held(rig)
