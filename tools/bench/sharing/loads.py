"""Loads on which a queue that goes by the engines' gauges could cost throughput."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf
from random import Random
from typing import NamedTuple

from limpet.router.media.hints import RoutingHints
from limpet.router.placement.policy import Gauges
from limpet.tools.simulator.clock import Clock
from limpet.tools.simulator.engine import EngineModel, Job
from limpet.tools.simulator.gpu_engine import GpuEngine
from limpet.tools.simulator.image_engine import ImageEngine
from limpet.tools.simulator.seat_engine import SECONDS_PER_TOKEN, SeatEngine
from limpet.tools.simulator.traffic import Request

from ..placement.prompts import Piece, body_of, parts_of
from ..placement.settings import PlacementSettings
from ..placement.simulation import burst_of
from ..placement.workload import draw_sessions
from ..placement.workloads import SYSTEM, log_normal, mixed, new_image, new_text

_SEATS, _SECONDS = 128, 5


class Volley(NamedTuple):
    """Requests that a client sends at once, with their bodies. It awaits them all, and pauses."""

    asks: Sequence[tuple[bytes, Request]]
    pause: float = 0


class Work(NamedTuple):
    """A fleet's size, and sessions that its clients take in turn."""

    engines: int
    clients: int
    sessions: Sequence[Sequence[Volley]]


@dataclass(frozen=True)
class Load:
    """`draw` takes a scale, with which the work shrinks while each engine stays as busy."""

    description: str
    engine: Callable[[Clock], EngineModel]
    draw: Callable[[Random, float], Work]
    metrics_delay: float = 0


def _ask_of(pieces: Sequence[Piece], tokens: int, **fields: object) -> tuple[bytes, Request]:
    return body_of(pieces, **fields), Request(parts_of(pieces), tokens, RoutingHints())


def _rl_steps(answer: int, rng: Random, scale: float) -> Work:
    engines = ceil(8 * scale)

    def step() -> Volley:
        prompts = (
            [SYSTEM, new_image(rng, log_normal(rng, 1000, 2500)), new_text(rng, 150)]
            for _ in range(250 * engines // 8)
        )
        copies = (prompt for prompt in prompts for _ in range(8))
        return Volley([_ask_of(each, log_normal(rng, answer, 1.5 * answer)) for each in copies], 10)

    return Work(engines, 1, [[step() for _ in range(3 if scale >= 1 else 1)]])


def _steady_clients(rng: Random, scale: float) -> Work:
    engines, turns = (2, 10) if scale >= 1 else (1, 4)
    tokens = (
        rng.uniform(0.8, 1.2) * _SECONDS / SECONDS_PER_TOKEN for _ in range(150 * engines * turns)
    )
    asks = (_ask_of([new_image(rng, 100)], round(each)) for each in tokens)
    return Work(engines, 150 * engines, [[Volley([ask])] for ask in asks])


def _cached_pages(rng: Random, scale: float) -> Work:
    engines = max(2, round(8 * scale))
    pages = rng.choices(range(260 * engines // 8), k=3000 * engines // 8)
    asks = (_ask_of([Piece(f"page {page}", 1, "image")], 400, stream=True) for page in pages)
    return Work(engines, 500 * engines // 8, [[Volley([ask])] for ask in asks])


def _mixed(rng: Random, scale: float) -> Work:
    workload = mixed(rng, 2 / 8)
    timed = list(zip(workload.times, workload.sessions, strict=True))
    sessions = [
        [Volley([], at), Volley([_ask_of(ask.pieces, ask.answers[0], stream=True)])]
        for at, (ask,) in timed[: round(len(timed) * scale)]
    ]
    return Work(2, len(sessions), sessions)


def _agent(rng: Random, scale: float) -> Work:
    settings = PlacementSettings(requests=round(3000 * scale), seed=rng.getrandbits(32))
    sessions = [
        [Volley([(s.body, each) for each in burst_of(s).requests], s.pause) for s in session]
        for session in draw_sessions("agent", settings)
    ]
    return Work(2, settings.clients, sessions)


class _Frozen(SeatEngine):
    def gauges(self) -> Gauges:
        return Gauges(running=_SEATS, waiting=200)


class _Crowded(SeatEngine):
    """200 clients of its own, which pass no router, keep a queue there."""

    def __init__(self, clock: Clock, seats: int) -> None:
        super().__init__(clock, seats)
        self._rng = Random(0)
        for _ in range(200):
            self._ask_directly()

    def _ask_directly(self) -> None:
        tokens = round(self._rng.uniform(0.8, 1.2) * _SECONDS / SECONDS_PER_TOKEN)
        self.submit(Job(Request([], tokens, RoutingHints()), lambda: None, self._ask_directly))


_RL = Load("RL steps, answers of 800 tokens", GpuEngine, partial(_rl_steps, 800))
_seats = partial(SeatEngine, seats=_SEATS)
LOADS = {
    "rl": _RL,
    "rl-short": Load("RL steps, answers of 150 tokens", GpuEngine, partial(_rl_steps, 150)),
    "slow-metrics": replace(_RL, description="RL steps; /metrics takes 3 s", metrics_delay=3),
    "hung-metrics": replace(_RL, description="RL steps; /metrics hangs", metrics_delay=inf),
    "fetching": Load("6 s in the API server", partial(_seats, fetching=6), _steady_clients),
    "frozen": Load("Frozen gauges", partial(_Frozen, seats=_SEATS), _steady_clients),
    "deferred": Load("Deferred for 2 s", partial(_seats, deferred=2), _steady_clients),
    "deferred-unsaid": Load(
        "Deferred, and no gauge says why",
        partial(_seats, deferred=2, names_deferred=False),
        _steady_clients,
    ),
    "crowded": Load("Others keep a queue", partial(_Crowded, seats=_SEATS), _steady_clients),
    "image-caches": Load("500 clients on image caches", ImageEngine, _cached_pages),
    "mixed": Load("mixed, on 2 engines", GpuEngine, _mixed),
    "agent": Load("agent, on 2 engines", ImageEngine, _agent),
}
