"""The router's HTTP client, against an engine that sends exactly the bytes it is told to."""

import asyncio
import errno
import mmap
import os
import resource
import socket
import ssl
from contextlib import contextmanager, suppress

import aiohttp
import pytest
from multidict import CIMultiDict

from limpet.router.upstream.call import Call, Outgoing, fetch
from limpet.router.upstream.errors import Died, Unreachable
from limpet.router.upstream.pool import ConnectionPool, Endpoint
from tests.router.timed import on_virtual_clock
from tests.waiting import PATIENCE, until

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


class RawEngine:
    """Answers each request's head with its `steps`: bytes to send, or functions to await."""

    base_path = ""

    def __init__(self):
        self.pool = ConnectionPool(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        self.headers = {"Host": "engine"}
        self.steps = [HELLO]
        self.heads = []
        self.accepted = 0
        self.open = set()

    async def serve(self, reader, writer):
        self.accepted += 1
        self.open.add(writer)
        with suppress(OSError, EOFError):
            while True:
                self.heads.append(await reader.readuntil(b"\r\n\r\n"))
                for step in self.steps:
                    writer.write(step) if isinstance(step, bytes) else await step(reader, writer)
        writer.close()
        self.open.remove(writer)

    def call(self, method="GET", headers=(), body=b"", timeout=PATIENCE):
        return Call(self.pool, self, Outgoing(method, "/", CIMultiDict(headers), [body]), timeout)

    async def ask(self, *arguments, **options):
        with self.call(*arguments, **options) as call:
            await call.begin()
            return call.status, call.start + await call.content.read()


async def hang_up(_, writer):
    writer.close()


@pytest.fixture
async def engine():
    engine = RawEngine()
    async with await asyncio.start_server(engine.serve, "127.0.0.1", 0) as server:
        engine.endpoint = Endpoint(*server.sockets[0].getsockname(), None)
        yield engine
        engine.pool.close()
        for writer in engine.open:
            writer.transport.abort()


@pytest.mark.parametrize(
    ("steps", "connections"),
    [
        ([HELLO], 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\n", HELLO], 1),
        ([CHUNKED, b"2;a=b\r\nhe\r\n3 \r\nllo\r\n0\r\nTrailing: 1\r\n\r\n"], 1),
        ([b"HTTP/1.1 200\nContent-Length: 5 \nOdd: \xff\xfe\nEmpty:\n\nhello"], 1),
        ([OK + b"Connection: close\r\nContent-Length: 5\r\n\r\nhello"], 2),
        ([b"HTTP/1.0 200 OK\r\n\r\nhello", hang_up], 2),
        ([HELLO + b"garbage"], 2),
        ([HELLO + OK + b"Content-Length: 5\r\n\r\nwrong"], 2),
    ],
    ids=["plain", "1xx", "chunks", "odd", "close", "until EOF", "garbage", "a second reply"],
)
async def test_each_framing_is_read_and_only_a_clean_connection_is_reused(
    engine, steps, connections
):
    engine.steps = steps
    assert [await engine.ask(), await engine.ask()] == [(200, b"hello")] * 2
    assert engine.accepted == connections


async def test_a_reply_may_arrive_a_byte_at_a_time(engine):
    async def trickle(_, writer):
        for byte in CHUNKED[:-2] + b"Name: value\r\n\r\n5\r\nhello\r\n0\r\nLate: 1\r\n\r\n":
            writer.write(bytes([byte]))
            await asyncio.sleep(0)

    engine.steps = [trickle]
    with engine.call() as call:
        await call.begin()
        assert call.start + await call.content.read() == b"hello"
        assert dict(call.headers) == {"Transfer-Encoding": "chunked", "Name": "value"}


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 204), ("GET", 304)])
async def test_some_replies_have_no_body(engine, method, status):
    length = b"" if status == 204 else b"Content-Length: 5\r\n"
    engine.steps = [b"HTTP/1.1 %d Fine\r\n%b\r\n" % (status, length)]
    assert await engine.ask(method) == (status, b"")
    engine.steps = [HELLO]
    assert await engine.ask() == (200, b"hello")


@pytest.mark.parametrize(
    "steps",
    [
        [b"SSH-2.0-OpenSSH\r\n"],
        [HELLO[:-1], hang_up],
        [CHUNKED, b"5\r\nhello\r\n", hang_up],
        [CHUNKED, b"5\r\nhello\r\nnonsense\r\n"],
        [OK, b"Content-Length: 5\r\nContent-Length: 6\r\n\r\nhello!"],
        [OK, b"Endless: " + b"a" * 2**20],
        [CHUNKED, b"0\r\nEndless: " + b"a" * 2**20],
        [b"HTTP/1.1 100 Continue\r\n\r\n" * 2**15],
        [b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"],
    ],
    ids=range(9),
)
async def test_a_broken_reply_is_a_death(engine, steps):
    engine.steps = steps
    with pytest.raises(Died):
        await engine.ask()
    await until(lambda: not engine.open)


async def test_a_header_passes_byte_for_byte_but_cannot_start_another(engine):
    await engine.ask(headers={"Odd": b"\xc3\xa9\t\xff".decode(errors="surrogateescape")})
    with pytest.raises(ValueError, match="control character"):
        await engine.ask(headers={"Odd": "a\r\nInjected: 1"})
    assert engine.heads == [b"GET / HTTP/1.1\r\nOdd: \xc3\xa9\t\xff\r\nHost: engine\r\n\r\n"]


@pytest.mark.parametrize("size", [10, 20_000, 2**20, 9_000_001])
async def test_a_mapped_body_arrives_whole(engine, size):
    body = mmap.mmap(-1, size)
    body.write(os.urandom(size))

    async def compare(reader, writer):
        writer.write(HELLO if await reader.readexactly(size) == body[:] else b"wrong")

    engine.steps = [compare]
    assert [await engine.ask("POST", body=body) for _ in range(2)] == [(200, b"hello")] * 2
    assert engine.accepted == 1


async def test_an_answer_may_come_before_the_body_is_read(engine):
    refusal = b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n"
    engine.steps = [refusal, lambda _, writer: writer.wait_closed()]
    assert await engine.ask("POST", body=bytes(30_000_000)) == (413, b"")
    assert engine.pool.reuse(engine.endpoint) is None


async def test_the_timeout_is_for_each_silence_and_spares_a_reader_that_is_behind(
    silence_clock, engine
):
    engine.steps = [CHUNKED, b"%x\r\n%b\r\n" % (2**20, bytes(2**20))]
    with engine.call(timeout=0.2) as call:
        await call.begin()
        ticking = asyncio.create_task(silence_clock.run())
        await until(lambda: silence_clock.now > 0.5)
        size = len(call.start)
        while size < 2**20:
            size += len(await call.content.readany())
        with pytest.raises(aiohttp.SocketTimeoutError):
            await call.content.readany()
        ticking.cancel()


@on_virtual_clock
async def test_an_idle_connection_expires_before_vllm_would_close_it(rig):
    engine = RawEngine()
    async with await asyncio.start_server(engine.serve, "127.0.0.1", 0) as server:
        engine.endpoint = Endpoint(*server.sockets[0].getsockname(), None)
        await engine.ask()
        await asyncio.sleep(1)
        assert engine.open
        await asyncio.sleep(3.9)
        assert not engine.open
        assert engine.pool.reuse(engine.endpoint) is None


async def test_a_cancelled_call_closes_its_connection(engine):
    engine.steps = []
    asking = asyncio.create_task(engine.ask())
    await until(lambda: engine.heads)
    asking.cancel()
    await until(lambda: not engine.open)


@contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with socket.socket() as lowest_free:
        limit = lowest_free.fileno()
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_calls_wait_out_a_lack_of_descriptors_for_longer_than_their_timeout(
    engine, host, caplog
):
    engine.endpoint = engine.endpoint._replace(host=host)
    with no_descriptors():
        calls = asyncio.gather(engine.ask(timeout=1), fetch(engine.pool, engine, "/", 1))
        await asyncio.wait([calls], timeout=1.1)
        assert not calls.done()
    assert await calls == [(200, b"hello")] * 2
    assert caplog.text.count("Too many open files") == 1


async def test_a_lack_of_ports_is_waited_out_but_an_unusable_address_is_not(engine, monkeypatch):
    loop, errors = asyncio.get_running_loop(), []
    connect = loop.create_connection

    async def connect_or_fail(*arguments, **options):
        if errors:
            raise OSError(errors.pop(), "")
        return await connect(*arguments, **options)

    monkeypatch.setattr(loop, "create_connection", connect_or_fail)
    errors.append(errno.EADDRNOTAVAIL)
    with pytest.raises(Unreachable):
        await engine.ask()
    await engine.ask()
    errors.append(errno.EADDRNOTAVAIL)
    assert await asyncio.gather(engine.ask(), engine.ask()) == [(200, b"hello")] * 2
    assert not errors
