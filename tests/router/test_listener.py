"""Accepting and closing: in a drain, with few open files, and on a busy loop."""

import asyncio
import resource
import socket
import sys
from contextlib import ExitStack

import pytest
import uvloop

from tests.bodies import chat, encode
from tests.router.faults import head, stream
from tests.router.rig import ADMIN_KEY, Rig, in_one_process
from tests.router.test_process import start_process
from tests.router.timed import on_virtual_clock
from tests.waiting import until

BODY = encode(chat())
KEPT_ALIVE = head(len(BODY)).replace(b"Connection: close\r\n", b"") + BODY
HEALTH = b"GET /health HTTP/1.1\r\nHost: limpet\r\nConnection: close\r\n\r\n"
TOKEN, DONE = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n', b"data: [DONE]\n\n"
LAST_CHUNK = b"\r\n0\r\n\r\n"

needs_prlimit = pytest.mark.skipif(sys.platform != "linux", reason="limits another process")


async def start_drain(rig):
    drain = asyncio.create_task(rig.router.drain())
    drain.add_done_callback(lambda _: asyncio.ensure_future(rig.router.__aexit__()))
    await asyncio.sleep(0)
    return drain


@on_virtual_clock
async def test_a_drain_closes_a_connection_only_after_a_reply_that_said_so(rig):
    [engine], finish = (await rig.start(1)).engines, asyncio.Event()
    await rig.client.close()  # or the drain would wait for its next request too
    stream(engine, TOKEN, lambda _: finish.wait(), DONE)
    reader, writer = await rig.connect()
    writer.write(KEPT_ALIVE)
    assert b"Connection: close" not in await reader.readuntil(TOKEN)
    drain = await start_drain(rig)
    finish.set()
    await reader.readuntil(LAST_CHUNK)

    writer.write(KEPT_ALIVE)
    reply = await reader.read()
    assert b"Connection: close" in reply
    assert reply.endswith(DONE + LAST_CHUNK)
    await drain


@on_virtual_clock
async def test_a_drain_waits_for_a_request_that_is_partly_read(rig):
    await rig.start(1)
    reader, writer = await rig.connect()
    writer.write(KEPT_ALIVE[:20])
    await rig.send_raw(HEALTH)  # once this is answered, the router has read the earlier bytes
    drain = await start_drain(rig)
    assert not (await asyncio.wait([drain], timeout=5))[0]
    writer.write(KEPT_ALIVE[20:])
    assert (await reader.read()).startswith(b"HTTP/1.1 200")
    await drain


def fill_backlog(rig, stack, clients):
    """The loop does not turn meanwhile, so the router has accepted none of them."""
    sockets = [stack.enter_context(socket.create_connection(rig.address)) for _ in range(clients)]
    for each in sockets:
        each.sendall(HEALTH)
        each.setblocking(False)
    return sockets


async def test_a_drain_answers_the_clients_in_the_backlog(rig):
    await rig.start(1)
    await rig.client.close()
    sockets = fill_backlog(rig, rig, 20)
    await rig.router.drain()
    assert {each.recv(12) for each in sockets} == {b"HTTP/1.1 200"}


def test_a_probe_behind_many_new_clients_is_answered_in_a_few_turns_of_the_loop():
    """On a full core each turn is long, so their number decides how long a probe waits."""

    async def count_turns():
        async with Rig() as rig:
            await rig.start(1)
            with ExitStack() as stack:
                probe, turns = fill_backlog(rig, stack, 100)[-1], 0
                reply = asyncio.create_task(asyncio.get_running_loop().sock_recv(probe, 12))
                while not reply.done():
                    turns += 1
                    await asyncio.sleep(0)
                assert reply.result() == b"HTTP/1.1 200"
                return turns

    assert uvloop.run(count_turns()) < 20


@needs_prlimit
async def test_1000_kept_alive_clients_at_once_are_served_with_512_files(rig):
    server = await start_process(rig, 2)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (512, 512))
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    rig.callback(resource.setrlimit, resource.RLIMIT_NOFILE, usual)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(usual[0], 4096), usual[1]))

    async def ask_and_stay():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        rig.callback(writer.close)
        writer.write(KEPT_ALIVE)
        return (await reader.readuntil(b"}"))[:12]

    releases = [engine.hold() for engine in rig.engines]
    replies = asyncio.gather(*(ask_and_stay() for _ in range(1000)))
    await until(lambda: "New clients must wait" in server.output or replies.done())
    for release in releases:
        release.set()
    assert set(await replies) == {b"HTTP/1.1 200"}
    assert await ask_and_stay() == b"HTTP/1.1 200"  # though all that were kept alive sit idle
    assert await rig.metric("limpet_retries_total") == 0


@in_one_process
async def test_a_paused_router_keeps_room_for_the_call_that_resumes_it(rig, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (70, 70))  # enough for 12 clients
    await rig.start(1, admin_key=ADMIN_KEY)
    await rig.admin("POST", "pause")
    held = [rig.post_soon(chat()) for _ in range(3)]
    await rig.until_metric("limpet_queued_requests", 3)
    crowd = [await rig.connect() for _ in range(30)]
    for _, writer in crowd:
        writer.write(KEPT_ALIVE)

    reader, writer = await rig.connect()
    writer.write(
        b"POST /admin/resume HTTP/1.1\r\nHost: limpet\r\nAuthorization: Bearer %b\r\n\r\n"
        % ADMIN_KEY.encode()
    )
    assert (await reader.readuntil(b"}")).endswith(b'{"paused": false}')
    assert {(await reply).status for reply in held} == {200}
    replies = [await reader.readuntil(b"}") for reader, _ in crowd]
    refused = [reply for reply in replies if not reply.startswith(b"HTTP/1.1 200")]
    assert refused
    assert all(b"paused_and_full" in reply and b"Retry-After" in reply for reply in refused)


@needs_prlimit
async def test_accepting_resumes_after_the_files_ran_out(rig):
    server = await start_process(rig, 1)
    _, most = usual = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (12, most))
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    rig.callback(writer.close)
    writer.write(HEALTH)
    await until(lambda: "Too many open files" in server.output)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, usual)
    assert (await reader.read()).startswith(b"HTTP/1.1 200")
