"""What an engine is sent for a named client: nothing in it can reach another client's things."""

import codecs
import gzip
import json
from collections import Counter

import aiohttp
import pytest

from tests.bodies import b64, chat, data_url, encode, image, image_part, user
from tests.router.rig import CHAT, placed
from tests.router.test_named_clients import ask, bearer, code, get, named

FILE = image(1, 5000)
INLINE = data_url(FILE)
BY_URL = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
ANTHROPIC = {"type": "image", "source": {"type": "base64", "data": b64(FILE)}}
CLIENTS = [
    named("a"),
    named("b"),
    named("c", cache_group="a"),
    named("d", cache_group="a"),
    named("old", cache_group="unscoped"),
    named("low", priority="low"),
    named("high", priority="high"),
]


@pytest.fixture
async def sent(rig):
    """Sends a request as a client, and returns the document that the engine got."""
    await rig.start(1, clients=CLIENTS, api_key=["plain-key"])

    async def send(name, body=None, path=CHAT, **headers):
        reply = await ask(rig, name, body, path, **headers)
        assert reply.status == 200, await reply.text()
        return json.loads(rig.engines[0].received[-1].body, object_pairs_hook=no_repeats)

    return send


def no_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def asking(*parts, **fields):
    return {"model": "m", "messages": [user(*parts)], **fields}


def values_of(name, node):
    if isinstance(node, dict):
        own = [node[name]] if name in node else []
        return own + values_of(name, list(node.values()))
    return [v for item in node for v in values_of(name, item)] if isinstance(node, list) else []


def without(names, node):
    if isinstance(node, dict):
        return {key: without(names, value) for key, value in node.items() if key not in names}
    return [without(names, item) for item in node] if isinstance(node, list) else node


async def start_kind(rig, owner, clients=CLIENTS, **attributes):
    rig.engines = [await rig.new_engine("e", owner=owner, **attributes)]
    await rig.new_router(clients=clients)
    return rig.engines[0]


async def test_each_client_or_group_has_one_salt_on_every_router_and_under_any_key(rig, sent):
    salts = {name: (await sent(name))["cache_salt"] for name in ("a", "b", "c", "d", "plain")}
    assert salts["c"] == salts["d"]
    assert len(set(salts.values())) == 4
    await rig.new_router(clients=[{"name": "a", "api_key": "new-key"}, named("e", cache_group="a")])
    assert [(await sent(name))["cache_salt"] for name in ("new", "e")] == [salts["a"], salts["c"]]


async def test_no_salt_that_a_client_sends_is_anothers(sent):
    theirs = (await sent("a"))["cache_salt"]
    tries = [theirs, "x", "y", 7, {"a": 1}, "x" * 5000]
    salts = [
        (await sent(who, chat(cache_salt=each)))["cache_salt"] for each in tries for who in "ab"
    ]
    assert len({theirs, *salts}) == 1 + len(salts)
    assert (await sent("a", chat(cache_salt="x")))["cache_salt"] in salts
    assert (await sent("a", chat(cache_salt="")))["cache_salt"] == theirs
    assert (await sent("a", chat(cache_salt=["x", "y"])))["cache_salt"] == salts[2:6:2]
    assert (await sent("old", chat(cache_salt=theirs)))["cache_salt"] != theirs


PART = {"type": "image_url", "image_url": None, "uuid": "page-1"}
NAMED_MEDIA = {
    "chat": asking(PART),
    "with its payload": asking(image_part(FILE) | {"uuid": "page-1"}),
    "a number": asking(PART | {"uuid": 1}),
    "a long name": asking(PART | {"uuid": "p" * 5000}),
    "a part that claims to be text": asking(PART | {"type": "text", "text": "hello"}),
    "a message that claims to be text": {"messages": [user(PART) | {"type": "text"}]},
    "a request that claims to be text": asking(PART, type="tool_use"),
    "batch": {"messages": [[user(PART)]]},
    "responses": {"input": [user({"type": "input_image", "uuid": "page-1"})]},
    "tool output": {"input": [{"type": "function_call_output", "output": [PART]}]},
    "rerank": {"query": "q", "documents": {"content": [PART]}},
    "score": {"text_1": "q", "text_2": [{"content": [PART]}]},
    "token api": {"content_parts": [{"type": "image_url", "url": None, "uuid": "page-1"}]},
    "beside many token ids": asking(PART, token_ids=[7] * 130_000),
}


@pytest.mark.parametrize("shape", NAMED_MEDIA)
async def test_a_uuid_is_its_clients_own_wherever_it_stands(sent, shape):
    body = NAMED_MEDIA[shape]
    got = [await sent(name, body) for name in ("a", "a", "b", "c", "d", "old", "plain")]
    [a, again, b, c, d, old, plain] = [values_of("uuid", each)[0] for each in got]
    assert (a, c) == (again, d)
    assert len({a, b, c, old, plain, *values_of("uuid", body)}) == 6
    assert without({"uuid", "cache_salt"}, got[0]) == without({"uuid"}, body)


async def test_an_owner_can_send_the_name_alone_and_nobody_can_borrow_it(sent):
    [own] = values_of("uuid", await sent("a", NAMED_MEDIA["with its payload"]))
    assert values_of("uuid", await sent("a", asking(PART, cache_salt="x"))) == [own]
    assert values_of("uuid", await sent("b", asking(PART | {"uuid": own}))) != [own]


async def test_a_renderers_hashes_are_its_clients_own(sent):
    body = {"token_ids": [1], "features": {"mm_hashes": {"image": ["h1", "h2"], "video": ["h1"]}}}
    a, again, b = [(await sent(name, body))["features"]["mm_hashes"] for name in "aab"]
    assert a == again
    assert len({*a["image"], *b["image"], "h1", "h2"}) == 6


async def test_inline_media_is_named_by_its_client_its_kind_and_all_of_its_bytes(sent):
    async def name(who, part, **fields):
        got = await sent(who, asking(part, **fields))
        assert without({"uuid", "cache_salt"}, got) == asking(part)
        return values_of("uuid", got)[0]

    first = await name("a", image_part(FILE))
    assert first == await name("a", {"type": "input_image", "image_url": INLINE, "detail": "auto"})
    assert await name("c", image_part(FILE)) == await name("d", image_part(FILE))
    others = [
        await name("b", image_part(FILE)),
        await name("a", image_part(FILE), cache_salt="an end user"),
        await name("a", image_part(FILE[:-1] + b"x")),
        await name("a", image_part(b"short")),
        await name("a", {"type": "video_url", "video_url": {"url": INLINE}}),
        await name("a", {"type": "image_url", "url": data_url(b"flat")}),
        await name("a", {"input_audio": {"data": b64(FILE), "format": "wav"}}),
        await name("a", {"input_audio": {"data": b64(FILE), "format": "mp3"}}),
        await name("a", {"image_embeds": {"image_embeds": b64(FILE), "image_grid_thw": "AA"}}),
        await name("a", {"image_embeds": {"image_embeds": b64(FILE), "image_grid_thw": "AB"}}),
    ]
    assert len({first, *others}) == 1 + len(others)


async def test_media_by_url_goes_uncached_and_the_status_says_what_to_do(rig, sent):
    names = [values_of("uuid", await sent("a", asking(BY_URL)))[0] for _ in range(2)]
    assert names[0] != names[1]
    await sent("b", asking(BY_URL | {"uuid": "mine"}))
    [note] = (await get(rig, "a", "/status.json"))[1]["uncached"]
    assert (note["client"], note["requests"], note["cause"]) == ("a", 2, "url")
    assert "send it inline" in note["remedy"]
    assert (await get(rig, "b", "/status.json"))[1]["uncached"] == []


async def test_a_uuid_does_not_change_which_source_of_a_part_counts(rig, sent):
    video = {"type": "video_url", "video_url": {"url": INLINE}}
    [part] = (await sent("a", asking(video | {"image_url": None})))["messages"][0]["content"]
    assert part.keys() == {"type", "video_url", "uuid"}
    text = {"type": "text", "text": "hello", "image_url": INLINE}
    assert not values_of("uuid", await sent("a", asking(text)))
    reply = await ask(rig, "a", asking(video | {"image_url": INLINE}))
    assert await code(reply) == (400, "unreadable_body")


async def test_all_else_reaches_the_engine_as_it_was_meant(sent):
    lookalike = {"image_url": INLINE, "uuid": "the client's text"}
    body = asking(
        'é 😀 \ud83d "quoted" \\ \0' * 400,
        "plain " * 1000,
        {"type": "tool_use", "input": {"content": [lookalike]}},
        tools=[{"function": {"parameters": {"examples": [lookalike]}}}],
        documents=[{"uuid": "d1", "text": "a"}],
        numbers=[1.0, 1e-320, -0.0, 10**30, 0.1 + 0.2],
        **{"k" * 3000: None},
    )
    assert json.dumps(without({"cache_salt"}, await sent("a", body))) == json.dumps(body)
    assert (await sent("a", b" {} ")).keys() == {"cache_salt"}


async def test_with_one_group_or_the_unscoped_one_media_is_left_alone(rig, sent):
    body = asking(image_part(FILE), BY_URL)
    assert await sent("old", body) == body
    await rig.new_router(clients=CLIENTS[2:4])
    got = await sent("c", body)
    assert got.pop("cache_salt")
    assert got == body


async def test_without_named_clients_a_body_goes_byte_for_byte(rig):
    await rig.start(1, api_key=["a-key"])
    body = b'{"priority": -9,  "cache_salt": "x", "messages": [{"content": [%b]}]}' % encode(PART)
    await ask(rig, "a", body, **{"X-Vllm-Priority": "-9"})
    [got] = rig.engines[0].received
    assert (got.body, got.headers["X-Vllm-Priority"]) == (body, "-9")


DISGUISES = {
    "repeated keys": lambda text: (b'{"cache_salt": "x", "messages": 1, ' + text[1:].encode(), {}),
    "escaped keys": lambda text: (text.replace("uuid", r"\u0075uid").encode(), {}),
    "a byte-order mark": lambda text: (codecs.BOM_UTF8 + text.encode(), {}),
    "utf-16": lambda text: (text.encode("utf-16"), {"Content-Type": "text/plain; charset=utf-16"}),
    "gzip": lambda text: (gzip.compress(text.encode()), {"Content-Encoding": "gzip"}),
    "an unknown coding": lambda text: (text.encode(), {"Content-Encoding": "secret"}),
}


@pytest.mark.parametrize("disguise", DISGUISES)
async def test_however_a_body_is_spelled_the_engine_gets_the_same(rig, sent, disguise):
    document = asking(PART, image_part(FILE), cache_salt="s", priority=-9)
    body, headers = DISGUISES[disguise](json.dumps(document))
    assert await sent("a", document) == await sent("a", body, **headers)
    got = rig.engines[0].received[-1].headers
    assert (got["Content-Type"], got.get("Content-Encoding")) == ("application/json", None)


FORM = {"Content-Type": "multipart/form-data; boundary=x"}
FIELD = b'--x\r\nContent-Disposition: form-data; name="%b"\r\n\r\nvalue\r\n--x--\r\n'
UNREADABLE = {
    "broken": (b'{"messages": [', {}),
    "an array": (b"[]", {}),
    "not utf-8": (b'{"a": "\xff"}', {}),
    "deep": (b'{"a":' * 5000 + b"1" + b"}" * 5000, {}),
    "intricate": (encode(asking(*[PART] * 60_000)), {}),
    "many fields": (encode(dict.fromkeys(map(str, range(120_000)), 0)), {}),
    "plain, said to be gzip": (encode(asking(PART)), {"Content-Encoding": "gzip"}),
    "json, said to be a form": (encode(asking(PART, text=(FIELD % b"a").decode())), FORM),
    "a form's own salt": (FIELD % b"cache_salt", FORM),
    "a form's disguised salt": (FIELD % b'a"; name="cache_salt', FORM),
}


@pytest.mark.parametrize("case", UNREADABLE)
async def test_what_cannot_be_read_is_refused(rig, sent, case):
    body, headers = UNREADABLE[case]
    assert await code(await ask(rig, "a", body, **headers)) == (400, "unreadable_body")
    assert not rig.engines[0].received
    await rig.until_metric("limpet_buffered_bytes", 0)


async def test_a_long_text_full_of_commas_is_not_taken_for_intricate(sent):
    body = chat(text='"a",' * 150_000)
    assert without({"cache_salt"}, await sent("a", body)) == body


async def test_a_form_gets_the_salt_as_a_field(rig, sent):
    salt = (await sent("a"))["cache_salt"]
    form = aiohttp.FormData({"model": "m"})
    form.add_field("file", FILE, filename="my name.wav")
    await ask(rig, "a", form, "/v1/audio/transcriptions")
    got = rig.engines[0].received[-1]
    assert got.body.startswith(b"--" + got.headers["Content-Type"].split("=")[1].encode())
    assert b'name="cache_salt"\r\n\r\n%b\r\n--' % salt.encode() in got.body
    assert FILE in got.body


@pytest.mark.parametrize(
    ("name", "asked", "granted"),
    [
        *(("low", asked, 1) for asked in (-999, "-999", -999.0, " -9_9", 0, "junk")),
        *(("a", -1, 0), ("plain", -1, 0), ("a", 5, 5), ("low", 5, 5), ("high", -999, -999)),
    ],
)
async def test_a_priority_is_capped_by_the_keys(rig, sent, name, asked, granted):
    headers = {"X-Vllm-Priority": str(asked), "x-override-priority": "9"}
    assert (await sent(name, chat(priority=asked), **headers))["priority"] == granted
    got = rig.engines[0].received[-1].headers
    assert got.getall("X-Vllm-Priority") == [str(granted)]
    assert ("x-override-priority" in got) == (name == "high")


@pytest.mark.parametrize(
    ("owner", "path", "body"),
    [
        ("vllm", "/v1/messages", asking(ANTHROPIC)),
        ("vllm", "/cohere/v2/chat", chat()),
        ("vllm", "/v2/embed", {"texts": ["a"]}),
        ("sglang", CHAT, chat(FILE)),
        ("sglang", "/v1/embeddings", {"input": "a"}),
        ("sglang", "/v1/decisions", {"input": "a"}),
    ],
)
async def test_what_an_engine_cannot_keep_apart_is_for_one_group_only(rig, owner, path, body):
    engine = await start_kind(rig, owner)
    reply = await ask(rig, "a", body, path)
    assert await code(reply) == (400, "cannot_be_scoped")
    assert "cache_group: unscoped" in await reply.text()
    assert not engine.received
    assert (await ask(rig, "a", chat(), "/v1/messages")).status == 200
    assert (await ask(rig, "old", body, path)).status == 200
    await rig.new_router(clients=CLIENTS[2:4])
    assert (await ask(rig, "c", body, path)).status == 200
    assert (b"cache_salt" in engine.received[-1].body) == (path != "/v1/decisions")
    await rig.until_metric("limpet_in_flight_requests", 0)


async def test_sglang_gets_no_priority_since_any_would_pass_the_others(rig):
    engine = await start_kind(rig, "sglang")
    for name in ("a", "high"):
        await ask(rig, name, chat(priority=999))
    assert [json.loads(each.body).get("priority") for each in engine.received] == [None, 999]


async def test_llama_cpp_caches_prompts_only_for_a_single_group(rig):
    engine = await start_kind(rig, "llamacpp")
    for name in ("a", "old"):
        await ask(rig, name, chat(cache_prompt=True))
    assert "same cache_group" in (await get(rig, "a", "/status.json"))[1]["uncached"][0]["remedy"]
    await rig.new_router(clients=CLIENTS[2:4])
    await ask(rig, "c", chat(cache_prompt=True))
    assert [json.loads(got.body)["cache_prompt"] for got in engine.received] == [False, False, True]


async def test_the_built_in_engine_loses_no_cache_to_a_url(rig):
    await start_kind(rig, "limpet")
    await ask(rig, "a", asking(BY_URL))
    assert (await get(rig, "a", "/status.json"))[1]["uncached"] == []


async def test_one_image_under_many_salts_has_homes_all_over_the_fleet(rig):
    await rig.start(4)
    replies = [await rig.post(chat(FILE, cache_salt=str(n % 60))) for n in range(120)]
    assert list(map(placed, replies[:60])) == list(map(placed, replies[60:]))
    assert {reason for _, reason in map(placed, replies)} == {"home"}
    assert min(Counter(map(placed, replies[:60])).values()) >= 8
    assert placed(await rig.post(chat(FILE)))[0] == rig.ranking(FILE)[0].name


async def test_a_body_that_waits_on_disk_is_scoped_too(rig):
    rig.engines = [await rig.new_engine(name, models=[name]) for name in "mn"]
    await rig.new_router(clients=CLIENTS, max_buffered_mb=1)
    body = chat(image(1, 900_000))
    assert (await rig.post(body, headers=bearer("a-key"))).status == 200
    got = json.loads(rig.engines[0].received[0].body)
    assert (without({"uuid", "cache_salt"}, got), len(values_of("uuid", got))) == (body, 1)
