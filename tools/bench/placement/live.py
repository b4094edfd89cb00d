"""Plays traffic through real router processes, to stand-in engines on loopback."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from random import Random

import aiohttp

from limpet.router.placement.sticky import POLICY_NAMES
from limpet.tools.simulator.image_engine import Costs, ImageCache

from ..contenders import BenchError, running
from ..stand_in import StandIn
from .outcome import Outcome
from .settings import PlacementSettings
from .workload import Step


async def play_live(
    sessions: list[list[Step]], contender: str, routers: int, settings: PlacementSettings
) -> Outcome:
    costs, rng = Costs().faster(settings.speed * settings.engine_speed), Random(settings.seed)
    engines = [StandIn(settings.cache_images, costs) for _ in range(settings.engines)]
    pooled = ImageCache(settings.cache_images * settings.engines)
    flags = [f"--workers={settings.workers}"] if contender in POLICY_NAMES else []
    first_tokens: list[float] = []

    def now() -> float:
        return time.monotonic() * settings.speed

    async def send(step: Step, decode_ms: int) -> None:
        pooled.count_misses(step.images)
        body, sent = step.body[:-1] + b', "max_tokens": %d}' % decode_ms, now()
        async with http.post(f"{rng.choice(urls)}/v1/chat/completions", data=body) as reply:
            if reply.status != 200:
                raise BenchError(f"{contender} answered {reply.status}: {await reply.text()}")
            await reply.content.readany()
            first_tokens.append(now() - sent)
            await reply.read()

    async def client(shared: Iterator[list[Step]]) -> None:
        for session in shared:
            for step in session:
                await asyncio.gather(*(send(step, decode_ms) for decode_ms in step.decode_ms))
                await asyncio.sleep(step.pause / settings.speed)

    async with AsyncExitStack() as stack:
        addresses = [(await stack.enter_async_context(engine)).url for engine in engines]
        urls = [
            (await stack.enter_async_context(running(contender, addresses, flags=flags))).url
            for _ in range(routers)
        ]
        http = await stack.enter_async_context(
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                headers={"Content-Type": "application/json"},
            )
        )
        shared, started = iter(sessions), now()
        await asyncio.gather(*(client(shared) for _ in range(settings.clients)))
        seconds = now() - started
    return Outcome.of([engine.cache for engine in engines], pooled, first_tokens, seconds)
