"""A client may leave at any moment. The engine must hear of it, and nothing may stay held."""

import asyncio
import gzip
import sys
import types

import pytest

from limpet.router.datapath.handler import DataPath
from tests.bodies import chat, encode, image
from tests.router.faults import hang_up_on_request, head, stream, until_nothing_is_held
from tests.router.rig import in_one_process
from tests.waiting import until

BODY = encode(chat(image(1, 300_000)))


async def forever(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize("stage", ["uploading", "queued", "waiting", "streaming"])
async def test_a_client_hangs_up(rig, stage, caplog):
    await rig.start(1)
    [engine] = rig.engines
    stream(engine, b"data: 1\n\n", forever) if stage == "streaming" else engine.hold()
    if stage == "queued":
        engine.health = 503
        await rig.until_healthy(0)
    reader, writer = await rig.connect()
    writer.write(head(len(BODY)) + (BODY[:1000] if stage == "uploading" else BODY))
    if stage == "uploading":
        await rig.until_metric("limpet_buffered_bytes", len(BODY))
    elif stage == "queued":
        await rig.until_metric("limpet_queued_requests", 1)
    else:
        await until(lambda: engine.open_requests)
    if stage == "streaming":
        await reader.readuntil(b"data: 1")
        assert await rig.metric("limpet_buffered_bytes") == 0

    writer.close()
    await until(lambda: engine.open_requests == 0)
    await until_nothing_is_held(rig)
    await rig.until_metric("limpet_requests_total", 1, status="499")
    assert len(engine.received) == (stage in ("waiting", "streaming"))
    assert "Traceback" not in caplog.text


@types.coroutine
def cancelled_at(coroutine, pause, *, once_woken):
    """Runs a coroutine, and cancels it as its nth pause begins or just as that pause ends."""
    step, argument = coroutine.send, None
    for number in range(sys.maxsize):
        try:
            awaited = step(argument)
        except StopIteration as done:
            return done.value
        if number == pause and not once_woken:
            asyncio.current_task().cancel()
        try:
            step, argument = coroutine.send, (yield awaited)
        except BaseException as error:
            step, argument = coroutine.throw, error
        if number == pause and once_woken:
            step, argument = coroutine.throw, asyncio.CancelledError()


@pytest.mark.parametrize("once_woken", [False, True])
@in_one_process
async def test_cancellation_at_every_await_leaves_nothing_held(rig, monkeypatch, once_woken):
    await rig.start(4, max_in_flight=1, max_buffered_mb=0.3, queue_timeout=30)
    busy, dying, failing, last = rig.ranking(image(1, 300_000))
    handle, packed = DataPath.handle, gzip.compress(BODY)
    busy.fail_with(429)
    hang_up_on_request(dying)
    failing.fail_with(500)

    async def refuse_once_and_then_stream(request):
        if len(last.received) == 1:
            return await busy.answer(request)
        stream(last, b"data: 1\n\n", lambda _: asyncio.sleep(0.005), b"data: [DONE]\n\n")
        return await last.answer(request)

    for pause in range(200):

        async def cancelling(path, request, pause=pause):
            pause = pause if request.method == "POST" else None
            return await cancelled_at(handle(path, request), pause, once_woken=once_woken)

        monkeypatch.setattr(DataPath, "handle", cancelling)
        last.received.clear()
        last.answer = refuse_once_and_then_stream
        try:
            reply = await rig.send_raw(head(len(packed), "Content-Encoding: gzip") + packed)
        except ConnectionError:
            reply = b""
        await until_nothing_is_held(rig)
        await until(lambda: not any(engine.open_requests for engine in rig.engines))
        if reply.endswith(b"0\r\n\r\n"):
            break
    assert b"[DONE]" in reply
    assert pause > 10
