"""Keeps the fleet's idea of each engine's health fresh."""

import asyncio

import aiohttp

from .fleet import Engine, Fleet

_TIMEOUT = aiohttp.ClientTimeout(total=5)


class Prober:
    def __init__(self, fleet: Fleet, session: aiohttp.ClientSession, interval: float) -> None:
        self._fleet = fleet
        self._session = session
        self._interval = interval

    async def watch(self, engine: Engine) -> None:
        while True:
            await self._probe(engine)
            await asyncio.sleep(self._interval)

    async def _probe(self, engine: Engine) -> None:
        try:
            status = await self._get(engine, "/health")
            if status == 404:
                status = await self._get(engine, "/v1/models")
        except (aiohttp.ClientError, TimeoutError) as error:
            self._fleet.mark_down(engine, type(error).__name__)
        else:
            if status == 200:
                self._fleet.mark_up(engine)
            else:
                self._fleet.mark_down(engine, f"its health check answered {status}")

    async def _get(self, engine: Engine, path: str) -> int:
        async with self._session.get(engine.url(path), timeout=_TIMEOUT) as reply:
            await reply.read()
            return reply.status
