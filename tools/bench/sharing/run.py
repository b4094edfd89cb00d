"""Plays each case, and reports."""

import gc
import logging
import resource
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from itertools import product

import aiohttp
import uvloop

from limpet.router.workers.process import tune_process
from limpet.tools.reporting.tables import progress_bar

from ..contenders import BenchError
from .loads import LOADS
from .report import report
from .results import Run
from .settings import SharingSettings
from .setups import EQUAL_CLIENTS, FLOOD, WITH_QUESTIONS
from .stand_ins import KV_TOKENS_BY_CASE, play_equal_clients, play_questions
from .throughput import measure_throughput

# A request's socket to a router, a stand-in's end of the next one, and idle ones to other routers.
_FILES_PER_CLIENT, _OTHER_FILES = 3, 100


def run(settings: SharingSettings) -> None:
    if settings.json_file and not settings.json_file.parent.is_dir():
        raise BenchError(f"cannot write {settings.json_file}: no such folder")
    # In the throughput case, the router's own sockets are in this process too.
    _make_room_for_sockets(max(settings.clients, 3000 if "throughput" in settings.case else 0))
    runs: list[Run] = []
    try:
        if settings.has_real_engines:
            uvloop.run(_play_on_real_engines(settings, runs))
        else:
            _play_on_stand_ins(settings, runs)
    finally:  # a run that fails does not cost those before it
        if runs:
            report(runs, settings)


def _make_room_for_sockets(clients: int) -> None:
    tune_process()
    needed = _FILES_PER_CLIENT * clients + _OTHER_FILES
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed != resource.RLIM_INFINITY and allowed < needed:
        raise BenchError(
            f"{clients} clients need {needed} open files, and the limit is {allowed}: "
            "raise `ulimit -n`, or lower --clients"
        )


async def _play_on_real_engines(settings: SharingSettings, runs: list[Run]) -> None:
    from .real_engines import play_on_real_engines

    try:
        async for each in play_on_real_engines(settings):
            runs.append(each)
    except aiohttp.ClientError as error:
        raise BenchError(f"cannot talk to an engine ({type(error).__name__})") from None


def _play_on_stand_ins(settings: SharingSettings, runs: list[Run]) -> None:
    logging.getLogger("limpet.router").setLevel(logging.WARNING)  # of the routers in this process
    with progress_bar() as progress:
        for play in progress.track(list(_plays(settings)), description=""):
            gc.collect()
            gc.disable()  # a collection among so many sockets lasts seconds of the model's clock
            try:
                runs.append(play())
            finally:
                gc.enable()


def _plays(settings: SharingSettings) -> Iterator[Callable[[], Run]]:
    for routers, case in product(settings.routers, settings.case):
        if case in WITH_QUESTIONS:
            yield partial(_in_real_time, play_questions, WITH_QUESTIONS[case], routers, settings)
        elif case in KV_TOKENS_BY_CASE:
            for setup in (FLOOD, EQUAL_CLIENTS):
                yield partial(_in_real_time, play_equal_clients, case, setup, routers, settings)
    if "throughput" in settings.case:
        yield from (partial(measure_throughput, load, settings.seed) for load in LOADS)


def _in_real_time(play: Callable[..., Coroutine[None, None, Run]], *arguments: object) -> Run:
    return uvloop.run(play(*arguments))
