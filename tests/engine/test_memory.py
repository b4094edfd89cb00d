"""An engine's memory stays flat under a stream of images that never repeat."""

import asyncio
import sys
from itertools import islice
from pathlib import Path

import aiohttp
import pytest

from tests.cli.process import Server, get

from .pictures import noise, user

MIB = 2**20
WARM_UP, IMAGES, IMAGES_PER_REQUEST, CLIENTS = 300, 1400, 4, 8
# An image leaves 9 KiB of encoder output and 19 KiB of keys and values, so a cache that kept
# them all would grow by 12 MiB or by 26.
FAMILY, SIZE, ALLOWED_GROWTH = "Qwen2VL", (48, 48), 8 * MIB


def resident_bytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmRSS:")[2].split()[0])


async def send_images(session, model, seeds):
    upcoming = iter(seeds)

    async def client():
        while images := [noise(seed, SIZE) for seed in islice(upcoming, IMAGES_PER_REQUEST)]:
            body = {"model": model, "messages": [user(*images)], "max_tokens": 2}
            async with session.post("/v1/chat/completions", json=body) as reply:
                assert reply.status == 200, await reply.text()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_memory_is_flat_over_distinct_images(tiny_folders):
    model = str(tiny_folders(FAMILY))
    small_caches = ("--mm-cache-gb", 0.001, "--prefix-cache-gb", 0.002)
    with Server("engine", "--model", model, "--device", "cpu", *small_caches) as engine:
        engine.wait_for(lambda: get(f"{engine.url}/health")[0] == 200, timeout=60)
        async with aiohttp.ClientSession(engine.url) as session:
            await send_images(session, model, range(WARM_UP))
            before = resident_bytes(engine.process.pid)
            await send_images(session, model, range(WARM_UP, WARM_UP + IMAGES))
            assert resident_bytes(engine.process.pid) - before < ALLOWED_GROWTH
