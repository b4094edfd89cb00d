"""Engines that fail inside a 200: with an error as the first event, or by aborting."""

import asyncio
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from limpet.router.dialects.answers import status_of_answer, status_of_events
from tests.bodies import chat, encode, image
from tests.router.faults import EVENTS, stream, until_nothing_is_held
from tests.router.rig import CHAT, placed
from tests.router.timed import on_virtual_clock
from tests.waiting import until

WORKERS = 2


def data(**event):
    return f"data: {json.dumps(event)}\n\n".encode()


def chunk(finish_reason=None, **delta):
    return data(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


def error(code):
    return data(error={"message": "no", "type": "InternalServerError", "code": code})


def completion(finish_reason, **choice):
    return {"choices": [{"finish_reason": finish_reason, **choice}]}


def failed(message):
    error = {"code": "server_error", "message": message}
    return {"object": "response", "status": "failed", "output": [], "error": error}


def ended_turn(tokens):
    delta, usage = {"stop_reason": "end_turn"}, {"output_tokens": tokens}
    return data(type="message_delta", delta=delta, usage=usage)


QUEUE_IS_FULL = "The request queue is full."
ROLE, TOKEN = chunk(role="assistant", content=""), chunk(content="Hi")
ABORT, DONE = chunk("abort", content=""), b"data: [DONE]\n\n"
CREATED, STARTED = data(type="response.created"), data(type="message_start")
SGLANG_ABORT = {"text": "", "meta_info": {"finish_reason": {"type": "abort"}}}

MOVED_STREAMS = {
    "error": ("error", error(500), DONE),
    "error in pieces": ("error", error(500)[:20], error(500)[20:], DONE),
    "error with CRLF": ("error", error(500).replace(b"\n", b"\r\n")),
    "error after the role": ("error", ROLE, error(500), DONE),
    "error with no status": ("error", error("server_error")),
    "llama.cpp's error": ("error", b'error: {"code": 500}\n\n'),
    "overloaded": ("busy", error(503), DONE),
    "abort": ("busy", ROLE, ABORT, DONE),
    "completion's abort": ("busy", data(**completion("abort", text="")), DONE),
    "sglang's abort": ("busy", data(**SGLANG_ABORT), DONE),
    "anthropic's error": ("error", b"event: error\n" + data(error={"type": "api_error"})),
    "anthropic's overload": ("busy", STARTED, data(error={"type": "overloaded_error"})),
    "anthropic's abort": ("busy", STARTED, data(type="message_delta", delta={"stop_reason": None})),
    "failed response": ("error", CREATED, data(type="response.failed", response={})),
    "full, on Responses": (
        "busy",
        CREATED,
        data(type="response.failed", response=failed(QUEUE_IS_FULL)),
    ),
    "abort, on Responses": (
        "busy",
        CREATED,
        data(type="response.failed", response=failed("Aborted")),
    ),
    "paused, on Responses": ("busy", CREATED, data(type="response.in_progress")),
    "sglang's abort, on Anthropic": ("busy", STARTED, data(type="ping"), ended_turn(0)),
    "error after comments": ("error", b": keep-alive\n\n", error(500), DONE),
    "running timeout": (
        "error",
        data(error={"message": "Request running timeout reached.", "code": 503}),
    ),
    "cancelled response": ("busy", CREATED, data(type="x", response={"status": "cancelled"})),
}
KEPT_STREAMS = {
    "bad request": (400, error(400), DONE),
    "error after output": (500, ROLE, TOKEN, error(500), DONE),
    "abort after output": (200, ROLE + TOKEN + ABORT + DONE),
    "abort with output": (200, ROLE, chunk("abort", content="Hi"), DONE),
    "abort after reasoning": (200, ROLE, chunk(reasoning="Hm"), ABORT, DONE),
    "empty answer": (200, ROLE, chunk("stop"), DONE),
    "empty turn": (200, STARTED, ended_turn(1)),
    "text about errors": (200, chunk(content='{"error": {"code": 500}}'), DONE),
    "only the role": (200, ROLE),
}
ABORTED = [
    completion("abort", message={"role": "assistant", "content": "", "tool_calls": []}),
    completion("abort", text=""),
    completion("abort", token_ids=[]),
    {"object": "response", "status": "cancelled", "output": []},
    {"type": "message", "content": [], "stop_reason": None, "usage": {"output_tokens": 0}},
    {"type": "message", "content": [], "stop_reason": "end_turn", "usage": {"output_tokens": 0}},
    failed("Generation aborted"),
    failed(QUEUE_IS_FULL),
    SGLANG_ABORT,
]
ANSWERED = [
    completion("abort", message={"role": "assistant", "content": "Hi"}),
    completion("abort", token_ids=[7]),
    completion("stop", message={"content": "abort"}),
    {"object": "response", "status": "cancelled", "output": [{"content": [{"text": "Hi"}]}]},
    {"type": "message", "stop_reason": "end_turn", "usage": {"output_tokens": 1}},
    {"type": "message", "stop_reason": "max_tokens", "usage": {"output_tokens": 0}},
    failed("Generation aborted") | {"output": [{"content": [{"text": "Hi"}]}]},
    SGLANG_ABORT | {"text": "Hi"},
]


def answer_with(engine, document):
    async def answer(request):
        return web.json_response(document)

    engine.answer = answer


def in_separate_packets(pieces):
    """The pause only makes separate reads likely. The result must be the same without them."""
    return [step for piece in pieces for step in (piece, lambda _: asyncio.sleep(0.005))]


@pytest.mark.parametrize("name", MOVED_STREAMS)
async def test_a_stream_that_fails_before_any_output_goes_elsewhere(rig, name):
    await rig.start(2)
    (cause, *pieces), (home, second) = MOVED_STREAMS[name], rig.ranking(image(1))
    stream(home, *in_separate_packets(pieces))
    assert await (await rig.post(chat(image(1)))).json() == {"engine": second.name}
    assert await rig.metric("limpet_retries_total", cause=cause, engine=home.name) == 1
    await until_nothing_is_held(rig)


@pytest.mark.parametrize("name", KEPT_STREAMS)
async def test_any_other_stream_is_passed_on_unchanged(rig, name):
    await rig.start(2)
    (status, *pieces), home = KEPT_STREAMS[name], rig.ranking(image(1))[0]
    stream(home, *in_separate_packets(pieces))
    async with rig.client.post(CHAT, json=chat(image(1))) as reply:
        assert (reply.status, await reply.read()) == (200, b"".join(pieces))
    await rig.until_metric("limpet_requests_total", 1, status=str(status))


@pytest.mark.parametrize("answer", [*ABORTED, *ANSWERED])
async def test_only_an_abort_with_nothing_generated_goes_elsewhere(rig, answer):
    await rig.start(2)
    home, second = rig.ranking(image(1))
    answer_with(home, answer)
    expected = {"engine": second.name} if answer in ABORTED else answer
    assert await (await rig.post(chat(image(1)))).json() == expected


@pytest.mark.parametrize(("pieces", "ejections"), [((error(500), DONE), 1), ((ROLE, ABORT), 0)])
async def test_with_one_such_engine_of_four_no_request_fails(rig, pieces, ejections):
    await rig.start(4)
    stream(rig.engines[0], *pieces)
    async with rig.under_load() as answers:
        await until(lambda: answers.total() > 200)
        await until(lambda: rig.router.fleet.engines[0].ejections >= ejections)  # at the next sweep
    assert rig.engines[0].received
    assert min(1, await rig.metric("limpet_ejections_total")) == ejections


async def test_a_request_passes_any_number_of_stopping_engines(rig):
    async def refuse(request):
        message = "cannot schedule new futures after shutdown"
        return web.json_response({"error": {"message": message, "code": 500}}, status=500)

    await rig.start(4)
    *stopping, last = rig.ranking(image(1))
    for engine in stopping:
        engine.answer = refuse
    assert await (await rig.post(chat(image(1)))).json() == {"engine": last.name}


async def test_a_400_that_wraps_a_full_queue_goes_elsewhere(rig):
    async def refuse(request):
        return web.json_response({"error": {"message": QUEUE_IS_FULL, "code": 400}}, status=400)

    await rig.start(2)
    home, second = rig.ranking(image(1))
    home.answer = refuse
    assert placed(await rig.post(chat(image(1))))[0] == second.name


async def test_a_stream_that_a_paused_engine_cuts_waits_for_it(rig):
    async def cut(request):
        await asyncio.sleep(0.01)  # so that the opening event is likely to be read first
        request.transport.close()

    async def refuse(request):
        return web.Response(body=error(503) + DONE, headers=EVENTS)

    [engine] = (await rig.start(1)).engines
    stream(engine, CREATED, cut)
    engine.answer_probe = refuse
    reply = rig.post_soon({"input": "Hi", "stream": True}, path="/v1/responses")
    await until(lambda: len(engine.received) > 2 or reply.done())
    engine.answer = engine.ok
    assert (await reply).status == 200


async def test_an_error_that_every_engine_gives_is_passed_on_and_ejects_nobody(rig):
    await rig.start(3)
    for engine in rig.engines:
        stream(engine, error(500), DONE)
    for _ in range(5):
        async with rig.client.post(CHAT, json=chat(image(1))) as reply:
            assert await reply.read() == error(500) + DONE
    assert sum(len(engine.received) for engine in rig.engines) == 10
    assert await rig.metric("limpet_ejections_total") == 0


async def test_an_engine_that_dies_after_naming_the_role_costs_nothing(rig):
    async def die(request):
        request.transport.close()

    await rig.start(2)
    home, second = rig.ranking(image(1))
    stream(home, ROLE, die)
    assert placed(await rig.post(chat(image(1))))[0] == second.name


@on_virtual_clock
async def test_the_role_is_not_held_back_for_long(rig):
    await rig.start(1)
    was_read = asyncio.Event()
    stream(rig.engines[0], ROLE, lambda _: was_read.wait(), TOKEN, DONE)
    async with rig.client.post(CHAT, json=chat()) as reply:
        assert await reply.content.readany() == ROLE
        was_read.set()
        assert await reply.read() == TOKEN + DONE


async def test_a_response_that_its_client_cancelled_is_an_answer(rig):
    await rig.start(2)
    for engine in rig.engines:
        answer_with(engine, cancelled := {"object": "response", "status": "cancelled"})
    assert await (await rig.post(b"", path="/v1/responses/resp_1/cancel")).json() == cancelled


NAMES = ["choices", "delta", "error", "code", "type", "response", "output", "content", "status"]
NAMES += ["finish_reason", "meta_info", "object"]
JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["abort", "cancelled", "response", "error"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(NAMES), inner),
)


@given(JSON)
def test_any_reply_has_a_status(document):
    assert status_of_answer(encode(document)) in (200, *range(400, 600))
    assert status_of_events(b"data: %b\n\n" % encode(document)) in (None, 200, *range(400, 600))
