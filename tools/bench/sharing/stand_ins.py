"""Plays the cases through real routers, to GPU stand-ins on a scaled clock."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from math import ceil
from random import Random

import aiohttp

from limpet.tools.simulator.gpu_engine import GpuEngine
from limpet.tools.simulator.profile import ESTIMATE, EngineProfile

from ..contenders import BenchError
from ..placement.gpu_client import GpuClient, visits_of
from ..placement.gpu_stand_in import GpuStandIn, Visit
from ..placement.prompts import body_of
from ..placement.workloads import Ask, chats, ocr
from .results import EqualClientsRun, QuestionsRun
from .settings import SharingSettings
from .setups import Setup
from .slow_start_clock import SlowStartClock
from .window import Window

ENGINES = 4
# A client can have half of the fleet only if its sockets can fill half. Full-size engines run
# 1,024 pages at once, and small ones about 100.
KV_TOKENS_BY_CASE = {"equal-small": 60_000, "equal-full": ESTIMATE.kv_tokens}
_SECONDS_TO_CONNECT = 0.0015  # real, for each socket, with room to spare
_PAUSE_AFTER_FAILURE = 1
_SMALL_DRAW = 0.01  # of a workload, so that drawing more of it never stalls the loop


async def play_questions(setup: Setup, routers: int, settings: SharingSettings) -> QuestionsRun:
    async with _traffic(setup, routers, ESTIMATE.kv_tokens, settings) as traffic:
        traffic.clock.start(slow_seconds=settings.clients * _SECONDS_TO_CONNECT)
        pages = traffic.start_batch("batch", settings.clients, setup.batch_headers)
        questions = await traffic.ask_questions(setup.other_headers)
        await traffic.clock.sleep_until(settings.seconds)
    window = _steady_part(settings)
    return QuestionsRun(
        case=setup.name,
        routers=routers,
        failures=traffic.failures,
        delay=window.delay(pages),
        first_tokens=[visit.first_token_seen - visit.sent for visit in questions],
        batch_rate=window.rate(pages),
    )


async def play_equal_clients(
    case: str, setup: Setup, routers: int, settings: SharingSettings
) -> EqualClientsRun:
    many, few = ceil(settings.clients / 2), ceil(settings.clients / 20)
    async with _traffic(setup, routers, KV_TOKENS_BY_CASE[case], settings) as traffic:
        traffic.clock.start(slow_seconds=0)  # no figure here counts the start
        of_many = traffic.start_batch("many", many, setup.batch_headers)
        of_few = traffic.start_batch("few", few, setup.other_headers)
        await traffic.clock.sleep_until(settings.seconds)
    window = _steady_part(settings)
    return EqualClientsRun(
        case=case,
        routers=routers,
        failures=traffic.failures,
        delay=window.delay([*of_many, *of_few]),
        setup=setup.name,
        many=window.share(many, of_many),
        few=window.share(few, of_few),
    )


def _steady_part(settings: SharingSettings) -> Window:
    return Window(settings.seconds / 3, settings.seconds)


class _Traffic:
    """The clients of one run. A failure is counted, and its client goes on."""

    def __init__(self, client: GpuClient, clock: SlowStartClock, settings: SharingSettings) -> None:
        self.clock = clock
        self.failures: list[str] = []
        self._client = client
        self._settings = settings
        self._sockets: list[asyncio.Task[None]] = []

    def start_batch(self, name: str, sockets: int, headers: Mapping[str, str]) -> list[Visit]:
        """The list grows until `stop`: each socket sends a page as soon as its last is answered."""
        pages, visits = _pages(Random(f"{self._settings.seed} {name}")), list[Visit]()

        async def keep_sending() -> None:
            for page in pages:
                if not await self._send(page, headers, visits, is_streamed=False):
                    await self.clock.sleep_until(self.clock.read() + _PAUSE_AFTER_FAILURE)

        self._sockets += (asyncio.create_task(keep_sending()) for _ in range(sockets))
        return visits

    async def ask_questions(self, headers: Mapping[str, str]) -> list[Visit]:
        """Each is sent at its time, whatever became of the others. Returns when all have ended."""
        questions, visits = _questions(Random(f"{self._settings.seed} people")), list[Visit]()
        async with asyncio.TaskGroup() as tasks:
            for time in self._settings.question_times:
                await self.clock.sleep_until(time)
                tasks.create_task(self._send(next(questions), headers, visits, is_streamed=True))
        return visits

    async def stop(self) -> None:
        self.clock.stop()  # aiohttp logs an error for an answer that ends while its server closes
        for task in self._sockets:
            task.cancel()
        for task in self._sockets:
            with suppress(asyncio.CancelledError):
                await task

    async def _send(
        self, ask: Ask, headers: Mapping[str, str], visits: list[Visit], *, is_streamed: bool
    ) -> bool:
        (visit,) = visits_of(ask)
        visits.append(visit)
        try:
            await self._client.send(body_of(ask.pieces, stream=is_streamed), visit, headers)
        except (BenchError, aiohttp.ClientError) as error:
            self.failures.append(str(error))
            visits.remove(visit)  # or it would seem to wait for ever
            return False
        return True


@asynccontextmanager
async def _traffic(
    setup: Setup, routers: int, kv_tokens: int, settings: SharingSettings
) -> AsyncIterator[_Traffic]:
    clock, visits = SlowStartClock(settings.speed), dict[str, Visit]()
    profile = EngineProfile(kv_tokens=kv_tokens)
    stand_ins = [GpuStandIn(clock, GpuEngine(clock, profile), visits) for _ in range(ENGINES)]
    async with AsyncExitStack() as stack:
        engines = [(await stack.enter_async_context(each)).url for each in stand_ins]
        urls = await stack.enter_async_context(
            setup.routers(routers, settings.workers, engines, settings.speed)
        )
        client = await stack.enter_async_context(GpuClient(urls, clock, visits, settings.seed))
        traffic = _Traffic(client, clock, settings)
        stack.push_async_callback(traffic.stop)
        yield traffic


def _pages(rng: Random) -> Iterator[Ask]:
    while True:
        yield from (page for (page,) in ocr(rng, _SMALL_DRAW).sessions)


def _questions(rng: Random) -> Iterator[Ask]:
    """A chat's first turn is an image and a short text."""
    while True:
        yield from (turns[0] for turns in chats(rng, _SMALL_DRAW).sessions)
