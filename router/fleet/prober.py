"""Keeps the fleet's idea of each engine's health fresh."""

import asyncio
import time

from ..forwarding.pool import Pool
from ..forwarding.upstream import Died, Unreachable, fetch
from .roster import Engine, Fleet

_PATIENCE = 20  # a busy engine may be slow to answer


class Prober:
    def __init__(self, fleet: Fleet, pool: Pool, interval: float) -> None:
        self._fleet = fleet
        self._pool = pool
        self._interval = interval

    async def watch(self, engine: Engine) -> None:
        while True:
            await self._probe(engine)
            await asyncio.sleep(self._interval)

    async def _probe(self, engine: Engine) -> None:
        asked = time.monotonic()
        try:
            status, _ = await fetch(self._pool, engine, "/health", _PATIENCE)
            if status == 404:
                status, _ = await fetch(self._pool, engine, "/v1/models", _PATIENCE)
        except TimeoutError:
            if engine.last_success < asked:
                self._fleet.mark_down(engine, "its health check timed out")
        except (Unreachable, Died) as error:
            self._fleet.mark_down(engine, str(error))
        else:
            if status == 200:
                self._fleet.mark_up(engine)
            elif status != 429:
                self._fleet.mark_down(engine, f"its health check answered {status}")
