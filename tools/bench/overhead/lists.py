"""How much sooner a list of prompts is answered when the router splits it among four engines."""

import asyncio
import time
from contextlib import AsyncExitStack
from statistics import median
from typing import Any

import aiohttp
from aiohttp import web

from limpet.router.http.headers import RANK
from limpet.tools.reporting.tables import print_table

from ..contenders import BenchError, running
from ..stand_in import StandInServer

_ENGINES = 4
_PROMPTS = 64
_TARGET = 3
# The first is a trainer's step: eight prompts of 512 token ids, each for eight rollouts.
_LISTS: dict[str, dict[str, list[Any]]] = {
    "/v1/completions": {"prompt": [[10_000 + n // 8] * 512 for n in range(_PROMPTS)]},
    "/v1/chat/completions/batch": {
        "messages": [[{"role": "user", "content": f"{n} " * 512}] for n in range(_PROMPTS)]
    },
    "/v1/embeddings": {"input": [f"{n} " * 512 for n in range(_PROMPTS)]},
}
# The router never splits a request that names a rank, and the stand-ins ignore it.
_WAYS = {"whole": {RANK: "0"}, "split": {}}


class _BusyEngine(StandInServer):
    """Takes a fixed time for each prompt, as an engine does whose GPU is full, and echoes it."""

    def __init__(self, seconds_per_prompt: float) -> None:
        super().__init__()
        self._seconds_per_prompt = seconds_per_prompt
        self._gpu = asyncio.Lock()

    def _routes(self) -> list[web.RouteDef]:
        return [*super()._routes(), *(web.post(route, self._chat) for route in _LISTS)]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        [field] = _LISTS[request.path]
        prompts = (await request.json())[field]
        async with self._gpu:
            await asyncio.sleep(len(prompts) * self._seconds_per_prompt)
        answers = [{"index": index, "echo": prompt} for index, prompt in enumerate(prompts)]
        usage = {"prompt_tokens": 512 * len(prompts)}
        return web.json_response(
            {"data" if field == "input" else "choices": answers, "usage": usage}
        )


async def measure(core: int, seconds: float, rounds: int) -> dict[str, dict[str, float]]:
    """Seconds until the reply, for each route and way. One engine takes half of `seconds`."""
    async with AsyncExitStack() as stack:
        engines = [_BusyEngine(seconds / 2 / _PROMPTS) for _ in range(_ENGINES)]
        urls = [(await stack.enter_async_context(engine)).url for engine in engines]
        router = await stack.enter_async_context(running("sticky", urls, core=core))
        session = await stack.enter_async_context(aiohttp.ClientSession(router.url))
        return {route: await _time_route(session, route, rounds) for route in _LISTS}


async def _time_route(session: aiohttp.ClientSession, route: str, rounds: int) -> dict[str, float]:
    body = {"model": "stand-in", **_LISTS[route]}
    samples: dict[str, list[float]] = {way: [] for way in _WAYS}
    replies = []
    for way in [*_WAYS] * rounds:
        began = time.monotonic()
        async with session.post(route, json=body, headers=_WAYS[way]) as reply:
            replies.append(await reply.json())
        samples[way].append(time.monotonic() - began)
        if not reply.ok or replies[-1] != replies[0]:
            raise BenchError(f"{route} did not answer a list that went {way} as one engine does")
    return {way: median(times) for way, times in samples.items()}


def report(times: dict[str, dict[str, float]]) -> dict[str, object]:
    print_table(
        f"Limpet before {_ENGINES} stand-ins, ms until the reply to a list of {_PROMPTS} prompts. "
        f"The target is at least {_TARGET}x.",
        ["route", *_WAYS, "gain"],
        [
            [
                route,
                *(f"{1e3 * row[way]:,.0f}" for way in _WAYS),
                f"{row['whole'] / row['split']:.2f}x",
            ]
            for route, row in times.items()
        ],
    )
    return {"list_seconds": times}
