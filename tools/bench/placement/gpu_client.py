"""The client of GPU stand-ins, which reaches them through real routers."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Self

import aiohttp

from limpet.router.media.hints import RoutingHints
from limpet.tools.simulator.traffic import Request

from ..contenders import BenchError
from .gpu_stand_in import ID_HEADER, Visit
from .prompts import parts_of
from .scaled_clock import ScaledClock
from .workloads import Ask

_NO_HINTS = RoutingHints()  # a real router reads its own


def visits_of(ask: Ask) -> list[Visit]:
    parts = parts_of(ask.pieces)
    return [Visit(Request(parts, tokens, _NO_HINTS)) for tokens in ask.answers]


class GpuClient:
    """Sends each request to a router at random, and enters it in the stand-ins' `visits`."""

    def __init__(
        self, routers: Sequence[str], clock: ScaledClock, visits: dict[str, Visit], seed: int
    ) -> None:
        self._urls = [f"{url}/v1/chat/completions" for url in routers]
        self._clock = clock
        self._visits = visits
        self._rng = Random(seed)

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def send(
        self, body: bytes, visit: Visit, headers: Mapping[str, str] | None = None
    ) -> None:
        key = str(len(self._visits))
        self._visits[key] = visit
        headers = {"Content-Type": "application/json", ID_HEADER: key, **(headers or {})}
        url, visit.sent = self._rng.choice(self._urls), self._clock.read()
        async with self._http.post(url, data=body, headers=headers) as reply:
            if reply.status != 200:
                raise BenchError(f"it answered {reply.status}: {await reply.text()}")
            await reply.content.readany()
            visit.first_token_seen = self._clock.read()
            await reply.read()
        visit.end_seen = self._clock.read()
