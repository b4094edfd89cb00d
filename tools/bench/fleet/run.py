"""Gives each contender the same requests in turn, from cold, and reports."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import get_args

import aiohttp
import uvloop

from limpet.router.telemetry.cache_stats import hit_rate
from limpet.tools.reporting.statistics import percentile
from limpet.tools.reporting.tables import progress_bar

from ..chat_client import TimedAnswer, chat_client
from ..contenders import BenchError, RunningRouter, is_installed, running
from .batch_commands import Outcome, run_limpet_batch, run_vllm_batch
from .engines import Engines, data_parallel_server, engines_for, key_header
from .prediction import Predictor, calibrate_on_one
from .report import check_can_report, report, report_latest
from .results import Result
from .settings import (
    AGENT_CASES,
    BATCH,
    CLIP_CASES,
    PLAIN,
    SEND_WHOLE,
    VLLM_DP,
    VLLM_RUN_BATCH,
    Case,
    Contender,
    FleetBenchSettings,
)
from .traffic import SHORT_ANSWER, Files, Request, draw_traffic, send, user_turn
from .vllm_dp import Launch, as_one_server

_OPTIONS = {"ignore_eos": True, "logprobs": True}
_WARM_UP_BURST = 6
_WARM_UP_CLIP_SECONDS = 2
# A file of requests cannot say that some go at once, or that one waits for another.
_NOT_JOBS = ("copies", *AGENT_CASES)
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
        if comparison.predictor:
            comparison.predictor.report(comparison.results)


class _Comparison:
    """Every case for every contender. It keeps the results so far if a run fails."""

    def __init__(self, settings: FleetBenchSettings) -> None:
        self.fleet = ""
        self.results: list[Result] = []
        self.predictor: Predictor | None = None
        self._settings = settings
        self._contenders = _choose_contenders(settings)

    async def run(self) -> None:
        routers = [name for name in self._contenders if name not in _VLLMS_OWN]
        async with engines_for(self._settings) as engines:
            self.fleet = f"{(model := await engines.model())} on {len(engines.urls)} engines"
            launches = engines.launches() if routers != self._contenders else []
            if self._settings.predict:
                await _warm_up(engines, [], self._settings)
                options = {"model": model, **_OPTIONS}
                self.predictor = await calibrate_on_one(engines, self._settings, options)
                for case in self._settings.case:
                    self.predictor.predict(case, self._settings)
            if routers:
                await self._run_cases(routers, engines)
        if VLLM_DP in self._contenders:  # only now, since the machine may not hold both fleets
            async with data_parallel_server(launches, self._settings) as ranks:
                await self._run_cases([VLLM_DP], ranks)
        if VLLM_RUN_BATCH in self._contenders:
            await self._run_vllm_batch(as_one_server(launches), model)

    async def _run_vllm_batch(self, server: Launch, model: str) -> None:
        for case in self._settings.case:
            if case in _NOT_JOBS:
                continue
            files = Files(self._settings.seed, tag=case)
            traffic = draw_traffic(case, self._settings.for_case(case), files)
            job = await run_vllm_batch(server, traffic, {"model": model, **_OPTIONS})
            self._keep(
                Result(
                    case=case,
                    contender=VLLM_RUN_BATCH,
                    file_seed=files.seed,
                    requests=len(job.answers),
                    image_hit_rate=None,
                    prefix_hit_rate=None,
                    requests_per_second=len(job.answers) / job.seconds,
                    answers=job.answers,
                    first_logprobs=job.first_logprobs,
                )
            )

    async def _run_cases(self, contenders: Sequence[str], engines: Engines) -> None:
        await _warm_up(engines, contenders, self._settings)
        with progress_bar() as progress:
            for case in self._settings.case:
                for name in contenders:
                    if name == BATCH and case in _NOT_JOBS:
                        continue
                    files = await _cold_files(engines, case, self._settings.seed)
                    show = partial(progress.update, progress.add_task(f"{case}, {name}"))
                    settings = self._settings.for_case(case)
                    self._keep(await _measure(case, name, files, engines, settings, show))

    def _keep(self, result: Result) -> None:
        self.results.append(result)
        report_latest(self.fleet, self.results, self._settings)


async def _cold_files(engines: Engines, case: Case, seed: int) -> Files:
    """Returns files that no cache of these engines holds.

    Where caches can be reset, every contender gets the very same bytes. Each case still has its own
    tag, since a reset of `vllm serve -dp` reaches the processor cache of only one API process.
    """
    if await engines.reset_caches():
        return Files(seed, tag=case)
    if await engines.cache_by_bytes():
        return Files(seed, tag=secrets.token_hex(8))
    return Files(secrets.randbits(32), tag=case)


def _choose_contenders(settings: FleetBenchSettings) -> Sequence[str]:
    if (names := [n for n in settings.contender if n in _VLLMS_OWN]) and not settings.starts_vllm:
        remedy = "it cannot be used with --engine" if settings.engine else "put that in --up"
        raise BenchError(
            f"{names[0]} takes the flags and cores of a `limpet up --backend vllm` "
            f"that the benchmark starts: {remedy}"
        )
    has_job = "by-question" in settings.case or "clips" in settings.case
    can_run = {
        SEND_WHOLE: any(case in (*CLIP_CASES, *AGENT_CASES) for case in settings.case),
        PLAIN: settings.predict,
        BATCH: has_job,
        VLLM_DP: settings.starts_vllm,
        VLLM_RUN_BATCH: settings.starts_vllm and has_job,
    }
    return settings.contender or [
        name for name in get_args(Contender) if can_run.get(name, is_installed(name))
    ]


@asynccontextmanager
async def _router_of(contender: str, engines: Engines) -> AsyncIterator[RunningRouter | None]:
    """Yields None for vllm-dp, which needs no router."""
    if contender == VLLM_DP:
        yield None
        return
    program = {BATCH: "sticky", SEND_WHOLE: "sticky", PLAIN: "least-loaded"}.get(
        contender, contender
    )
    flags = ["--send-whole"] if contender in (SEND_WHOLE, PLAIN) else []
    async with running(program, engines.urls, flags=flags) as router:
        yield router


async def _warm_up(
    engines: Engines, contenders: Sequence[str], settings: FleetBenchSettings
) -> None:
    """Keeps each engine's slow first requests out of the timing, and finds a broken contender."""
    options = {"model": await engines.model(), **_OPTIONS}
    files = Files(settings.seed, tag="warm-up")
    requests: list[Request] = [[user_turn(files.page(-1), "Hello")]]
    if any(case in CLIP_CASES for case in settings.case):
        requests.append([user_turn(files.clip(-1, _WARM_UP_CLIP_SECONDS), "Hello")])

    async def ask(url: str, headers: Mapping[str, str], bursts: Sequence[int]) -> None:
        async with chat_client(url, {**key_header(settings), **headers}, **options) as client:
            for size in bursts:
                await asyncio.gather(*(client.chat(each, SHORT_ANSWER) for each in requests * size))

    # A client cannot choose among a server's API processes, but a burst spreads over them.
    bursts = (1, _WARM_UP_BURST, _WARM_UP_BURST)
    await asyncio.gather(*(ask(url, headers, bursts) for url, headers in engines.each_engine()))
    for contender in contenders:
        async with _router_of(contender, engines) as router:
            await ask(router.url if router else engines.urls[0], {}, [1])


async def _measure(
    case: Case,
    contender: str,
    files: Files,
    engines: Engines,
    settings: FleetBenchSettings,
    show_progress: Callable[..., None],
) -> Result:
    traffic = draw_traffic(case, settings, files)
    total = len(traffic.first_pass) + len(traffic.timed_requests)
    on_answer = partial(show_progress, total=total, advance=1)
    options = {"model": await engines.model(), **_OPTIONS}
    answers: list[TimedAnswer] = []
    async with AsyncExitStack() as stack:
        router = await stack.enter_async_context(_router_of(contender, engines))
        url = router.url if router else engines.urls[0]
        client = await stack.enter_async_context(chat_client(url, key_header(settings), **options))
        cold = await engines.counts()
        await send(client, traffic.first_pass, SHORT_ANSWER, settings.clients, on_answer)
        warm = await engines.counts()
        if traffic.first_pass and (warm - cold)["mm_hits"]:
            raise BenchError("the first pass had cache hits: are others using these engines?")

        before = await engines.work_done()
        router_cpu_before = router.cpu_seconds() if router else 0
        api_cpu_before = engines.api_server_cpu_seconds()
        if contender == BATCH:
            key = settings.engine_api_key and settings.engine_api_key.get_secret_value()
            job = await run_limpet_batch(url, key or None, traffic, options)
        else:
            tokens = traffic.answer_tokens
            answers = await send(client, traffic.timed, tokens, settings.clients, on_answer)
            job = _outcome_of(answers, tokens)
        api_cpu = engines.api_server_cpu_seconds() - api_cpu_before
        router_cpu = router.cpu_seconds() - router_cpu_before if router else None
        counts = await engines.counts() - warm
        after = await engines.work_done()

    waits = [answer.seconds_to_first_token for answer in answers]
    p50, p90, p99 = (percentile(waits, each) if waits else None for each in (50, 90, 99))
    return Result(
        case=case,
        contender=contender,
        file_seed=files.seed,
        requests=len(job.answers),
        image_hit_rate=hit_rate(counts, "mm"),
        prefix_hit_rate=hit_rate(counts, "prefix"),
        requests_per_second=len(job.answers) / job.seconds,
        p50_first_token_seconds=p50,
        p90_first_token_seconds=p90,
        p99_first_token_seconds=p99,
        cached_prompt_share=after.cached_share_since(before, job.prompt_tokens),
        engine_shares=after.request_shares_since(before),
        api_server_cpu_seconds=api_cpu if engines.api_servers else None,
        router_cpu_seconds=router_cpu,
        kv_demand=await _kv_demand(case, answers, engines, settings),
        answers=job.answers,
        first_logprobs=job.first_logprobs,
    )


def _outcome_of(answers: Sequence[TimedAnswer], answer_tokens: int) -> Outcome:
    if any(answer.completion_tokens != answer_tokens for answer in answers):
        raise BenchError("an answer ended early, so the engines must be ignoring `ignore_eos`")
    return Outcome(
        seconds=max(each.ended_at for each in answers) - min(each.sent_at for each in answers),
        answers=[answer.text for answer in answers],
        first_logprobs=[answer.first_logprob for answer in answers],
        prompt_tokens=sum(answer.prompt_tokens for answer in answers),
    )


async def _kv_demand(
    case: Case, answers: Sequence[TimedAnswer], engines: Engines, settings: FleetBenchSettings
) -> float | None:
    """How many times over the open agents fill the KV caches, once their histories are longest."""
    if case not in AGENT_CASES or engines.ranks > 1:
        return None
    capacity = await engines.kv_tokens()
    if capacity is None:
        return None
    open_agents = min(settings.clients, settings.agents)
    demand = open_agents * max(answer.prompt_tokens for answer in answers) / capacity
    if case == "many-agents" and demand <= 1:
        raise BenchError(
            f"the agents of many-agents fill only {demand:.0%} of the KV caches: "
            "raise --clients and --agents, or give the engines smaller caches"
        )
    return demand
