"""A real process, under more requests at once than it has files or memory for.

`pytest -rP` prints the figures. These variables turn the test into the full measurement:
FLOOD_REQUESTS, FLOOD_IMAGES (how many are distinct), FLOOD_FILES (the hard limit on open files)
and FLOOD_MODEL (in place of the tiny one).
"""

import asyncio
import json
import os
import resource
import sys
import time
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import aiohttp
import pytest

from tests.cli.process import LIMPET, environment
from tests.ports import free_port
from tests.waiting import until

from .harness import read_metric
from .pictures import file_of, noise, user

MB = 10**6
REQUESTS = int(os.environ.get("FLOOD_REQUESTS", 400))
IMAGES = int(os.environ.get("FLOOD_IMAGES", 4))
FILES = int(os.environ.get("FLOOD_FILES", 384))
SOFT_FILES = min(FILES - 1, 1024)


def body_of(seed):
    """1 MB, nearly all of it a PNG."""
    image = file_of(noise(seed, (500, 500)), compress_level=0)
    return json.dumps({"messages": [user(image, "What is this?")], "max_tokens": 1}).encode()


async def outcome(request):
    try:
        async with request as reply:
            await reply.read()
            return reply.status
    except aiohttp.ClientError as error:
        return type(error).__name__


class Flooded:
    """A `limpet engine`, with kept-alive connections: for probes, and any number for chats."""

    def __init__(self, process, port, probe, clients):
        self.process, self._port, self._probe, self._clients = process, port, probe, clients

    async def chats(self, bodies):
        post = self._clients.post
        requests = (post("/v1/chat/completions", data=memoryview(body)) for body in bodies)
        return Counter(await asyncio.gather(*map(outcome, requests)))

    async def is_healthy(self):
        return await outcome(self._probe.get("/health")) == 200

    async def waiting(self):
        return await read_metric(self._probe, "requests_waiting")

    def slowest_health_check(self, is_over):
        """Run this in a thread: the flood keeps the test's own event loop busy for seconds."""
        slowest = 0
        with closing(HTTPConnection("127.0.0.1", self._port)) as probe:
            while not is_over():
                asked = time.monotonic()
                probe.request("GET", "/health")
                assert json.load(probe.getresponse()) == {"status": "ok"}
                slowest = max(slowest, time.monotonic() - asked)
                time.sleep(0.1)
        return slowest

    def resident_bytes(self):
        """Now, and at the peak since the last call."""
        folder = Path(f"/proc/{self.process.pid}")
        status = (folder / "status").read_text()
        (folder / "clear_refs").write_text("5")
        return [1024 * int(status.partition(name)[2].split()[0]) for name in ("VmRSS:", "VmHWM:")]


@pytest.fixture
async def flooded(tiny_folder):
    port, usual = free_port(), resource.getrlimit(resource.RLIMIT_NOFILE)
    model = os.environ.get("FLOOD_MODEL", tiny_folder)
    process = await asyncio.create_subprocess_exec(
        *("sh", "-c", f'ulimit -Sn {SOFT_FILES} && ulimit -Hn {FILES} && exec "$@"', "sh"),
        *(LIMPET, "engine", "--model", model, "--device", "cpu", "--port", str(port)),
        env=environment(),
    )

    def session():
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3600)
        return aiohttp.ClientSession(
            f"http://127.0.0.1:{port}", connector=connector, timeout=aiohttp.ClientTimeout()
        )

    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(usual[0], 2 * REQUESTS), usual[1]))
        async with session() as probe, session() as clients:
            engine = Flooded(process, port, probe, clients)
            await until(engine.is_healthy, patience=120)
            yield engine
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        if process.returncode is None:
            process.kill()
            await process.wait()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_a_flood_loses_no_request_and_takes_little_memory(flooded):
    distinct = [body_of(seed) for seed in range(IMAGES)]
    bodies = [distinct[index % IMAGES] for index in range(REQUESTS)]
    assert await flooded.chats([body_of(IMAGES)]) == {200: 1}

    (before, _), began = flooded.resident_bytes(), time.monotonic()
    chats = asyncio.create_task(flooded.chats(bodies))
    probing = asyncio.get_running_loop().run_in_executor(
        None, flooded.slowest_health_check, chats.done
    )
    most_waiting = 0
    while not chats.done():
        most_waiting = max(most_waiting, await flooded.waiting())
        await asyncio.wait([chats], timeout=0.1)
    growth, slowest_probe = flooded.resident_bytes()[1] - before, await probing
    print(
        f"{REQUESTS} requests of {len(bodies[0]) / MB:.2f} MB in {time.monotonic() - began:.0f} s: "
        f"{dict(chats.result())}. From {before / MB:.0f} MB, the peak was {growth / MB:.0f} MB up. "
        f"Up to {most_waiting:.0f} waited, and /health took at most {slowest_probe:.2f} s."
    )
    assert chats.result() == {200: REQUESTS}
    assert growth < 300 * MB
    assert resource.prlimit(flooded.process.pid, resource.RLIMIT_NOFILE) == (FILES, FILES)

    # In a drain, those that wait unread are served, and those still in the backlog are told.
    async def many_wait():
        return await flooded.waiting() > 100

    chats = asyncio.create_task(flooded.chats(distinct[:1] * 250))
    await until(many_wait)
    flooded.process.terminate()
    outcomes = await chats
    assert outcomes.keys() <= {200, 503}
    assert outcomes[200] > 100
    assert await flooded.process.wait() == 0
