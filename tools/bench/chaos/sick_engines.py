"""What each sickness costs users: alone, on one engine of four, with the router's defaults."""

import asyncio
import signal
import time
from dataclasses import dataclass
from random import Random

from ..contenders import sped_up
from .cluster import ROUTE, Cluster, engines_of
from .engine import Condition
from .faults import FROZEN
from .questions import Questions
from .tally import Tally
from .verdicts import ANSWERED

_ENGINES = 4
_WELL_FOR, _SICK_FOR, _LAST_ANSWERS = 3, 40, 3  # seconds
_WATCH_INTERVAL = 0.25


@dataclass(frozen=True)
class Case:
    """A sickness, and the steady load that meets it. Times are in seconds."""

    sickness: str
    counted_from: float = 0
    per_second: float = 40
    timeout: float = 55
    is_streamed: bool = True
    writes: int = 3
    pause: float = 0.1


CASES = (
    Case(Condition.HANGS, counted_from=15, timeout=2),
    Case(FROZEN, is_streamed=False, pause=0.3),  # since a stream that has begun cannot move
    Case(Condition.CUTS, counted_from=6),
    Case(Condition.NOT_FOUND, counted_from=6),
    # No stream ends within the run, so only its tokens can show that the engine is well.
    Case(Condition.SLOW_PROBES, per_second=5, writes=100, pause=0.5),
)


@dataclass(frozen=True)
class Finding:
    """What came of a case. Times are seconds since the engine fell sick."""

    sickness: str
    counted_from: float
    requests: int  # sent since `counted_from`
    failed: int
    unfinished: int  # at the run's end
    longest_wait: float  # of any request that was answered
    states: dict[str, float]  # when the router first gave the engine each


async def measure(case: Case, seed: int, tally: Tally, speed: float = 1) -> Finding:
    """With `speed`, all times shrink, the router's among them."""
    command = [*ROUTE, *sped_up(speed)]
    questions, random = Questions(seed), Random(seed)
    outcomes: list[str | None] = []
    waits, states = [0.0], dict[str, float]()

    def now() -> float:
        return (time.monotonic() - began) * speed - _WELL_FOR

    async def ask() -> None:
        question = questions.scripted(
            is_streamed=case.is_streamed,
            timeout=case.timeout / speed,
            tokens=3 * case.writes,
            writes=case.writes,
            pause_ms=round(1000 * case.pause / speed),
        )
        sent, outcome = now(), None
        try:
            if (outcome := await cluster.client(0).ask_once(question)) == ANSWERED:
                waits.append(now() - sent)
        finally:
            if sent >= case.counted_from:
                outcomes.append(outcome)

    async def sicken() -> None:
        await asyncio.sleep(_WELL_FOR / speed)
        engine = cluster.engines[0]
        if case.sickness == FROZEN:
            engine.signal(signal.SIGSTOP)
        else:
            engine.become(Condition(case.sickness))
        while True:
            states.setdefault((await engines_of(cluster.routers[0]))[engine.name]["state"], now())
            await asyncio.sleep(_WATCH_INTERVAL / speed)

    async with (
        Cluster(tally, engines=_ENGINES, routers=1, command=command) as cluster,
        asyncio.TaskGroup() as group,
    ):
        began, due = time.monotonic(), -float(_WELL_FOR)
        tasks = [group.create_task(sicken())]
        while (due := due + random.expovariate(case.per_second)) < _SICK_FOR:
            await asyncio.sleep((due - now()) / speed)
            tasks.append(group.create_task(ask()))
        await asyncio.sleep(_LAST_ANSWERS / speed)
        for task in tasks:
            task.cancel()
    failed = sum(outcome not in (ANSWERED, None) for outcome in outcomes)
    return Finding(
        case.sickness,
        case.counted_from,
        len(outcomes),
        failed,
        outcomes.count(None),
        max(waits),
        states,
    )
