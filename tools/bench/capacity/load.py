"""Puts a steady load on a router, and reads the CPU time of each of its processes."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

import aiohttp

from ..contenders import BenchError, RunningRouter


@dataclass
class Window:
    """What was done in the part of a run that counts."""

    seconds: float = 0
    requests: int = 0
    tokens: int = 0
    waits: list[float] = field(default_factory=list)  # for a reply's first bytes
    first_process: float = 0  # CPU seconds. With workers, this is the scheduler's.
    other_processes: list[float] = field(default_factory=list)

    @property
    def cpu(self) -> float:
        return self.first_process + sum(self.other_processes)

    @property
    def busiest(self) -> float:
        return max([self.first_process, *self.other_processes])


async def measure(
    router: RunningRouter,
    bodies: Sequence[bytes],
    keys: Sequence[Mapping[str, str]],
    *,
    ramp: float,
    settle: float,
    seconds: float,
) -> Window:
    """One client for each of `keys` asks again and again. They start evenly over `ramp`."""
    window, upcoming = Window(), cycle(bodies)

    async def keep_asking(delay: float, key: Mapping[str, str]) -> None:
        await asyncio.sleep(delay)
        while True:
            sent = time.monotonic()
            async with client.post("/v1/chat/completions", data=next(upcoming), headers=key) as got:
                got.raise_for_status()
                piece = await got.content.readany()
                window.waits.append(time.monotonic() - sent)
                while piece:
                    window.tokens += piece.count(b"delta")
                    piece = await got.content.readany()
            window.requests += 1

    client = aiohttp.ClientSession(
        router.url,
        headers={"Content-Type": "application/json"},
        connector=aiohttp.TCPConnector(limit=0),
    )
    try:
        async with client, asyncio.TaskGroup() as group:
            delays = (ramp * number / len(keys) for number in range(len(keys)))
            tasks = list(map(group.create_task, map(keep_asking, delays, keys)))
            await asyncio.sleep(ramp + settle)
            window, before, began = Window(), router.cpu_by_process(), time.monotonic()
            while not (window.requests and window.seconds):
                await asyncio.sleep(seconds)
                window.seconds = time.monotonic() - began
            used = {pid: cpu - before.get(pid, 0) for pid, cpu in router.cpu_by_process().items()}
            for task in tasks:
                task.cancel()
    except* aiohttp.ClientError as errors:
        raise BenchError(f"a request failed: {errors.exceptions[0]}") from None
    window.first_process, window.other_processes = used.pop(router.pid), list(used.values())
    return window
