"""The run itself: a calm start, the load under every fault, a calm end, and rest."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from random import Random

import aiohttp

from ..contenders import sped_up
from .cluster import ROUTE, Cluster
from .connection import SLOW_FOR
from .faults import OPEN_FILES, Faults
from .processes import RouterProcess
from .questions import Questions
from .rest import metrics_of, unrest
from .settings import ChaosSettings
from .tally import Tally
from .verdicts import ANSWERED

_ENGINES, _ROUTERS = 6, 2
_FLAGS = (
    *sped_up(20),  # so that a router meets a fault of a second as it would one of 20
    f"--client-timeout={SLOW_FOR * 2 / 3}",  # which a slow reader outlasts
    "--max-buffered-mb=16",  # so that large images wait for room
)
_CALM_REQUESTS, _CALM_CLIENTS = 400, 16
_LEAST_ANSWERED = 0.8  # or a router that refused everything, clearly, would pass
_WATCH_INTERVAL, _REST_WITHIN = 0.5, 15


@dataclass
class Watched:
    """What was read from the router that lasts the whole run."""

    memory: list[int] = field(default_factory=list)  # twice a second, from start to rest
    files_at_start: int = 0
    files_at_rest: int = 0
    slowest_health: float = 0
    files_not_sent: int = 0
    name_misses: int = 0


class Mix:
    """Runs once, and leaves what it saw in `tally` and `watched`."""

    def __init__(self, settings: ChaosSettings, route: Sequence[str] = ROUTE) -> None:
        self.tally, self.watched = Tally(), Watched()
        self.questions = Questions(settings.seed)
        self._settings = settings
        command = ["prlimit", f"--nofile={OPEN_FILES}", *route, *_FLAGS]
        command.append(f"--workers={settings.workers}")
        self.cluster = Cluster(self.tally, engines=_ENGINES, routers=_ROUTERS, command=command)

    async def run(self) -> None:
        async with self.cluster:
            self.watched.memory.append(self.cluster.routers[0].memory_at_start)
            await self.serve_calmly()
            await self._serve_under_faults()
            if not self.tally.has_seen_enough:
                await self.serve_calmly()
                await self.come_to_rest()

    async def serve_calmly(self) -> None:
        """With no fault, every request must reach one engine, once, and get its answer."""

        async def ask_in_turn(place: int) -> None:
            with closing(self.cluster.client(place)) as client:
                while self.questions.count < last and not self.tally.has_seen_enough:
                    question = self.questions.patient()
                    outcome, number = await client.ask(question), question.script.number
                    if (outcome, times := self.cluster.arrivals.of(number)) != (ANSWERED, 1):
                        self.tally.violate(
                            f"with no fault, request {number} reached engines {times} times "
                            f"and ended in: {outcome}"
                        )

        last = self.questions.count + _CALM_REQUESTS
        await asyncio.gather(*(ask_in_turn(each % _ROUTERS) for each in range(_CALM_CLIENTS)))

    async def come_to_rest(self, timeout: float = _REST_WITHIN) -> None:
        routers, watched = self.cluster.routers, self.watched
        engines = [engine.name for engine in self.cluster.engines]
        for router in routers:
            try:
                amiss = await unrest(router, engines, timeout)
            except (aiohttp.ClientError, OSError) as error:
                self.tally.violate(f"{router.name} cannot be read at rest: {error}")
                return
            for each in amiss:
                self.tally.violate(f"{router.name} is not at rest: {each}")
        watched.memory.append(routers[0].memory())
        watched.files_at_start = routers[0].files_at_start
        watched.files_at_rest = routers[0].open_files()
        await self._count_names()

    async def _count_names(self) -> None:
        """Right answers say nothing about names unless some were used, and some of those missed."""
        metrics = await metrics_of(self.cluster.routers[0])
        self.watched.files_not_sent = int(metrics.get("limpet_files_not_sent_total", 0))
        self.watched.name_misses = int(metrics.get("limpet_name_misses_total", 0))
        if not self.watched.files_not_sent:
            self.tally.violate("no file had gone by its name alone")
        if not self.watched.name_misses:
            self.tally.violate("no name had missed")

    async def _serve_under_faults(self) -> None:
        settings, tally = self._settings, self.tally

        def is_over() -> bool:
            return self.questions.count >= settings.requests or tally.seconds > settings.max_seconds

        def line(name: str) -> Faults:
            return Faults(self.cluster, self.questions, Random(f"{settings.seed} {name}"))

        # Two lines share the engines, so that two are sick at once and the others stay well.
        engines, half = self.cluster.engines, _ENGINES // 2
        first, second, routers, clients = map(line, ("first", "second", "routers", "clients"))
        async with asyncio.TaskGroup() as tasks:
            lines = [
                tasks.create_task(first.strike(first.of_engines(engines[:half]), is_over)),
                tasks.create_task(second.strike(second.of_engines(engines[half:]), is_over)),
                tasks.create_task(routers.strike(routers.of_routers(), is_over)),
                tasks.create_task(clients.strike(clients.of_clients(), is_over)),
            ]
            striking = tasks.create_task(asyncio.wait(lines))
            for number in range(settings.clients):
                tasks.create_task(self._ask_until(striking.done, number % _ROUTERS))
            for place in range(_ROUTERS):
                tasks.create_task(self._watch_until(striking.done, place))
        if (share := tally.outcomes[ANSWERED] / tally.outcomes.total()) < _LEAST_ANSWERED:
            tally.violate(f"only {share:.0%} of the requests had got their answers")

    async def _ask_until(self, is_over: Callable[[], bool], place: int) -> None:
        with closing(self.cluster.client(place)) as client:
            while not (is_over() or self.tally.has_seen_enough):
                await client.ask(self.questions.mixed())

    async def _watch_until(self, is_over: Callable[[], bool], place: int) -> None:
        while not is_over():
            await self.probe(self.cluster.routers[place])
            if place == 0:
                self.watched.memory.append(self.cluster.routers[0].memory())
            await asyncio.sleep(_WATCH_INTERVAL)

    async def probe(self, router: RouterProcess) -> None:
        """On a new connection, as Kubernetes does."""
        asked = self.tally.seconds
        losses = router.target.losses
        try:
            await router.call("GET", "/health")
        except (aiohttp.ClientError, TimeoutError) as error:
            if not router.target.is_stopping and router.target.losses == losses:
                self.tally.violate(f"{router.name} failed its /health: {str(error) or 'no answer'}")
        self.watched.slowest_health = max(self.watched.slowest_health, self.tally.seconds - asked)
