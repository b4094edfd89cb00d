"""Each file goes to a vLLM engine once, and after that by its name. No answer may differ."""

import asyncio
import gzip
import json
import re

import pytest
from aiohttp import web

from tests.bodies import chat, data_url, encode, image, image_part, user
from tests.router.faults import until_nothing_is_held
from tests.router.naming_vllm import NamingVllm, refusal, seen_as
from tests.router.rig import ADMIN_KEY, CHAT, Rig, in_both_modes
from tests.router.timed import on_virtual_clock
from tests.waiting import until

PAGE = image("page")
LARGE = image("large", 100_000)  # Only a large file is worth following.
WHOLE = True
NAMED = False


async def start(rig, engines=1, **settings):
    rig.engines = [await rig.new_engine(f"e{number}") for number in range(engines)]
    fakes = list(map(NamingVllm, rig.engines))
    rig.router = await rig.new_router(**settings)
    return fakes[0] if engines == 1 else fakes


def about(*parts, **fields):
    return {"model": "m", "messages": [user(*parts, "What is this?")], **fields}


def by_url(url, field="image_url", **fields):
    return {"type": field, field: {"url": url}, **fields}


async def saw(reply):
    assert reply.status == 200, await reply.text()
    return json.loads(re.search(r'"saw": (\[.*?\])', await reply.text())[1])


def pictures(*contents):
    return [seen_as(data_url(content)) for content in contents]


async def status(rig):
    return await (await rig.client.get("/status.json")).json()


@in_both_modes
async def test_a_file_goes_whole_once_and_a_new_one_goes_beside_the_names(rig, tmp_path):
    vllm = await start(rig, access_log=(log := tmp_path / "log"))
    shots = [image(turn) for turn in range(3)]
    for turn in (1, 2, 3, 3):
        assert await saw(await rig.post(chat(*shots[:turn]))) == pictures(*shots[:turn])
    assert vllm.sent() == [[WHOLE], [NAMED, WHOLE], [NAMED, NAMED, WHOLE], [NAMED] * 3]

    size = 6 * len(encode(image_part(shots[0])["image_url"]).replace(b": ", b":"))
    await rig.until_metric("limpet_files_not_sent_total", 6, engine="e0")
    assert await rig.metric("limpet_bytes_not_sent_total") == size
    assert await rig.metric("limpet_engine_takes_names") == 1
    document = await status(rig)
    assert document["by_name"] == {"files_not_sent": 6, "bytes_not_sent": size, "name_misses": 0}
    assert document["engines"][0]["by_name"] == {"modalities": ["image"], "why_not": None}
    await until(lambda: log.read_text().count("\n") == 4)
    lines = map(json.loads, log.read_text().splitlines())
    assert [line["files_not_sent"] for line in lines] == [0, 1, 2, 3]


async def test_all_else_in_the_body_stays_as_it_was(rig):
    vllm = await start(rig)
    tool = {
        "type": "function",
        "function": {"parameters": {"uuid": "mine", "image_url": "é" * 9000}},
    }
    document = chat(PAGE, text='a "long" text\n' * 900, tools=[tool], temperature=1e-7)
    await rig.post(document)
    got = json.loads(vllm.engine.received[0].body)
    assert re.fullmatch("[0-9a-f]{64}", got["messages"][0]["content"][0].pop("uuid"))
    assert got == document


async def error_event(request):
    reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await reply.prepare(request)
    await reply.write(b'data: {"error": {"message": "KeyError", "code": 500}}\n\n')
    return reply


async def another_400(request):
    return refusal(400, "Expected a cached item")


async def a_500(request):
    return refusal(500, "AssertionError")


@in_both_modes
@pytest.mark.parametrize("on_miss", [None, another_400, a_500, error_event])
async def test_a_wrong_guess_costs_one_round_trip_to_the_same_engine(rig, on_miss):
    fakes = await start(rig, engines=2)
    [vllm] = (each for each in fakes if each.engine is rig.ranking(PAGE)[0])
    vllm.on_miss = on_miss
    await rig.post(chat(PAGE))
    vllm.cache.clear()
    for _ in range(2):
        assert await saw(await rig.post(chat(PAGE, stream=True))) == pictures(PAGE)
    assert vllm.sent() == [[WHOLE], [NAMED], [WHOLE], [NAMED]]
    await rig.until_metric("limpet_name_misses_total", 1)
    assert await rig.metric("limpet_retries_total") == 0
    assert (await status(rig))["requests"]["failed"] == 0
    await until_nothing_is_held(rig)


async def test_a_request_that_is_wrong_itself_goes_whole_once_and_is_no_miss(rig):
    vllm = await start(rig)
    await rig.post(chat(PAGE))
    vllm.engine.fail_with(400)
    assert (await rig.post(chat(PAGE))).status == 400
    assert vllm.sent() == [[WHOLE], [NAMED], [WHOLE]]
    assert await rig.metric("limpet_name_misses_total") == 0


@in_both_modes
@pytest.mark.parametrize("failure", [a_500, error_event])
async def test_a_file_of_a_refused_request_gets_a_second_try_though_it_went_whole(rig, failure):
    """vLLM's API process has cached the file and its core has not, so the next request fails."""
    vllm = await start(rig)
    answers = iter([another_400, failure])
    vllm.engine.answer = lambda request: next(answers, vllm.answer)(request)
    assert (await rig.post(chat(PAGE))).status == 400
    for _ in range(2):
        assert await saw(await rig.post(chat(PAGE, stream=True))) == pictures(PAGE)
    assert vllm.sent() == [[WHOLE], [WHOLE], [WHOLE], [NAMED]]
    assert await rig.metric("limpet_retries_total") == 0


@pytest.mark.parametrize(("code", "tries"), [(400, 1), (500, 2)])
async def test_a_file_of_a_refused_request_gets_no_more_tries_than_could_help(rig, code, tries):
    vllm = await start(rig)
    vllm.engine.fail_with(400)
    await rig.post(chat(PAGE))
    vllm.engine.fail_with(code)
    assert (await rig.post(chat(PAGE))).status == code
    assert vllm.sent() == [[WHOLE]] * (1 + tries)


@in_both_modes
async def test_a_retry_on_another_engine_has_the_whole_file(rig):
    fakes = await start(rig, engines=2)
    home, other = sorted(fakes, key=lambda each: rig.ranking(PAGE).index(each.engine))
    await rig.post(chat(PAGE))
    home.engine.fail_with(503)
    assert await saw(await rig.post(chat(PAGE))) == pictures(PAGE)
    assert (home.sent(), other.sent()) == ([[WHOLE], [NAMED]], [[WHOLE]])


async def test_an_engine_that_drops_an_unknown_name_is_never_sent_one(rig):
    vllm = await start(rig)
    vllm.drops_unknown_names = True
    for _ in range(2):
        await rig.post(chat(PAGE))
    assert [each.body for each in vllm.engine.received] == [encode(chat(PAGE))] * 2
    assert vllm.engine.name_probes == 1
    why_not = "image: it took a name that it cannot know"
    assert (await status(rig))["engines"][0]["by_name"] == {"modalities": [], "why_not": why_not}


@pytest.mark.parametrize("is_seen_down", [True, False])
async def test_an_engine_must_show_it_again_after_a_restart(rig, is_seen_down):
    vllm = await start(rig)
    if not is_seen_down:
        vllm.engine.metrics = "process_start_time_seconds 1\nvllm:num_requests_running 0\n"
        await rig.until_metric("limpet_engine_info", 1, kind="vllm")
    await rig.post(chat(PAGE))
    vllm.cache.clear()
    vllm.drops_unknown_names = True
    if is_seen_down:
        vllm.engine.kill()
        await rig.until_healthy(0)
        await vllm.engine.start()
        await rig.until_healthy(1)
    else:
        vllm.engine.metrics = vllm.engine.metrics.replace("seconds 1", "seconds 2")
        await rig.until_metric("limpet_engine_takes_names", 0)
    assert await saw(await rig.post(chat(PAGE))) == pictures(PAGE)


@pytest.mark.parametrize(("takes_audio", "repeat"), [(False, NAMED), (True, WHOLE)])
async def test_a_video_is_left_out_only_if_its_sound_is_of_no_use(rig, takes_audio, repeat):
    vllm = await start(rig)
    vllm.takes_audio = takes_audio
    for _ in range(2):
        await rig.post(about(by_url("data:video/mp4;base64,AAAA", "video_url"), image_part(PAGE)))
    assert vllm.sent() == [[WHOLE, WHOLE], [repeat, NAMED]]


async def test_names_stop_where_nearly_all_of_them_miss(rig):
    vllm = await start(rig)
    for _ in range(20):
        vllm.cache.clear()
        assert await saw(await rig.post(chat(PAGE))) == pictures(PAGE)
    assert vllm.sent().count([NAMED]) == 12
    assert "most names missed" in (await status(rig))["engines"][0]["by_name"]["why_not"]


async def test_a_reset_through_the_router_causes_no_miss(rig):
    vllm = await start(rig, admin_key=ADMIN_KEY)
    await rig.post(chat(PAGE))
    vllm.engine.answer = vllm.engine.ok
    assert (await rig.admin("POST", "reset-caches"))[0] == 200
    vllm.engine.answer = vllm.answer
    vllm.engine.received.clear()
    await rig.post(chat(PAGE))
    assert vllm.sent() == [[WHOLE]]


@pytest.mark.parametrize(
    ("route", "fields", "repeat"),
    [
        ("/v1/embeddings", {}, NAMED),
        ("/v1/responses", {"store": False}, NAMED),
        ("/v1/responses", {}, WHOLE),
        ("/v1/responses", {"store": True}, WHOLE),
        ("/tokenize", {}, WHOLE),
        ("/pooling", {}, WHOLE),
    ],
)
async def test_files_are_left_out_only_where_the_engine_reads_them_at_once(
    rig, route, fields, repeat
):
    vllm = await start(rig)
    document = chat(PAGE, **fields)
    if route == "/v1/responses":
        part = {"type": "input_image", "image_url": data_url(PAGE), "detail": "auto"}
        document = {"model": "m", "input": [{"role": "user", "content": [part]}], **fields}
    for _ in range(2):
        assert await saw(await rig.post(document, path=route)) == pictures(PAGE)
    assert vllm.sent() == [[WHOLE], [repeat]]


@pytest.mark.parametrize(
    ("part", "repeat"),
    [
        (by_url("https://a.example/now.png"), WHOLE),
        (by_url("https://a.example/now.png", uuid="tuesday"), NAMED),
        (by_url("https://a.example/kept/1.png"), NAMED),
        (by_url("https://a.example/kept/../now.png"), WHOLE),
        (by_url("https://a.example/kept/%2e%2e/now.png"), WHOLE),
    ],
)
async def test_a_url_is_left_out_only_if_someone_says_that_it_does_not_change(rig, part, repeat):
    vllm = await start(rig, immutable_url=["https://a.example/kept/"])
    for _ in range(2):
        await rig.post(about(part))
    assert vllm.sent() == [[WHOLE], [repeat]]
    assert (vllm.names()[0] is None) == (repeat == WHOLE)


async def test_whatever_changes_how_a_file_is_read_changes_its_name(rig):
    vllm = await start(rig)
    low = {"type": "image_url", "image_url": {"url": data_url(PAGE), "detail": "low"}}
    documents = [
        chat(PAGE),
        chat(PAGE + b"!"),
        chat(PAGE, cache_salt="a"),
        chat(PAGE, mm_processor_kwargs={"max_pixels": 1000}),
        chat(PAGE, media_io_kwargs={"video": {"fps": 1}}),
        about(low),
        about(by_url(data_url(PAGE), "video_url")),
    ]
    for document in documents:
        await rig.post(document)
    assert vllm.sent() == [[WHOLE]] * len(documents)
    assert len(set(vllm.names())) == len(documents)


@pytest.mark.parametrize("content", [PAGE, LARGE])
async def test_a_file_has_one_name_however_its_json_is_written(rig, content):
    vllm = await start(rig)
    await rig.post(chat(content))
    await rig.post(encode(chat(content)).replace(b"/", b"\\/").replace(b"+", b"\\u002B"))
    await rig.post(json.dumps(chat(content, text="Another question?"), indent=2).encode())
    assert len(set(vllm.names())) == 1


@in_both_modes
async def test_a_client_cannot_put_another_file_under_a_name(rig):
    vllm = await start(rig)
    await rig.post(chat(PAGE))
    [name] = vllm.names()
    assert (
        await rig.post(about({"type": "image_url", "image_url": None, "uuid": name}))
    ).status == 400

    vllm.cache.clear()
    forged = encode(about(image_part(image("forged")) | {"uuid": name}))
    spellings = [
        forged,
        forged.replace(b'"uuid"', b'"\\u0075uid"'),
        forged.replace(b'"uuid"', b'"uuid": "first", "uuid"'),
        forged.replace(b'"type": "image_url", ', b""),
        forged.replace(b'"messages"', b'"messages": [], "messages"'),
        forged.decode().encode("utf-16"),
        forged.replace(b'"model"', b'"padding": [%b{}], "model"' % (b"{}," * 200_000)),
    ]
    for route in (CHAT, "/tokenize", "/invocations"):
        for body in spellings:
            await rig.post(body, path=route)
        await rig.post(forged, path=route, headers={"Content-Encoding": "gzip"})
        await rig.post(
            forged, path=route, headers={"Content-Type": "multipart/form-data; boundary=a"}
        )
        zipped = await rig.post(
            gzip.compress(forged), path=route, headers={"Content-Encoding": "gzip"}
        )
        assert (await zipped.json())["error"]["code"] == "unreadable_body"
    assert vllm.cache
    assert name not in vllm.cache
    assert await saw(await rig.post(chat(PAGE))) == pictures(PAGE)


async def test_a_client_that_names_its_own_files_can_go_on_doing_so(rig):
    await start(rig, engines=2)
    await rig.post(about(image_part(PAGE) | {"uuid": "mine"}))
    bare = {"type": "image_url", "image_url": None, "uuid": "mine"}
    assert await saw(await rig.post(about(bare))) == pictures(PAGE)


async def test_named_clients_have_names_of_their_own(rig, tmp_path):
    config = tmp_path / "limpet.yaml"
    config.write_text("clients: [{name: a, api_key: key-a}, {name: b, api_key: key-b}]")
    vllm = await start(rig, config=config)
    for key in ("key-a", "key-b") * 2:
        reply = await rig.post(chat(PAGE), headers={"Authorization": f"Bearer {key}"})
        assert await saw(reply) == pictures(PAGE)
    assert vllm.sent() == [[WHOLE], [WHOLE], [NAMED], [NAMED]]
    assert len(set(vllm.names())) == 2


@pytest.mark.parametrize(("owner", "send_whole"), [("sglang", False), ("vllm", True)])
async def test_otherwise_an_engine_gets_the_clients_own_bytes(rig, owner, send_whole):
    engine = await rig.new_engine("e0", owner=owner)
    rig.engines = [engine]
    rig.router = await rig.new_router(send_whole=send_whole)
    body = json.dumps(about(image_part(PAGE), image_part(LARGE) | {"uuid": "mine"}), indent=1)
    for _ in range(2):
        await rig.post(body.encode())
    assert [each.body for each in engine.received] == [body.encode()] * 2
    assert engine.name_probes == 0


@in_both_modes
@pytest.mark.parametrize("stream", [True, False])
async def test_copies_that_arrive_together_are_decoded_once(rig, stream):
    vllm = await start(rig)
    vllm.may_decode.clear()
    vllm.may_answer.clear()
    copies = [rig.post_soon(chat(LARGE, stream=stream)) for _ in range(8)]
    await until(lambda: [NAMED] in vllm.sent())  # One has tried too soon.
    vllm.may_decode.set()
    await until(lambda: vllm.engine.open_requests == 8)  # None waits for the first's whole answer.
    vllm.may_answer.set()
    for reply in await asyncio.gather(*copies):
        assert await saw(reply) == pictures(LARGE)
    assert len(vllm.decoded) == 1
    await until_nothing_is_held(rig)
    assert await rig.metric("limpet_name_misses_total") == 0


async def test_if_the_first_copy_leaves_the_next_carries_the_file(rig):
    vllm = await start(rig)
    vllm.may_decode.clear()
    first = rig.post_soon(chat(LARGE))
    await until(vllm.sent)
    others = [rig.post_soon(chat(LARGE)) for _ in range(3)]
    await rig.until_metric("limpet_in_flight_requests", 4)
    first.cancel()
    await until(lambda: vllm.sent().count([WHOLE]) == 2)
    vllm.may_decode.set()
    for reply in await asyncio.gather(*others):
        assert await saw(reply) == pictures(LARGE)
    assert len(vllm.decoded) == 1
    await until_nothing_is_held(rig)


@on_virtual_clock
async def test_a_probe_that_gets_no_answer_delays_only_the_first_requests(rig):
    async def never(request):
        await asyncio.Event().wait()

    engine = await Rig.new_engine(rig, "e0", owner="vllm", answer_name_probe=never)
    rig.engines = [engine]
    rig.router = await rig.new_router()
    now = asyncio.get_running_loop().time
    waits = []
    for number in range(3):
        began = now()
        assert (await rig.post(chat(image(number, 100_000)))).status == 200
        waits.append(round(now() - began))
    assert (waits, engine.name_probes) == ([2, 0, 0], 1)
