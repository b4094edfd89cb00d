"""Each function measures one kind of work, mostly of a running router, and returns one figure."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from itertools import cycle
from random import Random

import aiohttp
from blake3 import blake3

from limpet.router.fleet.engine import Engine
from limpet.router.fleet.fleet import Fleet
from limpet.router.placement.policy import Gauges, Plan
from limpet.router.placement.sticky import Sticky
from limpet.tools.simulator.limpet_router import bring_up, numbered_engines
from limpet.tools.simulator.profile import ESTIMATE

from ..contenders import BenchError, RunningRouter
from ..placement.prompts import Piece, request_of
from ..placement.workloads import SYSTEM
from .bodies import chat_body

CONNECTIONS, STREAMS = 16, 200
_PIECE = 2**20
_HASHES = 20  # of each body


def _client(router: RunningRouter) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json", **router.headers}
    return aiohttp.ClientSession(
        router.url, headers=headers, connector=aiohttp.TCPConnector(limit=0)
    )


async def _post(client: aiohttp.ClientSession, body: bytes) -> None:
    async def pieces() -> AsyncIterator[memoryview]:  # or this loop would stall, not the router's
        for start in range(0, len(body), _PIECE):
            yield memoryview(body)[start : start + _PIECE]
            await asyncio.sleep(0)

    data, length = body if len(body) <= _PIECE else pieces(), {"Content-Length": str(len(body))}
    async with client.post("/v1/chat/completions", data=data, headers=length) as reply:
        answer = await reply.read()
        if reply.status != 200:
            raise BenchError(f"the router answered {reply.status}: {answer[:200]!r}")


async def cpu_per_request(
    router: RunningRouter, bodies: Iterable[bytes], seconds: float, connections: int = CONNECTIONS
) -> float:
    """A list of bodies is sent round and round. An iterator must never end."""
    upcoming = bodies if isinstance(bodies, Iterator) else cycle(bodies)

    async def keep_posting(until: float) -> int:
        posted = 0
        while not posted or time.monotonic() < until:
            await _post(client, next(upcoming))
            posted += 1
        return posted

    async def load(duration: float) -> int:
        until = time.monotonic() + duration
        return sum(await asyncio.gather(*(keep_posting(until) for _ in range(connections))))

    async with _client(router) as client:
        await load(seconds / 4)
        before = router.cpu_seconds()
        requests = await load(seconds)
        return (router.cpu_seconds() - before) / requests


def cpu_per_hash(bodies: Sequence[bytes]) -> float:
    """The CPU time of BLAKE3 for one of the bodies, in this process."""
    before = time.process_time()
    for body in [*bodies] * _HASHES:
        blake3(body).digest()
    return (time.process_time() - before) / (_HASHES * len(bodies))


async def cpu_per_event(router: RunningRouter, seconds: float = 4) -> float:
    """Counted from when every stream has begun, since opening one is a request's cost."""
    events = 0

    async def keep_streaming(seed: int, has_begun: asyncio.Event) -> None:
        nonlocal events
        body = chat_body(seed, stream=True)
        while True:
            async with client.post("/v1/chat/completions", data=body) as reply:
                reply.raise_for_status()
                has_begun.set()
                async for piece in reply.content.iter_any():
                    events += piece.count(b"\n\n")

    beginnings = [asyncio.Event() for _ in range(STREAMS)]
    try:
        async with _client(router) as client, asyncio.TaskGroup() as group:
            streams = [group.create_task(keep_streaming(*each)) for each in enumerate(beginnings)]
            for beginning in beginnings:
                await beginning.wait()
            before, events, cpu = router.cpu_seconds(), 0, 0.0
            while not (cpu and events):
                await asyncio.sleep(seconds)
                cpu = router.cpu_seconds() - before
            cost = cpu / events
            for stream in streams:
                stream.cancel()
    except* aiohttp.ClientError as errors:
        raise BenchError(f"a stream failed: {errors.exceptions[0]}") from None
    return cost


async def longest_stall(router: RunningRouter, body: bytes) -> float:
    """The slowest answer from `/health` while the body passes. No stall can be longer."""
    async with _client(router) as client:
        passing, slowest = asyncio.create_task(_post(client, body)), 0.0
        while not passing.done():
            asked = time.perf_counter()
            async with client.get("/health") as reply:
                await reply.read()
            slowest = max(slowest, time.perf_counter() - asked)
        await passing
        return slowest


def cpu_per_choice(engines: int, choices: int = 2000) -> float:
    """To place a system prompt, an image and a question, with 4 requests open on each engine."""
    policy, fleet, rng = Sticky(), Fleet(max_in_flight=None), Random(0)
    bring_up(fleet, numbered_engines(engines))
    for engine in fleet.engines:
        policy.on_gauges(engine, Gauges(running=0, waiting=0, kv_tokens=ESTIMATE.kv_tokens))
    prompts = (
        [SYSTEM, Piece(f"page {page}", 1000, "image"), Piece(f"question {number}", 30)]
        for number, page in enumerate(rng.choices(range(choices // 4), k=choices))
    )
    requests = [request_of(pieces, 1, is_streamed=True) for pieces in prompts]
    placed: deque[tuple[Plan, Engine]] = deque()
    seconds = 0.0
    for request in requests:
        before = time.perf_counter()
        choice = (plan := policy(request.hints, engines)).choose(fleet.engines, fleet.engines)
        seconds += time.perf_counter() - before
        assert choice, "only a pinned request waits while an engine is usable"
        choice.engine.in_flight += 1
        placed.append((plan, choice.engine))
        if len(placed) > 4 * engines:
            plan, engine = placed.popleft()
            plan.on_answer()
            engine.in_flight -= 1
    return seconds / choices
