"""With workers it is still one router, and it outlives any of them."""

import asyncio
import os
import re
import signal
import socket
import sys
from collections import Counter
from pathlib import Path

import pytest

from limpet.tools.bench.chaos.processes import children_of, peer_ports_of
from tests.bodies import chat, encode, image
from tests.cli.process import is_running
from tests.router.faults import head, until_nothing_is_held
from tests.router.rig import ADMIN_KEY
from tests.router.test_process import start_process
from tests.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

HEALTH = b"GET /health HTTP/1.1\r\nHost: limpet\r\n\r\n"


def workers_of(pid=None):
    children = children_of(pid or os.getpid())
    commands = {each: Path(f"/proc/{each}/cmdline").read_bytes() for each in children}
    return {each for each, command in commands.items() if b"workers.worker\0" in command}


async def connect_to_each(rig, count):
    """Returns kept-alive connections, each with the worker that has it."""
    connections = [await rig.connect() for _ in range(count)]
    for reader, writer in connections:
        writer.write(HEALTH)
        await reader.readuntil(b"}")
    owners = {port: pid for pid in workers_of() for port in peer_ports_of(pid)}
    return [(r, w, owners[w.get_extra_info("sockname")[1]]) for r, w in connections]


def request(body, *lines):
    return head(len(body), *lines).replace(b"Connection: close\r\n", b"") + body


async def test_connections_spread_and_share_one_quota_pause_and_log(rig, tmp_path):
    clients = [{"name": "ocr", "api_key": "k", "max_concurrent": 5}]
    log = tmp_path / "log"
    await rig.start(2, workers=3, clients=clients, admin_key=ADMIN_KEY, access_log=log)
    connections = await connect_to_each(rig, 6)
    assert list(Counter(pid for _, _, pid in connections).values()) == [2, 2, 2]

    await rig.admin("POST", "pause")
    for _, writer, _ in connections:
        writer.write(request(encode(chat()), "x-api-key: k"))
    await rig.until_metric("limpet_queued_requests", 5)
    await rig.until_metric("limpet_requests_total", 1, status="429")
    assert not any(engine.received for engine in rig.engines)
    await rig.admin("POST", "resume")
    statuses = [(await reader.readline())[9:12] for reader, _, _ in connections]
    assert sorted(statuses) == [b"200"] * 5 + [b"429"]
    await until(lambda: log.read_text().count("\n") == 6)
    for process in ("scheduler", "worker-0", "worker-2"):
        assert await rig.metric("process_resident_memory_bytes", process=process) > 0


async def test_a_client_that_keeps_to_its_limit_is_not_refused_by_the_next_worker(rig):
    await rig.start(1, workers=2, clients=[{"name": "ocr", "api_key": "k", "max_concurrent": 1}])
    for reader, writer, _ in await connect_to_each(rig, 2) * 100:
        writer.write(request(encode(chat()), "x-api-key: k"))
        assert b" 200 " in await reader.readuntil(b"}")


async def test_a_key_that_is_withdrawn_is_refused_by_every_worker(rig, tmp_path):
    (file := tmp_path / "key").write_text("old")
    await rig.start(1, workers=2, clients=[{"name": "ocr", "api_key_file": file}])
    connections = await connect_to_each(rig, 2)
    file.write_text("new")

    async def has_reloaded():
        return (await rig.post(chat(), headers={"x-api-key": "new"})).status == 200

    await until(has_reloaded)
    for reader, writer, _ in connections:
        writer.write(request(encode(chat()), "x-api-key: old"))
        assert b" 401 " in await reader.readline()


async def test_one_budget_holds_over_all_workers_and_any_takes_the_largest_body(rig):
    [engine] = (await rig.start(1, workers=2, max_buffered_mb=1, max_body_mb=3)).engines
    release, body = engine.hold(), encode(chat(image(1, 2_000_000)))
    connections = await connect_to_each(rig, 2)
    for _, writer, _ in connections:
        writer.write(request(body))
    await until(lambda: engine.received)
    await rig.until_metric("limpet_buffer_waiting_requests", 1)
    assert len(engine.received) == 1
    release.set()
    assert [b" 200 " in await reader.readline() for reader, _, _ in connections] == [True, True]
    await until_nothing_is_held(rig)


@pytest.mark.parametrize("fate", ["died", "hung"])
async def test_a_lost_worker_costs_only_its_own_connections(rig, fate, caplog):
    clients = [{"name": "ocr", "api_key": "k", "max_concurrent": 4}]
    [engine] = (await rig.start(1, workers=2, clients=clients, max_buffered_mb=8)).engines
    release, connections = engine.hold(), await connect_to_each(rig, 4)
    for number, (_, writer, _) in enumerate(connections):  # small ones fit in a lease
        writer.write(request(encode(chat(image(number, 1000 * 9**number))), "x-api-key: k"))
    await until(lambda: engine.open_requests == 4)
    await rig.client.close()

    victim = connections[0][2]
    os.kill(victim, signal.SIGKILL if fate == "died" else signal.SIGSTOP)
    await until(lambda: f"has {fate}" in caplog.text)
    await until(lambda: engine.open_requests == 2)
    release.set()
    for reader, _, pid in connections:
        assert (await reader.read(12)) == (b"" if pid == victim else b"HTTP/1.1 200")

    await until(lambda: len(workers_of() - {victim}) == 2)
    await rig.use(rig.router.url, 1)
    await until_nothing_is_held(rig)
    assert await rig.metric("limpet_requests_total", status="500") == 2
    assert await rig.metric("limpet_ejections_total") == 0
    engine.hold()
    for _ in range(4):  # so its part of the quota is back too
        rig.post_soon(chat(), headers={"x-api-key": "k"})
    await until(lambda: engine.open_requests == 4)


async def test_if_the_scheduler_is_killed_nothing_is_left_and_the_port_is_free(rig):
    server = await start_process(rig, 1, "--workers", 2)
    rig.engines[0].hold()
    stuck, workers = rig.post_soon(chat()), workers_of(server.process.pid)
    await until(lambda: rig.engines[0].open_requests)
    server.process.kill()
    await until(lambda: not any(map(is_running, workers)))
    assert len(workers) == 2
    socket.create_server(("127.0.0.1", server.port)).close()
    await asyncio.gather(stuck, return_exceptions=True)


async def test_a_signal_to_every_process_still_drains(rig):
    server = await start_process(rig, 1, "--workers", 2)
    release, workers = rig.engines[0].hold(), workers_of(server.process.pid)
    posts = [rig.post_soon(chat()) for _ in range(4)]
    await until(lambda: rig.engines[0].open_requests == 4)
    for pid in (*workers, server.process.pid):
        os.kill(pid, signal.SIGTERM)
    await until(lambda: "Stopping" in server.output)
    release.set()
    assert [(await post).status for post in posts] == [200] * 4
    await rig.client.close()
    assert await asyncio.to_thread(server.process.wait, 30) == 0
    assert not any(map(is_running, workers))
    assert not re.search("ERROR|Traceback", server.output)
