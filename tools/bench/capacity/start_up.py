"""How long a router takes to learn a fleet in which every engine lists hundreds of adapters."""

import asyncio
import json
import time
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import aiohttp
from aiohttp import web

from ..contenders import limpet_route, server_process
from ..ports import reserved_port
from ..stand_in import StandInServer

ADAPTERS = 500
_LOOK_EVERY = 0.01


class StartUp(NamedTuple):
    """In seconds, from when the router listens until it has asked every engine for its metrics."""

    seconds: float
    longest_stall: float  # its slowest `/health`


def _card(name: str, parent: str | None) -> dict[str, object]:
    """With the fields that vLLM writes."""
    rights = "create_engine sampling logprobs search_indices view fine_tuning".split()  # noqa: SIM905
    permission = {"id": "modelperm-" + "0" * 16} | {f"allow_{each}": True for each in rights}
    about = {"object": "model", "created": 0, "owned_by": "vllm", "root": f"/models/{name}"}
    return {"id": name, **about, "parent": parent, "permission": [permission]}


_CARDS = [_card("base", None), *(_card(f"adapter-{n}", "base") for n in range(ADAPTERS))]
_LISTING = json.dumps({"object": "list", "data": _CARDS}).encode()


class _Engine(StandInServer):
    """A router scrapes an engine as soon as it counts it as up."""

    is_scraped = False

    def _routes(self) -> list[web.RouteDef]:
        return [*super()._routes(), web.get("/metrics", self._metrics)]

    async def _models(self, _: web.Request) -> web.Response:
        return web.Response(body=_LISTING, content_type="application/json")

    async def _metrics(self, _: web.Request) -> web.Response:
        self.is_scraped = True
        return web.Response()

    async def _chat(self, request: web.Request) -> web.Response:
        return web.Response(status=404)


async def measure_start_up(size: int, core: int) -> StartUp:
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(_Engine()) for _ in range(size)]
        port = stack.enter_context(reserved_port())
        command = limpet_route("sticky", port, [engine.url for engine in engines])
        session = await stack.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}"))
        await stack.enter_async_context(server_process("limpet", command, None, cores=[core]))
        began, slowest = None, 0.0
        async with asyncio.timeout(size + 60):
            while began is None or not all(engine.is_scraped for engine in engines):
                await asyncio.sleep(_LOOK_EVERY)
                asked = time.monotonic()
                with suppress(aiohttp.ClientConnectorError):
                    async with session.get("/health"):
                        began, slowest = began or asked, max(slowest, time.monotonic() - asked)
        return StartUp(time.monotonic() - began, slowest)
