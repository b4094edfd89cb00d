"""Routers before stand-in engines, all as processes on loopback."""

import asyncio
import json
import sys
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import aiohttp

from ..contenders import BenchError
from .arrivals import Arrivals
from .client import Client
from .connection import KEY
from .processes import ADMIN_KEY, EngineProcess, RouterProcess
from .tally import Tally

ROUTE = (sys.executable, "-m", "limpet.cli", "route")
_START_TIMEOUT = 60
_LOG_SHOWN = 2000


class Cluster:
    """Owns the processes for as long as its `async with` block lasts, and leaves none behind."""

    def __init__(self, tally: Tally, *, engines: int, routers: int, command: Sequence[str]) -> None:
        self.tally = tally
        self.engines: list[EngineProcess] = []
        self.routers: list[RouterProcess] = []  # those that new connections go to
        self._size = engines, routers
        self._command = command
        self._started: list[RouterProcess] = []

    async def __aenter__(self) -> Self:
        engines, routers = self._size
        async with AsyncExitStack() as self._stack:
            self._folder = Path(self._stack.enter_context(TemporaryDirectory(prefix="limpet-")))
            self._session = await self._stack.enter_async_context(
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
            )
            self.arrivals = Arrivals(self._folder / "arrivals")
            for number in range(engines):
                self.engines.append(engine := EngineProcess(f"engine-{number}"))
                self._stack.push_async_callback(engine.close)
                await engine.start(self.arrivals)
            self.configure(self.engines)
            self.routers = [await self.start_router() for _ in range(routers)]
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()
        for router in self._started:
            if (at := router.log.find(b'  File "')) >= 0:
                trace = router.log[max(0, at - 200) : at + _LOG_SHOWN].decode(errors="replace")
                self.tally.violate(f"{router.name} had logged a traceback:\n{trace}")

    def client(self, place: int) -> Client:
        """One whose new connections go to whichever router has that place."""
        return Client(lambda: self.routers[place].target, self.arrivals, self.tally)

    def configure(self, engines: Collection[EngineProcess]) -> None:
        """Writes the config file that the routers share."""
        config = {
            "admin_key": ADMIN_KEY,
            "clients": [{"name": "chaos", "api_key": KEY, "priority": "high"}],
            "engines": [{"url": engine.url, "name": engine.name} for engine in engines],
        }
        (self._folder / "config.yaml").write_text(json.dumps(config))

    async def start_router(self) -> RouterProcess:
        router = RouterProcess(f"router-{len(self._started)}", self._folder, self._session)
        self._started.append(router)
        self._stack.push_async_callback(router.close)
        await router.start([*self._command, f"--config={self._folder / 'config.yaml'}"])
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_TIMEOUT):
                while router.process.returncode is None:
                    with suppress(aiohttp.ClientError):
                        await router.call("GET", "/ready")
                        router.files_at_start = router.open_files()
                        router.memory_at_start = router.memory()
                        return router
                    await asyncio.sleep(0.05)
        end = router.log[-_LOG_SHOWN:].decode(errors="replace")
        raise BenchError(f"{router.name} did not start: {end}")


async def engines_of(router: RouterProcess) -> dict[str, dict[str, Any]]:
    """What a router says of each engine, by name."""
    engines = json.loads(await router.call("GET", "/admin/engines"))["engines"]
    return {engine["name"]: engine for engine in engines}
