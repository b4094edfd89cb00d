"""Plays questions beside a batch on real engines, with real pages and in real time."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import product

from ..chat_client import TimedAnswer, chat_client
from ..contenders import BenchError
from ..fleet.engines import engines_for
from ..fleet.settings import FleetBenchSettings
from ..pages import new_page_url, question
from .apart import play_apart
from .results import QuestionsRun, Run
from .settings import SharingSettings
from .setups import WITH_QUESTIONS, Setup

_PAGE_TOKENS, _QUESTION_TOKENS = 64, 16
_WARM_UP_REQUESTS = 2
_PAUSE_AFTER_FAILURE = 1


async def play_on_real_engines(settings: SharingSettings) -> AsyncIterator[Run]:
    fleet = FleetBenchSettings.model_construct(engine=settings.engine, up=settings.up or "")
    async with engines_for(fleet) as engines:
        model = await engines.model()
        await asyncio.gather(*(_warm_up(url, model) for url in engines.urls))
        for routers, case in product(settings.routers, settings.case):
            if case == "apart":
                yield await play_apart(engines.urls[0], model)
                continue
            setup = WITH_QUESTIONS[case]
            async with setup.routers(routers, settings.workers, engines.urls) as urls:
                run = await _Traffic(urls, model, settings).play(setup)
            yield run


async def _warm_up(url: str, model: str) -> None:
    async with chat_client(url, model=model) as client:
        for _ in range(_WARM_UP_REQUESTS):
            await client.ask([await _new_page()], question(0), _QUESTION_TOKENS)


async def _new_page() -> str:
    return await asyncio.to_thread(new_page_url)


class _Traffic:
    """The clients of one run. It ends with every request answered, and so with idle engines."""

    def __init__(self, routers: Sequence[str], model: str, settings: SharingSettings) -> None:
        self._routers = routers
        self._model = model
        self._settings = settings
        self._pages: list[TimedAnswer] = []
        self._questions: list[TimedAnswer] = []
        self._failures: list[str] = []
        self._is_over = False

    async def play(self, setup: Setup) -> QuestionsRun:
        first_pages = [await _new_page() for _ in range(self._settings.clients)]
        start = time.perf_counter()
        async with asyncio.TaskGroup() as sockets:
            for page in first_pages:
                sockets.create_task(self._keep_sending(page, setup.batch_headers))
            async with asyncio.TaskGroup() as people:
                people.create_task(asyncio.sleep(self._settings.seconds))
                for number, moment in enumerate(self._settings.question_times):
                    people.create_task(self._ask(number, moment, setup.other_headers))
            self._is_over = True
        # Answers come in clumps, so with so few of them a window would catch more or less by luck.
        seconds = time.perf_counter() - start
        questions = sorted(self._questions, key=lambda answer: answer.sent_at)
        return QuestionsRun(
            case=setup.name,
            routers=len(self._routers),
            failures=self._failures,
            first_tokens=[answer.seconds_to_first_token for answer in questions],
            batch_rate=len(self._pages) / seconds,
        )

    async def _keep_sending(self, page: str, headers: Mapping[str, str]) -> None:
        while not self._is_over:
            if answer := await self._send(page, "Transcribe this page.", _PAGE_TOKENS, headers):
                self._pages.append(answer)
            else:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            page = await _new_page()

    async def _ask(self, number: int, moment: float, headers: Mapping[str, str]) -> None:
        await asyncio.sleep(moment)
        page = await _new_page()
        if answer := await self._send(page, question(number), _QUESTION_TOKENS, headers):
            self._questions.append(answer)

    async def _send(
        self, page: str, text: str, tokens: int, headers: Mapping[str, str]
    ) -> TimedAnswer | None:
        router = random.choice(self._routers)
        try:
            async with chat_client(router, headers, model=self._model, ignore_eos=True) as client:
                return await client.ask([page], text, tokens)
        except BenchError as error:
            self._failures.append(str(error))
            return None
