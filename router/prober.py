"""Keeps the fleet's idea of each engine's health fresh."""

import asyncio
import time

import aiohttp

from .fleet import Engine, Fleet
from .upstream import describe

# A busy engine may be slow to answer, but its kernel is never slow to accept.
_TIMEOUT = aiohttp.ClientTimeout(total=20, sock_connect=5)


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
        asked = time.monotonic()
        try:
            status = await self._get(engine, "/health")
            if status == 404:
                status = await self._get(engine, "/v1/models")
        except TimeoutError:
            if engine.last_success < asked:
                self._fleet.mark_down(engine, "its health check timed out")
        except aiohttp.ClientError as error:
            self._fleet.mark_down(engine, describe(error))
        else:
            if status == 200:
                self._fleet.mark_up(engine)
            elif status != 429:
                self._fleet.mark_down(engine, f"its health check answered {status}")

    async def _get(self, engine: Engine, path: str) -> int:
        url = engine.url(path)
        async with self._session.get(url, timeout=_TIMEOUT, allow_redirects=False) as reply:
            await reply.read()
            return reply.status
