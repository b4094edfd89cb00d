"""Who is read when, and what those that wait or stall can cost the rest."""

import asyncio
import gc
import gzip
import json
import socket
import struct
import sys
import time
import tracemalloc
from contextlib import ExitStack, contextmanager

import pytest
from yarl import URL

from limpet.engine.api import admission, bodies
from limpet.engine.api.admission import PLACES, Admission, Ticket
from limpet.engine.engine import Engine
from tests.waiting import until

from .pictures import file_of, noise, user

MIB = 2**20
PATH = "/v1/chat/completions"
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


def padded(size, **fields):
    return json.dumps({"messages": [user("Hi")], "max_tokens": 1} | fields).encode().ljust(size)


async def post(engine, body, **options):
    async with engine.http.post(PATH, data=body, **options) as reply:
        await reply.read()
        return reply.status


@pytest.fixture
def begin_upload():
    """Sends headers that claim `length`, and as much of `start` as the kernel takes at once."""
    with ExitStack() as sockets:

        def begin(engine, length, start=b""):
            client = socket.create_connection(("127.0.0.1", URL(engine.url).port))
            sockets.enter_context(client).setblocking(False)
            client.send(HEAD % length + start)
            return client

        yield begin


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(admission, "BUDGET_BYTES", MIB)


@pytest.fixture
def entered(monkeypatch):
    """The seed of each chat that has been read and passed to the engine."""
    seeds, generate = [], Engine.generate

    def noting(engine, chat):
        seeds.append(chat.sampling.seed)
        return generate(engine, chat)

    monkeypatch.setattr(Engine, "generate", noting)
    return seeds


@contextmanager
def memory_growth():
    """Gives a function for the bytes of Python objects that are new and not yet freed."""
    gc.disable()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


async def test_a_small_request_does_not_pass_an_earlier_large_one():
    gate, order = Admission(), []

    async def take_turn(name, size):
        with Ticket(gate) as ticket:
            await ticket.grow_to(size * MIB)
            order.append(name)
            await asyncio.sleep(0)

    await asyncio.gather(*map(take_turn, "abcde", (200, 30, 30, 1, 1)))
    assert order == list("abcde")


async def test_only_so_many_are_read_however_small(engine, entered, begin_upload):
    body = padded(0)
    with engine.decoder() as decoder:
        decoder.gate.clear()
        for _ in range(PLACES + 20):
            begin_upload(engine, len(body), body)
        await engine.until("requests_waiting", PLACES + 20)
        await until(lambda: len(entered) > PLACES)
        assert len(entered) == PLACES + 1  # The largest is not counted.
    await engine.until("requests_total", PLACES + 20, outcome="completed")


@pytest.mark.usefixtures("small_budget")
async def test_those_that_wait_hold_next_to_nothing(engine, begin_upload):
    body = padded(MIB)
    with engine.decoder() as decoder:
        decoder.gate.clear()
        admitted = asyncio.gather(*(post(engine, memoryview(body)) for _ in range(2)))
        await decoder.entered()
        with memory_growth() as growth:
            for _ in range(100):
                begin_upload(engine, MIB, body[: MIB // 2])
            await engine.until("requests_waiting", 102)
            assert growth() < 100 * 48 * 1024
    assert await admitted == [200, 200]


@pytest.mark.usefixtures("small_budget")
async def test_a_full_batch_runs_though_its_bodies_exceed_the_budget(start):
    engine = await start(max_num_seqs=8)
    body = memoryview(padded(MIB, max_tokens=400, temperature=0))
    with engine.model.network.get_decoder().register_forward_pre_hook(lambda *_: time.sleep(0.02)):
        chats = [asyncio.create_task(post(engine, body)) for _ in range(8)]
        await engine.until("requests_running", 8)
    for chat in chats:
        chat.cancel()


@pytest.mark.parametrize("kind", ["plain", "chunked", "gzip"])
async def test_bodies_larger_than_the_budget_count_and_take_turns(
    engine, entered, monkeypatch, kind
):
    # At most 8 MiB is set aside for a body in advance, so three of these are half read at once.
    monkeypatch.setattr(admission, "BUDGET_BYTES", 24 * MIB)
    body = padded(25 * MIB)

    async def chunks():
        yield body

    def send():
        if kind == "gzip":
            return post(engine, gzip.compress(body, 1), headers={"Content-Encoding": "gzip"})
        return post(engine, chunks() if kind == "chunked" else memoryview(body))

    with engine.decoder() as decoder:
        decoder.gate.clear()
        chats = asyncio.gather(*(send() for _ in range(6)))
        await decoder.entered()
        await engine.until("requests_waiting", 6)
        assert len(entered) == 1
    assert await chats == [200] * 6


async def test_a_compressed_body_is_limited_by_its_plain_size(engine, monkeypatch):
    monkeypatch.setattr("limpet.engine.api.chat.MAX_BODY_BYTES", MIB)
    for size, status in [(MIB, 200), (MIB + 1, 413)]:
        body = gzip.compress(padded(size))
        assert await post(engine, body, headers={"Content-Encoding": "gzip"}) == status


async def test_claims_that_are_not_kept_hold_up_nobody(engine, begin_upload):
    for start in [b""] * (PLACES + 10) + [b" " * 20_000] * 5:
        begin_upload(engine, 256 * MIB, start)
    await engine.until("requests_waiting", PLACES + 15)
    assert await post(engine, memoryview(padded(MIB))) == 200
    assert await engine.metric("requests_total", outcome="refused") == 0  # None has timed out.


@pytest.mark.parametrize("sent", [0, 20_000])
async def test_an_upload_that_stalls_is_told_so(engine, begin_upload, monkeypatch, sent):
    monkeypatch.setattr(bodies, "PATIENCE", 0.05)
    client = begin_upload(engine, MIB, b" " * sent)
    assert (await asyncio.get_running_loop().sock_recv(client, 12)) == b"HTTP/1.1 408"
    assert await engine.metric("requests_waiting") == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows it on a paused socket")
@pytest.mark.usefixtures("small_budget")
async def test_a_waiter_that_hangs_up_leaves_the_line(engine, entered, begin_upload):
    body = memoryview(padded(MIB))
    with engine.decoder() as decoder:
        decoder.gate.clear()
        stayers = asyncio.gather(*(post(engine, body) for _ in range(3)))
        await until(lambda: len(entered) == 2)
        sizes = (200, 50_000, MIB)
        leavers = [begin_upload(engine, size, padded(size)) for size in sizes]
        await engine.until("requests_waiting", 6)
        # A plain close would queue behind the bytes that are unsent. A reset does not.
        leavers[-1].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        for leaver in leavers:
            leaver.close()
        await engine.until("requests_waiting", 3)
    assert await stayers == [200] * 3
    assert len(entered) == 3


async def test_a_request_lets_go_of_its_content_by_its_first_token(engine):
    image = file_of(noise(1, (1000, 1000)), "BMP")
    body = padded(0, messages=[user(image)], max_tokens=2, cache_salt="a")
    await post(engine, memoryview(body.replace(b'"a"', b'"b"')))  # for what loads on first use
    with engine.decoder() as decoder, memory_growth() as growth:
        decoder.first_held_call = 2
        decoder.gate.clear()
        chat = asyncio.create_task(post(engine, memoryview(body)))
        await decoder.entered()
        await until(lambda: growth() < MIB)  # while the second token is held back
    assert await chat == 200


@pytest.mark.parametrize("fault", ["json", "image"])
async def test_a_refused_request_leaves_nothing_for_the_collector(engine, fault):
    cut_short = file_of(noise(1, (1000, 1000)), "BMP")[: 2 * MIB]
    body = padded(0, messages=[user(cut_short)])[: -1 if fault == "json" else None]
    await post(engine, memoryview(body))
    with memory_growth() as growth:
        assert await post(engine, memoryview(body)) == 400
        await until(lambda: growth() < MIB)


async def test_an_abandoned_request_leaves_nothing_for_the_collector(engine):
    body = padded(0, messages=[user(file_of(noise(1, (1000, 1000)), "BMP"))])
    await engine.say(user(noise(2)))
    with memory_growth() as growth:
        with engine.encoder() as encoder:
            encoder.gate.clear()
            leaver = asyncio.create_task(post(engine, memoryview(body)))
            await encoder.entered()
            leaver.cancel()
            await engine.until("requests_total", 1, outcome="abandoned")
        await until(lambda: growth() < MIB)
