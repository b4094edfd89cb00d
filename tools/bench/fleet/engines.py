"""The engines under test: starting them, making them cold, and reading their counters."""

import secrets
import shlex
import sys
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp

from limpet.router.admin.calls import RESET_ROUTES
from limpet.router.dialects.metrics import Exposition

from ..contenders import BenchError, server_process
from ..ports import reserved_port
from .processes import children_with, cpu_seconds_of
from .settings import FleetBenchSettings
from .vllm_dp import Launch, as_one_server, comparable_binding, launches_of
from .work_done import WorkDone

_START_TIMEOUT = 3600  # `limpet up` may have a model to download
_STOP_GRACE = 60
_WITH_RESET_ROUTES = {"VLLM_SERVER_DEV_MODE": "1"}


@dataclass(frozen=True)
class Engines:
    """The engines under test, asked directly and not through a router."""

    urls: Sequence[str]
    session: aiohttp.ClientSession
    ranks: int = 1  # behind each URL
    parent: int = 0  # the id of the `limpet up` that started them, if one did
    api_servers: Sequence[int] = ()  # the ids of vLLM's API processes, where they are known

    def each_engine(self) -> list[tuple[str, dict[str, str]]]:
        """The URL and headers that reach each one."""
        return [
            (url, {"X-data-parallel-rank": str(rank)} if self.ranks > 1 else {})
            for url in self.urls
            for rank in range(self.ranks)
        ]

    def launches(self) -> list[Launch]:
        return launches_of(self.parent, self.urls)

    async def model(self) -> str:
        return str((await self._first_model())["id"])

    async def cache_by_bytes(self) -> bool:
        """Whether they are known to cache a file by its bytes. Other engines may go by pixels."""
        return (await self._first_model()).get("owned_by") in ("vllm", "limpet")

    async def _first_model(self) -> dict[str, object]:
        async with self.session.get(f"{self.urls[0]}/v1/models") as reply:
            if reply.status != 200:
                raise BenchError(f"an engine answered {reply.status} when asked for its models")
            return dict((await reply.json())["data"][0])

    async def reset_caches(self) -> bool:
        """Whether every engine reset its caches. vLLM can only in its development mode."""
        for url in self.urls:
            for route in RESET_ROUTES:
                async with self.session.post(url + route) as reply:
                    if reply.status != 200 or b"false" in await reply.read():
                        return False
        return True

    async def counts(self) -> Counter[str]:
        total = Counter[str]()
        for url in self.urls:
            async with self.session.get(f"{url}/metrics") as reply:
                total += Exposition(await reply.read()).reading().counts
        return total

    async def kv_tokens(self) -> int | None:
        """The size of all the KV caches together, if every engine reports its own."""
        total = 0
        for url in self.urls:
            async with self.session.get(f"{url}/metrics") as reply:
                size = Exposition(await reply.read()).reading().kv_tokens
            if not size:
                return None
            total += size
        return total

    def api_server_cpu_seconds(self) -> float:
        return cpu_seconds_of(self.api_servers)

    async def work_done(self) -> WorkDone:
        work = WorkDone()
        for server, url in enumerate(self.urls):
            async with self.session.get(f"{url}/metrics") as reply:
                if reply.status == 200:
                    work.add(server, await reply.text())
        return work


@asynccontextmanager
async def engines_for(settings: FleetBenchSettings) -> AsyncIterator[Engines]:
    async with AsyncExitStack() as stack:
        parent, urls = 0, [str(address.url).rstrip("/") for address in settings.engine]
        if not urls:
            parent, urls = await stack.enter_async_context(_limpet_up(settings))
        session = await stack.enter_async_context(_session(settings))
        # Each `vllm serve` is its own API server, and runs its model in child processes.
        api_servers = children_with("--port", parent) if settings.starts_vllm else []
        yield Engines(urls, session, parent=parent, api_servers=api_servers)


@asynccontextmanager
async def data_parallel_server(
    engines: Sequence[Launch], settings: FleetBenchSettings
) -> AsyncIterator[Engines]:
    """One `vllm serve -dp N` in the place of N engines, which must have stopped."""
    launch = as_one_server(engines)
    with reserved_port() as port:
        url = f"http://127.0.0.1:{port}"
        async with (
            server_process(
                "vllm serve -dp",
                [*launch.command, "--port", str(port)],
                f"{url}/health",
                cores=launch.cores,
                variables=launch.environment,
                inherit=False,
                start_timeout=_START_TIMEOUT,
                stop_grace=_STOP_GRACE,
            ) as pid,
            _session(settings) as session,
        ):
            # With several API servers, vLLM starts each as a child, and gives it this title.
            api_servers = children_with("APIServer", pid) or [pid]
            yield Engines([url], session, ranks=len(engines), api_servers=api_servers)


def _session(settings: FleetBenchSettings) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(force_close=True)
    return aiohttp.ClientSession(connector=connector, headers=key_header(settings))


def key_header(settings: FleetBenchSettings) -> dict[str, str]:
    key = settings.engine_api_key
    return {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}


@asynccontextmanager
async def _limpet_up(settings: FleetBenchSettings) -> AsyncIterator[tuple[int, list[str]]]:
    """Yields its id and its engines' URLs. Its router stays idle: each contender starts afresh."""
    flags = settings.up
    for_engines = _WITH_RESET_ROUTES | comparable_binding() if settings.starts_vllm else {}
    key = secrets.token_hex()
    with reserved_port() as port:
        url = f"http://127.0.0.1:{port}"
        async with (
            server_process(
                "limpet up",
                [sys.executable, "-m", "limpet.cli", "up", *shlex.split(flags), f"--port={port}"],
                f"{url}/ready",
                variables={"LIMPET_ADMIN_KEY": key, **for_engines},
                start_timeout=_START_TIMEOUT,
                stop_grace=_STOP_GRACE,
            ) as pid,
            aiohttp.ClientSession(headers={"x-api-key": key}) as session,
        ):
            async with session.get(f"{url}/admin/engines") as reply:
                listed = (await reply.json())["engines"]
            yield pid, [engine["url"] for engine in listed]
