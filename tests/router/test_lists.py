"""A long list of prompts is shared among the engines, and gets the reply that one would give."""

import asyncio
import gzip
import json

import pytest
from aiohttp import web

from limpet.router.datapath.handler import DataPath
from tests.bodies import encode, image, image_part, user
from tests.router import trainable
from tests.router.faults import head, until_nothing_is_held
from tests.router.rig import ADMIN_KEY, in_both_modes, in_one_process, placed
from tests.router.test_access_log import entries
from tests.router.test_cancellation import cancelled_at
from tests.waiting import until

COMPLETIONS = "/v1/completions"
BATCH_CHAT = "/v1/chat/completions/batch"
EMBEDDINGS = "/v1/embeddings"
TEXTS = [f"prompt {number * 7 % 64}" for number in range(64)]
LIST = {"model": "m", "prompt": TEXTS}
KEY = {"x-api-key": "a"}


def prompts_in(body):
    return body.get("prompt") or body.get("input") or body["messages"]


def reply_to(body, path=COMPLETIONS, weights=0):
    """What one engine answers. Each answer shows the prompt and the salt that it is for."""
    prompts = prompts_in(body)
    salts = body.get("extra_key") or [None] * len(prompts)
    rows = [row for row in zip(prompts, salts, strict=True) for _ in range(body.get("n", 1))]
    answers = [
        {"index": index, "echo": row, "logprob": -1e-7, "weights": weights}
        for index, row in enumerate(rows)
    ]
    cached = prompts.count(TEXTS[-1])
    usage = {"prompt_tokens": 10 * len(prompts), "completion_tokens": len(answers)}
    usage["prompt_tokens_details"] = {"cached_tokens": cached} if cached else None
    reply = {"model": body["model"], "data" if path == EMBEDDINGS else "choices": answers}
    return json.loads(json.dumps(reply | {"usage": usage}))


def answer_lists(engine):
    """Returns an event that holds back the engine's answers while it is clear."""
    gate = asyncio.Event()
    gate.set()
    otherwise = engine.answer

    async def answer(request):
        if request.path not in (COMPLETIONS, BATCH_CHAT, EMBEDDINGS):
            return await otherwise(request)
        body = json.loads(engine.received[-1].body)
        reply = reply_to(body, request.path, getattr(engine, "weights", 0))
        await gate.wait()
        return web.json_response(reply)

    engine.answer = answer
    return gate


async def start(rig, engines=4, **settings):
    await rig.start(engines, **settings)
    return [answer_lists(engine) for engine in rig.engines]


def parts(rig):
    received = (each for engine in rig.engines for each in engine.received)
    return [prompts_in(json.loads(each.body)) for each in received]


async def run_one_part_of_two(rig, gates):
    """Returns a request that takes one of the two slots, and the list whose part waits for it."""
    for gate in gates:
        gate.clear()
    other = rig.post_soon({"model": "m", "prompt": ["one"]}, path=COMPLETIONS)
    await rig.until_metric("limpet_in_flight_requests", 1)
    request = rig.post_soon(LIST, path=COMPLETIONS)
    await rig.until_metric("limpet_queued_requests", 1)
    await until(lambda: len(parts(rig)) == 2)
    return other, request


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"prompt": TEXTS, "seed": 1}),
        (COMPLETIONS, {"prompt": TEXTS[:4], "n": 8}),
        (COMPLETIONS, {"prompt": TEXTS, "n": 3, "extra_key": TEXTS[::-1], "stop": TEXTS}),
        (COMPLETIONS, {"prompt": [[number] * 2000 for number in range(64)]}),  # too many to parse
        (BATCH_CHAT, {"messages": [[user(image_part(image(n, 3000)), "é")] for n in range(16)]}),
        (EMBEDDINGS, {"input": TEXTS, "encoding_format": "base64"}),
        (EMBEDDINGS, {"input": [{"text": text, "image": "http://a/b.png"} for text in TEXTS]}),
        (EMBEDDINGS, {"messages": [[user(text)] for text in TEXTS]}),
    ],
)
async def test_the_reply_is_the_one_that_a_single_engine_gives(rig, path, fields):
    await start(rig)
    body = {"model": "m"} | fields
    reply = await rig.post(body, path)
    assert await reply.json() == reply_to(body, path)
    assert placed(reply)[1] == "split"
    assert [len(engine.received) for engine in rig.engines] == [1] * 4
    assert set(map(len, parts(rig))) == {len(prompts_in(body)) // 4}
    await until_nothing_is_held(rig)


async def test_what_must_not_be_split_reaches_one_engine_unchanged(rig):
    await rig.start(4)
    named = {"type": "image_url", "image_url": {"url": "http://a/b.png"}, "uuid": "mine"}
    embeds = {"type": "image_embeds", "image_embeds": "AAAA"}
    cases = [
        (COMPLETIONS, {"prompt": TEXTS[:7]}),
        (COMPLETIONS, {"prompt": list(range(64))}),
        (COMPLETIONS, {"prompt": list(range(200_000))}),
        (COMPLETIONS, {"prompt": [*TEXTS, 1]}),
        (COMPLETIONS, {"prompt": [*TEXTS, "\ud83d"], "n": "many"}),
        (COMPLETIONS, LIST | {"stream": True}),
        (COMPLETIONS, LIST | {"prompt_embeds": "AAAA"}),
        (COMPLETIONS, LIST | {"kv_transfer_params": {"do_remote_decode": True}}),
        (COMPLETIONS, LIST | {"rid": "mine"}),
        (COMPLETIONS, LIST | {"lora_path": ["a", "b"]}),
        (COMPLETIONS, LIST, ("X-data-parallel-rank", "0")),
        (EMBEDDINGS, {"input": TEXTS[:31]}),
        (EMBEDDINGS, {"input": TEXTS, "encoding_format": "bytes"}),
        (EMBEDDINGS, {"input": [user(text) for text in TEXTS]}),
        (EMBEDDINGS, {"messages": [user(text) for text in TEXTS]}),
        (BATCH_CHAT, {"messages": [[user(named)]] * 16}),
        (BATCH_CHAT, {"messages": [[user(embeds)]] * 16}),
        ("/v1/completions/render", LIST),
    ]
    for path, fields, *headers in cases:
        body = json.dumps({"model": "m"} | fields).encode()
        await rig.post(body, path, headers=dict(headers))
        assert [each.body for engine in rig.engines for each in engine.received] == [body]
        for engine in rig.engines:
            engine.received.clear()


async def test_a_list_goes_whole_to_the_only_engine_that_is_up(rig):
    await start(rig, 2)
    rig.engines[1].health = 503
    await rig.until_healthy(1)
    await rig.post(LIST, COMPLETIONS)
    assert parts(rig) == [TEXTS]


async def test_engines_get_prompts_in_proportion_to_their_weights(rig):
    rig.engines = [await rig.new_engine(name) for name in ("big", "small")]
    big, small = (f"127.0.0.1:{engine.port}" for engine in rig.engines)
    await rig.new_router(engine=[f"{big},weight=3", small])
    for engine in rig.engines:
        answer_lists(engine)
    await rig.post(LIST, COMPLETIONS)
    assert [len(engine.received) for engine in rig.engines] == [3, 1]
    ids = [each.headers["X-Request-Id"] for each in rig.engines[0].received]
    assert len(set(ids)) == 3


@pytest.mark.parametrize(
    ("prompt", "groups_in_a_part"),
    [
        (lambda group, _: f"{group}", 2),
        (lambda group, copy: f"{group}{'a page ' * 300}{copy}", 2),
        (lambda group, copy: f"{'a rule ' * 300}{group}{'a page ' * 300}{copy}", 2),
        (lambda group, copy: [group] * 1000 + [copy], 2),
        (lambda *_: "all are equal", 1),
    ],
)
async def test_prompts_that_are_alike_stay_together(rig, prompt, groups_in_a_part):
    await start(rig)
    pairs = [(group, copy) for copy in range(8) for group in range(8)]
    group_of = {str(prompt(*pair)): pair[0] for pair in pairs}
    await rig.post({"model": "m", "prompt": [prompt(*pair) for pair in pairs]}, COMPLETIONS)
    shapes = [(len(part), len({group_of[str(each)] for each in part})) for part in parts(rig)]
    assert shapes == [(16, groups_in_a_part)] * 4


@in_both_modes
async def test_the_parts_count_as_one_request_and_are_kept_apart_as_one(rig, tmp_path):
    client = {"name": "trainer", "api_key": "a", "max_concurrent": 1, "tokens_per_minute": 600}
    clients = [client, {"name": "other", "api_key": "b"}]
    log = tmp_path / "log"
    await start(rig, clients=clients, aliases={"latest": "m"}, access_log=log)
    packed = gzip.compress(encode(LIST | {"model": "latest", "max_tokens": 1}))
    reply = await rig.post(packed, COMPLETIONS, headers=KEY | {"Content-Encoding": "gzip"})
    assert await reply.json() == reply_to(LIST)
    assert len({json.loads(e.received[0].body)["cache_salt"] for e in rig.engines}) == 1

    [line] = await entries(log, 1)
    assert (line["status"], line["prompt_tokens"], line["output_tokens"]) == (200, 640, 64)
    assert sorted(each["engine"] for each in line["attempts"]) == ["e0", "e1", "e2", "e3"]
    assert await rig.metric("limpet_requests_total") == 1
    assert await rig.metric("limpet_client_prompt_tokens_total") == 640
    spent = await rig.post(LIST, COMPLETIONS, headers=KEY)
    assert (await spent.json())["error"]["code"] == "rate_limit_exceeded"


async def test_a_part_that_one_engine_fails_moves_alone(rig):
    await start(rig)
    rig.engines[2].fail_with(500)
    assert await (await rig.post(LIST, COMPLETIONS)).json() == reply_to(LIST)
    assert len(parts(rig)) == 5


@in_both_modes
@pytest.mark.parametrize("status", [400, 502])
async def test_a_part_that_fails_for_good_fails_the_request_and_ends_the_others(rig, status):
    gates = await start(rig)
    *others, failing = rig.engines
    for gate in gates:
        gate.clear()

    async def fail(request):
        await until(lambda: all(engine.open_requests for engine in others))
        if status == 400:
            return web.json_response({"error": {"message": "too long"}}, status=400)
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'{"choices": [')
        request.transport.close()
        return response

    failing.answer = fail
    reply = await rig.post(LIST, COMPLETIONS)
    assert (reply.status, "error" in await reply.json()) == (status, True)
    await until(lambda: not any(engine.open_requests for engine in others))
    await until_nothing_is_held(rig)
    assert await rig.metric("limpet_requests_total", status=str(status), engine="e3") == 1
    assert await rig.metric("limpet_requests_total") == 1


async def test_replies_of_an_unknown_shape_cost_time_and_no_error(rig):
    await rig.start(2)
    reply = await rig.post(LIST, COMPLETIONS)
    assert (reply.status, await reply.json()) == (200, {"engine": placed(reply)[0]})
    assert sorted(map(len, parts(rig))) == [32, 32, 64]
    assert await rig.metric("limpet_requests_total") == 1


@in_both_modes
async def test_a_client_that_leaves_frees_the_parts_that_run_and_those_that_wait(rig):
    other, request = await run_one_part_of_two(rig, await start(rig, 2, max_in_flight=1))
    request.cancel()
    await rig.until_metric("limpet_requests_total", 1, status="499")
    other.cancel()
    await until(lambda: not any(engine.open_requests for engine in rig.engines))
    await until_nothing_is_held(rig)
    assert len(parts(rig)) == 2


@pytest.mark.parametrize("once_woken", [False, True])
@in_one_process
async def test_cancellation_at_every_await_leaves_nothing_held(rig, monkeypatch, once_woken):
    await start(rig, max_buffered_mb=0.001)
    handle = DataPath.handle
    body = encode(LIST)
    for pause in range(50):

        async def cancelling(path, request, pause=pause):
            pause = pause if request.method == "POST" else None
            return await cancelled_at(handle(path, request), pause, once_woken=once_woken)

        monkeypatch.setattr(DataPath, "handle", cancelling)
        reply = await rig.send_raw(head(len(body)).replace(b"/chat", b"") + body)
        await until_nothing_is_held(rig)
        if b"choices" in reply:
            break
    assert 2 < pause < 49


@in_both_modes
@pytest.mark.parametrize(
    ("pause", "resume"),
    [
        ("/admin/pause", "/admin/resume"),
        ("/admin/models/m/pause", "/admin/models/m/resume"),
        ("/sleep", "/wake_up"),
    ],
)
async def test_a_pause_between_two_parts_takes_hold_and_mixes_no_weights(rig, pause, resume):
    engines = await trainable.start(rig, "mm", max_in_flight=1)
    gates = [answer_lists(engine) for engine in engines]
    other, request = await run_one_part_of_two(rig, gates)

    pausing = rig.post_soon(b"", path=pause, headers={"x-api-key": ADMIN_KEY})

    async def has_begun():
        verdict = (await trainable.status_of(rig))["verdict"]
        return verdict == "paused" or await rig.metric("limpet_engine_drained")

    await until(has_begun)
    for gate in gates:
        gate.set()
    assert [(await each).status for each in (other, pausing)] == [200, 200]
    for engine in engines:
        engine.weights = 1
    await trainable.call(rig, resume)
    assert await (await request).json() == reply_to(LIST, weights=1)
    await until_nothing_is_held(rig)
