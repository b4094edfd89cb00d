"""The faults of the mix. Each does its harm, lets that last a while, and undoes it."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from random import Random

import aiohttp

from .cluster import Cluster, engines_of
from .connection import HEAD
from .engine import Condition
from .processes import EngineProcess, RouterProcess, peer_ports_of
from .questions import Habit, Questions
from .verdicts import Violation

FROZEN = "is frozen by SIGSTOP"
OPEN_FILES, BURST = 512, 1000
_SECONDS = (0.3, 2.0)  # the shortest and the longest fault
_BALANCER_LAG = 0.2  # for which new connections still go to a router that is stopping
_LONGEST_DRAIN, _LONGEST_RELOAD, _LONGEST_PAUSE = 30, 10, 0.3
_CLAIMS, _CLAIMED_BYTES = 12, 250 * 10**6
_COMES_TO_A_STOP = 0.1
_LONG_ANSWER = {"tokens": 2000, "padding": 4000}  # more than the kernel's buffers hold

Fault = Callable[[], Awaitable[None]]


@dataclass
class Faults:
    """One line of faults, which strike one at a time. Several lines run side by side."""

    cluster: Cluster
    questions: Questions
    random: Random

    def of_engines(self, engines: Sequence[EngineProcess]) -> dict[str, Fault]:
        sicknesses = (each for each in Condition if each is not Condition.WELL)
        return {
            **{f"an engine {each}": partial(self._sicken, engines, each) for each in sicknesses},
            f"an engine {FROZEN}": partial(self._freeze, engines),
            "an engine is killed and restarted": partial(self._kill, engines),
        }

    def of_routers(self) -> dict[str, Fault]:
        of_workers = {
            "a worker is killed": self._kill_worker,
            f"a worker {FROZEN}": self._freeze_worker,
        }
        return {
            **(of_workers if self.cluster.routers[0].workers else {}),
            "the config file drops an engine": self._edit_config,
            "the admin API adds and removes an engine": self._add_and_remove,
            "the admin API drains an engine": self._drain_engine,
            "a router is paused": self._pause,
            "a router's log is full and unread": self._block_log,
            "a router is drained by SIGTERM and replaced": self._replace_router,
        }

    def of_clients(self) -> dict[str, Fault]:
        return {
            f"{_CLAIMS} sockets send only headers that claim 250 MB": self._claim_room,
            f"{BURST:,} requests at once on {OPEN_FILES} open files": self._burst,
            "a client reads a long answer slowly": self._read_slowly,
        }

    async def strike(self, faults: Mapping[str, Fault], is_over: Callable[[], bool]) -> None:
        """Shuffles the faults and deals them all, again and again, but at least once."""
        tally, is_first_deal = self.cluster.tally, True
        while is_first_deal or not is_over():
            for name in self.random.sample(list(faults), len(faults)):
                if tally.has_seen_enough or (is_over() and not is_first_deal):
                    return
                tally.faults[name] += 1
                try:
                    await faults[name]()
                except (Violation, aiohttp.ClientError, TimeoutError) as error:
                    tally.violate(f"when {name}: {str(error) or 'it did not respond in time'}")
            is_first_deal = False

    async def _last(self) -> None:
        await asyncio.sleep(self.random.uniform(*_SECONDS))

    def _any_place(self) -> int:
        return self.random.randrange(len(self.cluster.routers))

    def _any_router(self) -> RouterProcess:
        return self.cluster.routers[self._any_place()]

    async def _sicken(self, engines: Sequence[EngineProcess], condition: Condition) -> None:
        engine = self.random.choice(engines)
        engine.become(condition)
        await self._last()
        engine.become(Condition.WELL)

    async def _freeze(self, engines: Sequence[EngineProcess]) -> None:
        engine = self.random.choice(engines)
        engine.signal(signal.SIGSTOP)
        await self._last()
        engine.signal(signal.SIGCONT)

    async def _kill(self, engines: Sequence[EngineProcess]) -> None:
        engine = self.random.choice(engines)
        await engine.kill()
        await self._last()
        await engine.start(self.cluster.arrivals)

    async def _edit_config(self) -> None:
        cluster = self.cluster
        cluster.configure(self.random.sample(cluster.engines, len(cluster.engines) - 1))
        await self._last()
        cluster.configure(cluster.engines)
        async with asyncio.timeout(_LONGEST_RELOAD):
            for router in cluster.routers:
                while not await self._has_every_engine(router):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def _has_every_engine(self, router: RouterProcess) -> bool:
        known = await engines_of(router)
        staying = {name for name, engine in known.items() if engine["state"] != "leaving"}
        return staying >= {engine.name for engine in self.cluster.engines}

    async def _add_and_remove(self) -> None:
        """Under a new name each time, as a pod has, so that whatever is kept by name piles up."""
        router, name = self._any_router(), f"guest-{self.random.getrandbits(32):x}"
        guest = {"url": self.random.choice(self.cluster.engines).url, "name": name}
        await router.call("POST", "/admin/engines", guest)
        await self._last()
        await router.call("DELETE", f"/admin/engines/{name}")

    async def _drain_engine(self) -> None:
        router, engine = self._any_router(), self.random.choice(self.cluster.engines)
        await router.call("POST", f"/admin/engines/{engine.name}/drain")
        await self._last()
        await router.call("POST", f"/admin/engines/{engine.name}/resume")

    async def _pause(self) -> None:
        """A sick engine may keep the fleet from ever being idle, and the pause from returning."""
        router = self._any_router()
        try:
            await asyncio.wait_for(router.call("POST", "/admin/pause"), _LONGEST_PAUSE)
        except TimeoutError:
            pass
        else:
            if busy := sum(each["in_flight"] for each in (await engines_of(router)).values()):
                raise Violation(f"{router.name} has {busy} requests on its engines")
        finally:
            await router.call("POST", "/admin/resume")

    async def _block_log(self) -> None:
        router = self._any_router()
        with router.log_unread():
            await router.call("POST", "/admin/resume")  # which only logs a line
            await self._last()

    async def _replace_router(self) -> None:
        """Never the first, so that a leak has the whole run to show in it."""
        routers = self.cluster.routers
        old, new = routers[-1], await self.cluster.start_router()
        old.target.is_stopping = True
        old.signal(signal.SIGTERM)
        await asyncio.sleep(_BALANCER_LAG)
        routers[-1] = new
        if status := await asyncio.wait_for(old.process.wait(), _LONGEST_DRAIN):
            raise Violation(f"{old.name} exited with {status}")

    async def _freeze_worker(self) -> None:
        os.kill(worker := self.random.choice(self._any_router().workers), signal.SIGSTOP)
        try:
            await self._last()
        finally:
            os.kill(worker, signal.SIGCONT)

    async def _kill_worker(self) -> None:
        """It is stopped first, to learn which connections are its own. No other may break."""
        router = self._any_router()
        worker, count = self.random.choice(router.workers), len(router.workers)
        os.kill(worker, signal.SIGSTOP)
        try:
            await asyncio.sleep(_COMES_TO_A_STOP)
            ports = peer_ports_of(worker)
            for connection in router.target.connections:
                connection.is_doomed |= connection.port in ports
            router.target.losses += 1
        finally:
            os.kill(worker, signal.SIGKILL)
        async with asyncio.timeout(_LONGEST_DRAIN):
            while worker in router.workers or await _serving_workers(router) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    async def _claim_room(self) -> None:
        target = self._any_router().target
        with ExitStack() as sockets:
            with suppress(ConnectionError):  # the router may be stopping
                for _ in range(_CLAIMS):
                    _, writer = await asyncio.open_connection("127.0.0.1", target.port)
                    sockets.enter_context(closing(writer))
                    writer.write(HEAD % (-1, b"normal", _CLAIMED_BYTES))
                    target.sent += 1
            await self._last()

    async def _burst(self) -> None:
        place = self._any_place()
        async with asyncio.TaskGroup() as burst:
            for _ in range(BURST):
                burst.create_task(self.cluster.client(place).ask_once(self.questions.patient()))

    async def _read_slowly(self) -> None:
        question = self.questions.scripted(is_streamed=True, **_LONG_ANSWER)
        question.habit = Habit.READS_SLOWLY
        await self.cluster.client(self._any_place()).ask_once(question)


async def _serving_workers(router: RouterProcess) -> int:
    return (await router.call("GET", "/metrics")).count('process_open_fds{process="worker-')
