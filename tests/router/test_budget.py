import asyncio
import gzip
import tempfile

import pytest

from tests.bodies import chat, encode, image
from tests.router.faults import head, until_nothing_is_held
from tests.router.rig import in_both_modes, in_one_process
from tests.waiting import until

WORKERS = 2

BODY = encode(chat(image(1, 750_000)))


@in_both_modes
async def test_past_the_budget_clients_wait_and_probes_do_not(rig):
    await rig.start(1, max_buffered_mb=3)
    [engine] = rig.engines
    release = engine.hold()
    replies = [rig.post_soon(BODY) for _ in range(10)]
    await rig.until_metric("limpet_buffer_waiting_requests", 7)
    await until(lambda: engine.open_requests == 3)
    assert await rig.metric("limpet_buffered_bytes") == 3 * len(BODY)
    for path in ("/health", "/ready", "/v1/models"):
        assert (await rig.client.get(path)).status == 200
    release.set()
    assert {reply.status for reply in await asyncio.gather(*replies)} == {200}


async def test_time_spent_waiting_for_the_budget_is_not_a_stall(rig):
    await rig.start(1, max_buffered_mb=1, client_timeout=1)
    release = rig.engines[0].hold()
    replies = [rig.post_soon(BODY, chunked=chunked) for chunked in (None, None, True, True)]
    await rig.until_metric("limpet_buffer_waiting_requests", 3)
    await rig.send_raw(b"")  # returns when the router ends it, so the timeout has passed
    release.set()
    assert {reply.status for reply in await asyncio.gather(*replies)} == {200}


@pytest.mark.parametrize("budget", [0.1, 1.5])
async def test_bodies_of_unknown_or_excessive_size_never_deadlock(rig, budget):
    await rig.start(2, max_buffered_mb=budget)
    packed = gzip.compress(BODY)

    async def slowly():
        for start in range(0, len(BODY), 200_000):
            yield BODY[start : start + 200_000]
            await asyncio.sleep(0.002)

    replies = []
    for _ in range(6):
        replies += rig.post_soon(slowly()), rig.post_soon(BODY)
        replies.append(rig.post_soon(packed, headers={"Content-Encoding": "gzip"}))
    assert {reply.status for reply in await asyncio.gather(*replies)} == {200}
    assert {got.body for engine in rig.engines for got in engine.received} == {BODY, packed}
    await until_nothing_is_held(rig)


@pytest.mark.parametrize(("sent", "reserved"), [(0, 0), (10, 64 * 1024)])
async def test_a_claimed_length_holds_no_room(rig, sent, reserved):
    await rig.start(1, max_buffered_mb=8)
    for _ in range(12):
        reader, writer = await rig.connect()
        writer.write(head(250_000_000, "Expect: 100-continue"))
        assert await reader.readline() == b"HTTP/1.1 100 Continue\r\n"
        writer.write(b"a" * sent)
    await rig.until_metric("limpet_buffered_bytes", 12 * reserved)
    large = encode(chat(image(1, 3_000_000)))
    assert (await rig.post(large)).status == 200
    assert rig.engines[0].received[0].body == large


async def test_a_flood_of_long_bodies_reaches_the_engine_side_by_side(rig):
    await rig.start(1, max_buffered_mb=16, max_in_flight=100)
    [engine], body = rig.engines, encode(chat(image(1, 900_000)))
    release = engine.hold()
    replies = [rig.post_soon(body) for _ in range(60)]
    await until(lambda: engine.open_requests >= 8)
    release.set()
    assert {reply.status for reply in await asyncio.gather(*replies)} == {200}
    assert {got.body for got in engine.received} == {body}
    await until_nothing_is_held(rig)


async def flood_one_of_two_models(rig, requests):
    """Returns the event that lets the flood be answered, its bodies, and its replies."""
    rig.engines = [await rig.new_engine(name, models=[name]) for name in "ab"]
    rig.router = await rig.new_router(max_buffered_mb=1, max_in_flight=1)
    bodies = [encode(chat(image(seed, 150_000), model="a")) for seed in range(requests)]
    return rig.engines[0].hold(), bodies, [rig.post_soon(body) for body in bodies]


@in_both_modes
async def test_a_flood_for_one_model_does_not_hold_up_another(rig):
    release, bodies, replies = await flood_one_of_two_models(rig, 20)
    await rig.until_metric("limpet_queued_requests", 19)
    assert (await rig.post(chat(image(0, 150_000), model="b"))).status == 200
    release.set()
    assert {reply.status for reply in await asyncio.gather(*replies)} == {200}
    assert sorted(got.body for got in rig.engines[0].received) == sorted(bodies)
    await until_nothing_is_held(rig)


async def test_the_spool_is_bounded_and_gets_its_room_back(rig):
    release, bodies, replies = await flood_one_of_two_models(rig, 30)
    for _ in range(2):
        await rig.until_metric("limpet_queued_requests", 24)  # 20 on disk, 5 in memory, 1 sent
        await rig.until_metric("limpet_buffer_waiting_requests", 5)
        for reply in replies:
            reply.cancel()
        await until_nothing_is_held(rig)
        replies = [rig.post_soon(body) for body in bodies]
    release.set()
    assert {reply.status for reply in await asyncio.gather(*replies)} == {200}


@in_one_process
async def test_with_nowhere_to_spool_clients_wait(rig, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    release, _, replies = await flood_one_of_two_models(rig, 10)
    await rig.until_metric("limpet_queued_requests", 4)
    await rig.until_metric("limpet_buffer_waiting_requests", 5)
    release.set()
    assert {reply.status for reply in await asyncio.gather(*replies)} == {200}
    assert caplog.text.count("Cannot write a temporary file") == 1


async def test_a_priority_finds_room_beside_a_flood(rig):
    await rig.start(1, max_buffered_mb=4, max_in_flight=100)
    [engine], body = rig.engines, encode(chat(image(1, 75_000)))
    release = engine.hold()
    flood = [rig.post_soon(body, headers={"x-limpet-priority": "low"}) for _ in range(60)]
    await until(lambda: engine.open_requests == 37)  # 7/8 of the budget
    engine.answer = engine.ok
    assert (await rig.post(body)).status == 200
    assert await rig.metric("limpet_buffer_waiting_requests") == 23
    release.set()
    assert {reply.status for reply in await asyncio.gather(*flood)} == {200}
