"""Gives each contender the same requests in turn, from cold, and reports."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import get_args

import aiohttp
import uvloop

from limpet.router.telemetry.cache_stats import hit_rate
from limpet.tools.reporting.statistics import percentile
from limpet.tools.reporting.tables import progress_bar

from ..chat_client import ChatClient, chat_client
from ..contenders import BenchError, is_installed, running
from ..pages import page_url
from .batch_commands import Outcome, run_limpet_batch, run_vllm_batch
from .engines import Engines, data_parallel_server, engines_for, key_header
from .report import check_can_report, report, report_latest
from .results import Result
from .settings import BATCH, VLLM_DP, VLLM_RUN_BATCH, Case, Contender, FleetBenchSettings
from .traffic import SHORT_ANSWER, Traffic, draw_traffic, send
from .vllm_dp import Launch, as_one_server

_PAGES_PER_SEED = 10**6
_PAGES_PER_CASE = 10**5
_WARM_UP_BURST = 6
_VLLMS_OWN = (VLLM_DP, VLLM_RUN_BATCH)  # which start engines of their own


def run(settings: FleetBenchSettings) -> None:
    check_can_report(settings)
    comparison = _Comparison(settings)
    try:
        uvloop.run(comparison.run())
    except aiohttp.ClientError as error:
        raise BenchError(f"cannot talk to an engine ({type(error).__name__})") from None
    finally:
        if comparison.results:
            report(comparison.fleet, comparison.results, settings)


class _Comparison:
    """Every case for every contender. It keeps the results so far if a run fails."""

    def __init__(self, settings: FleetBenchSettings) -> None:
        self.fleet = ""
        self.results: list[Result] = []
        self._settings = settings
        self._contenders = _choose_contenders(settings)

    async def run(self) -> None:
        routers = [name for name in self._contenders if name not in _VLLMS_OWN]
        async with engines_for(self._settings) as engines:
            self.fleet = f"{(model := await engines.model())} on {len(engines.urls)} engines"
            launches = engines.launches() if routers != self._contenders else []
            if routers:
                await self._run_cases(routers, engines)
        if VLLM_DP in self._contenders:  # only now, since the machine may not hold both fleets
            async with data_parallel_server(launches, self._settings) as ranks:
                await self._run_cases([VLLM_DP], ranks)
        if VLLM_RUN_BATCH in self._contenders:
            await self._run_vllm_batch(as_one_server(launches), model)

    async def _run_vllm_batch(self, server: Launch, model: str) -> None:
        for position, case in enumerate(self._settings.case):
            first_page = self._first_page(position)
            traffic = draw_traffic(case, self._settings.for_case(case), first_page)
            job = await run_vllm_batch(server, traffic, {"model": model, "ignore_eos": True})
            rate, count = len(job.answers) / job.seconds, len(job.answers)
            result = Result(case, VLLM_RUN_BATCH, count, None, None, rate)
            self.results.append(replace(result, first_page=first_page, answers=job.answers))
            report_latest(self.fleet, self.results, self._settings)

    async def _run_cases(self, contenders: Sequence[str], engines: Engines) -> None:
        await _warm_up(engines, contenders, self._settings)
        with progress_bar() as progress:
            for position, case in enumerate(self._settings.case):
                for name in contenders:
                    first_page = await self._cold_pages(engines, position)
                    show = partial(progress.update, progress.add_task(f"{case}, {name}"))
                    settings = self._settings.for_case(case)
                    result = await _measure(case, name, first_page, engines, settings, show)
                    self.results.append(result)
                    report_latest(self.fleet, self.results, self._settings)

    async def _cold_pages(self, engines: Engines, position: int) -> int:
        """The first of a run of pages that no cache of these engines holds."""
        if not await engines.reset_caches():
            if VLLM_DP in self._contenders:
                raise BenchError("vLLM did not reset its caches, so the runs would not be alike")
            return secrets.randbits(32) * _PAGES_PER_SEED
        return self._first_page(position)

    def _first_page(self, position: int) -> int:
        # A reset of `vllm serve -dp` reaches every rank, but the processor cache of only one API
        # process. So beside it, each case has pages of its own.
        offset = position * _PAGES_PER_CASE if VLLM_DP in self._contenders else 0
        return self._settings.seed * _PAGES_PER_SEED + offset


def _choose_contenders(settings: FleetBenchSettings) -> Sequence[str]:
    if (names := [n for n in settings.contender if n in _VLLMS_OWN]) and not settings.starts_vllm:
        remedy = "it cannot be used with --engine" if settings.engine else "put that in --up"
        raise BenchError(
            f"{names[0]} takes the flags and cores of a `limpet up --backend vllm` "
            f"that the benchmark starts: {remedy}"
        )
    has_job = "by-question" in settings.case
    can_run = {
        BATCH: has_job,
        VLLM_DP: settings.starts_vllm,
        VLLM_RUN_BATCH: settings.starts_vllm and has_job,
    }
    return settings.contender or [
        name for name in get_args(Contender) if can_run.get(name, is_installed(name))
    ]


@asynccontextmanager
async def _address_of(contender: str, engines: Engines) -> AsyncIterator[str]:
    if contender == VLLM_DP:
        yield engines.urls[0]
    else:
        async with running("sticky" if contender == BATCH else contender, engines.urls) as router:
            yield router.url


async def _warm_up(
    engines: Engines, contenders: Sequence[str], settings: FleetBenchSettings
) -> None:
    """Keeps each engine's slow first requests out of the timing, and finds a broken contender."""
    options, page = {"model": await engines.model(), "ignore_eos": True}, page_url(-1)

    async def ask(url: str, headers: Mapping[str, str], bursts: Sequence[int]) -> None:
        async with chat_client(url, {**key_header(settings), **headers}, **options) as client:
            for size in bursts:
                await asyncio.gather(
                    *(client.ask([page], "Hello", SHORT_ANSWER) for _ in range(size))
                )

    # A client cannot choose among a server's API processes, but a burst spreads over them.
    bursts = (1, _WARM_UP_BURST, _WARM_UP_BURST)
    await asyncio.gather(*(ask(url, headers, bursts) for url, headers in engines.each_engine()))
    for contender in contenders:
        async with _address_of(contender, engines) as url:
            await ask(url, {}, [1])


async def _measure(
    case: Case,
    contender: str,
    first_page: int,
    engines: Engines,
    settings: FleetBenchSettings,
    show_progress: Callable[..., None],
) -> Result:
    traffic = draw_traffic(case, settings, first_page)
    on_answer = partial(
        show_progress, total=len(traffic.first_pass) + len(traffic.timed), advance=1
    )
    options = {"model": await engines.model(), "ignore_eos": True}
    async with (
        _address_of(contender, engines) as url,
        chat_client(url, key_header(settings), **options) as client,
    ):
        cold = await engines.counts()
        await send(client, traffic.first_pass, SHORT_ANSWER, settings.clients, on_answer)
        warm, before = await engines.counts(), await engines.work_done()
        if traffic.first_pass and (warm - cold)["mm_hits"]:
            raise BenchError("the first pass had cache hits: are others using these engines?")
        if contender == BATCH:
            key = settings.engine_api_key and settings.engine_api_key.get_secret_value()
            job, waits = await run_limpet_batch(url, key or None, traffic, options), list[float]()
        else:
            job, waits = await _send_in_order(client, traffic, settings.clients, on_answer)
        counts, after = await engines.counts() - warm, await engines.work_done()

    p50, p90, p99 = (percentile(waits, each) if waits else None for each in (50, 90, 99))
    return Result(
        case=case,
        contender=contender,
        requests=len(job.answers),
        image_hit_rate=hit_rate(counts, "mm"),
        prefix_hit_rate=hit_rate(counts, "prefix"),
        requests_per_second=len(job.answers) / job.seconds,
        p50_first_token_seconds=p50,
        p90_first_token_seconds=p90,
        p99_first_token_seconds=p99,
        cached_prompt_share=after.cached_share_since(before, job.prompt_tokens),
        engine_shares=after.request_shares_since(before),
        first_page=first_page,
        answers=job.answers,
    )


async def _send_in_order(
    client: ChatClient, traffic: Traffic, clients: int, on_answer: Callable[[], None]
) -> tuple[Outcome, list[float]]:
    """Also returns each wait for a first token."""
    answers = await send(client, traffic.timed, traffic.answer_tokens, clients, on_answer)
    if any(answer.completion_tokens != traffic.answer_tokens for answer in answers):
        raise BenchError("an answer ended early, so the engines must be ignoring `ignore_eos`")
    seconds = max(each.ended_at for each in answers) - min(each.sent_at for each in answers)
    prompt_tokens = sum(answer.prompt_tokens for answer in answers)
    job = Outcome(seconds, [answer.text for answer in answers], prompt_tokens)
    return job, [answer.seconds_to_first_token for answer in answers]
