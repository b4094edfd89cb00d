"""Runs each case with all of a router's processes on one core, and the load on the others."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

import uvloop
from pydantic import BaseModel, Field

from limpet.tools.reporting.tables import progress_bar, write_json

from ..contenders import is_installed, running, set_a_core_aside
from ..overhead.bodies import chat_body
from ..overhead.idle_engine import idle_engine
from ..overhead.measures import CONNECTIONS
from . import report
from .engines import SeatedEngine, StreamingEngine
from .load import Window, measure
from .start_up import measure_start_up

Case = Literal["streams", "scheduler", "start-up"]

_STREAMING_ENGINES, _TOKENS_PER_SECOND, _PAGES, _PAGE_MB = 8, 40, 128, 0.2
_SEATS, _SECONDS_IN_A_SEAT, _CLIENTS_PER_ENGINE = 4, 1.0, 15
_SMALL_IMAGES, _SMALL_IMAGE_MB = 4096, 0.004
_NAMED = "clients: [{name: a, api_key: a}, {name: b, api_key: b}]"


class CapacitySettings(BaseModel):
    """The flags of `limpet bench capacity`."""

    case: list[Case] = Field(
        default=list(get_args(Case)),
        description="streams (beside nginx and vllm-router), scheduler (its CPU for a request) "
        "or start-up (with hundreds of adapters on each engine). Repeatable.",
    )
    workers: int = Field(default=4, ge=2, description="How many to compare with one process.")
    streams: int = Field(default=240, ge=1, description="How many are open at once.")
    tokens: int = Field(default=300, ge=8, description="In each answer, at 40 a second.")
    engines: int = Field(
        default=200, ge=1, description="In the scheduler's large fleet. Start-up has up to 512."
    )
    seconds: float = Field(default=10, gt=0, description="How long each measurement lasts.")
    rounds: int = Field(default=3, ge=1, description="Each figure is the median of this many.")
    json_file: Path | None = Field(default=None, description="Write the results here too.")


def run(settings: CapacitySettings) -> None:
    uvloop.run(_Benchmark(settings, set_a_core_aside()).run())


class _Benchmark:
    """Set-ups take turns within a round, so that a drift in the machine's speed hits all alike."""

    def __init__(self, settings: CapacitySettings, core: int) -> None:
        self._settings, self._core = settings, core

    async def run(self) -> None:
        settings, results = self._settings, dict[str, object]()
        workers, tokens = settings.workers, settings.tokens
        streams = requests = None
        if "streams" in settings.case:
            plays = {
                report.ONE: partial(self._stream, "sticky", tokens, 1),
                report.WORKERS: partial(self._stream, "sticky", tokens, workers),
                report.FEWER_TOKENS: partial(self._stream, "sticky", tokens // 4, workers),
            }
            for peer in filter(is_installed, ("nginx", "vllm-router")):
                plays[peer] = partial(self._stream, peer, tokens, None)
            results |= report.of_streams(streams := await self._in_turns(plays), workers)
        if "scheduler" in settings.case:
            plays = {
                report.ONE: partial(self._ask_for_text, 1),
                report.WORKERS: partial(self._ask_for_text, workers),
                report.HARDEST: partial(self._fill_a_large_fleet),
            }
            results |= report.of_requests(requests := await self._in_turns(plays), settings.engines)
        if streams and requests:
            results |= report.of_projection(streams, requests, tokens)
        if "start-up" in settings.case:
            sizes = (max(1, settings.engines * share // 100) for share in (64, 128, 256))
            results |= report.of_start_up({n: await measure_start_up(n, self._core) for n in sizes})
        write_json(settings.json_file, results)

    async def _in_turns(self, plays: Mapping[str, Callable[[], Awaitable[Window]]]) -> report.Runs:
        runs = defaultdict[str, list[Window]](list)
        with progress_bar() as progress:
            for name in progress.track([*plays] * self._settings.rounds, description="Measuring"):
                runs[name].append(await plays[name]())
        return runs

    async def _stream(self, contender: str, tokens: int, workers: int | None) -> Window:
        """An answer takes as long with fewer tokens, so requests come at the same rate."""
        settings = self._settings
        duration = settings.tokens / _TOKENS_PER_SECOND
        engines = [StreamingEngine(tokens, duration) for _ in range(_STREAMING_ENGINES)]
        bodies = [chat_body(seed, _PAGE_MB, stream=True) for seed in range(_PAGES)]
        async with AsyncExitStack() as stack:
            for engine in engines:
                await stack.enter_async_context(engine)
                await asyncio.sleep(1 / _TOKENS_PER_SECOND / len(engines))  # out of step
            flags = [f"--workers={workers}"] if workers else []
            urls, is_peer = [engine.url for engine in engines], contender == "vllm-router"
            router = await stack.enter_async_context(
                running(contender, urls, core=self._core, flags=flags, round_robin=is_peer)
            )
            keys: Sequence[Mapping[str, str]] = [{}] * settings.streams
            return await measure(
                router, bodies, keys, ramp=duration, settle=0, seconds=settings.seconds
            )

    async def _ask_for_text(self, workers: int) -> Window:
        """The load of `limpet bench overhead --case text`."""
        bodies, seconds = list(map(chat_body, range(CONNECTIONS))), self._settings.seconds / 2
        flags = [f"--workers={workers}"]
        async with (
            idle_engine() as first,
            idle_engine() as second,
            running("sticky", [first, second], core=self._core, flags=flags) as router,
        ):
            keys: Sequence[Mapping[str, str]] = [{}] * CONNECTIONS
            return await measure(router, bodies, keys, ramp=0, settle=seconds / 4, seconds=seconds)

    async def _fill_a_large_fleet(self) -> Window:
        """Two named clients keep far more requests open than the engines have seats."""
        settings = self._settings
        bodies = [chat_body(seed, _SMALL_IMAGE_MB) for seed in range(_SMALL_IMAGES)]
        keys = [{"x-api-key": "ab"[n % 2]} for n in range(_CLIENTS_PER_ENGINE * settings.engines)]
        async with AsyncExitStack() as stack:
            engines = [SeatedEngine(_SEATS, _SECONDS_IN_A_SEAT) for _ in range(settings.engines)]
            urls = [(await stack.enter_async_context(engine)).url for engine in engines]
            file = Path(stack.enter_context(TemporaryDirectory()), "limpet.yaml")
            await asyncio.to_thread(file.write_text, _NAMED)
            flags = [f"--workers={settings.workers}", f"--config={file}"]
            router = await stack.enter_async_context(
                running("sticky", urls, core=self._core, flags=flags, headers=keys[0])
            )
            third = settings.seconds / 3
            return await measure(
                router, bodies, keys, ramp=third, settle=2 * third, seconds=settings.seconds
            )
