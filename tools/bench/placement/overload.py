"""What the queue does for the caches when far more arrives than they hold. It is simulated.

Each case is played with the default queue and with `--in-order`. Its reference is the same work,
sent with `--in-order` by a client that knows how much fits, or in what order to ask.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from math import ceil
from random import Random
from statistics import median
from typing import Any, Literal, NamedTuple

from limpet.tools.reporting.tables import cell, print_table, progress_bar, write_json
from limpet.tools.simulator.api_server import ApiServer
from limpet.tools.simulator.clock import SimulatedClock
from limpet.tools.simulator.limpet_router import LimpetRouter
from limpet.tools.simulator.traffic import Arrival, Burst, Request, Traffic
from limpet.tools.simulator.world import World

from .prompts import Piece, request_of
from .score import Score
from .settings import PlacementSettings
from .workloads import SYSTEM, new_image, new_reply, new_text

_ENGINES = ["engine-0", "engine-1"]
_REQUESTS = 10_000  # of agents, in each case
_MEAN_TURNS = 16
_FIT = 56  # agents at once
_TOO_MANY = 128
_INSTRUCTIONS = Piece("agent", 300, role="system")
_QUESTIONS = 4
_ORDERS = ("in order", "default")


class _Case(NamedTuple):
    """Traffic, and what to compare it with if that is not itself."""

    name: str
    traffic: Traffic
    reference: Traffic | None = None
    routers: int = 1


@dataclass(frozen=True)
class _Run:
    """One case under one order."""

    requests_per_second: float
    cached_share: float
    median_wait: float  # for a first token; of the single questions, in a case that has any
    longest_wait: float  # likewise


def run_overload(settings: PlacementSettings) -> None:
    requests = settings.if_given("requests") or _REQUESTS
    rows = []
    records = []
    with progress_bar() as progress:
        task = progress.add_task("", total=None)
        for name, traffic, ideal, routers in _cases(settings.seed, requests):
            progress.update(task, description=name)
            in_order = _play(traffic, routers, in_order=True)
            default = _play(traffic, routers, in_order=False)
            reference = _play(ideal, routers, in_order=True) if ideal else in_order
            rate = reference.requests_per_second
            runs = {"reference": reference, "in_order": in_order, "default": default}
            records.append({"case": name} | {key: asdict(run) for key, run in runs.items()})
            rows.append(
                [
                    name,
                    f"{rate:.1f}",
                    *(f"{run.requests_per_second / rate:.2f}x" for run in (in_order, default)),
                    *(cell("{:.2f} s", run.median_wait) for run in (in_order, default)),
                    *(cell("{:.0f} s", run.longest_wait) for run in (in_order, default)),
                ]
            )
    pairs = (f"{what}, {order}" for what in ("rate", "median wait", "longest") for order in _ORDERS)
    title = f"Simulated: {len(_ENGINES)} modelled GPU engines. A rate is over the reference's."
    print_table(title, ["case", "reference, req/s", *pairs], rows)
    write_json(
        settings.json_file,
        {"settings": {"seed": settings.seed, "requests": requests}, "runs": records},
    )


def _cases(seed: int, requests: int) -> Iterator[_Case]:
    def draw(**options: Any) -> Traffic:
        return _agents(Random(seed), ceil(requests / _MEAN_TURNS), **options)

    agents = draw()
    yield _Case("128 agents", replace(agents, clients=_TOO_MANY), agents)
    yield _Case("256 agents", replace(agents, clients=2 * _TOO_MANY), agents)
    for name, variant in (
        ("streamed", draw(is_streamed=True)),
        ("with session ids", draw(has_ids=True)),
        ("with long tool results", draw(adds="text")),
        ("that share no opening", draw(share_opening=False)),
    ):
        yield _Case(f"128 agents, {name}", replace(variant, clients=_TOO_MANY), variant)
    beside = replace(agents, clients=_TOO_MANY, arrivals=list(_questions(Random(seed))))
    yield _Case("a question beside 128 agents", beside, agents)
    yield _Case("a flood", *_flood(Random(seed), ceil(requests / 10)))
    yield _Case("56 agents, which fit", agents)
    yield _Case("56 agents, behind four routers", agents, routers=4)
    yield _Case("128 agents, behind four routers", replace(agents, clients=_TOO_MANY), routers=4)
    people = draw(pauses=(60, 120))
    yield _Case("128 people who pause", replace(people, clients=_TOO_MANY))
    yield _Case("128 agents with a sliding window", replace(draw(window=5), clients=_TOO_MANY))


def _agents(
    rng: Random,
    count: int,
    *,
    adds: Literal["image", "text"] = "image",
    pauses: tuple[float, float] = (1, 4),
    window: int = 24,
    is_streamed: bool = False,
    has_ids: bool = False,
    share_opening: bool = True,
) -> Traffic:
    """Each adds a screenshot or a tool's result on each of 8 to 24 turns, and acts in between."""

    def agent(number: int) -> Iterator[Burst]:
        opening = [_INSTRUCTIONS] * share_opening + [new_text(rng, 60)]
        history: list[Piece] = []
        fields = {"session_id": f"agent {number}"} if has_ids else {}
        for _ in range(rng.randint(8, 24)):
            history.append(new_text(rng, 2040)._replace(kind=adds))
            answer = rng.randint(60, 120)
            pieces = [*opening, *history[1 - 2 * window :]]
            yield Burst(
                [request_of(pieces, answer, is_streamed=is_streamed, **fields)],
                rng.uniform(*pauses),
            )
            history.append(new_reply(rng, answer))

    return Traffic(sessions=[list(agent(number)) for number in range(count)], clients=_FIT)


def _questions(rng: Random) -> Iterator[Arrival]:
    """One every 10 s, while the agents are at full strength. Nothing marks them as another's."""
    for second in range(100, 1000, 10):
        pieces = [new_image(rng, 1300), new_text(rng, 30)]
        yield Arrival(second, request_of(pieces, 100, is_streamed=True))


def _flood(rng: Random, count: int) -> tuple[Traffic, Traffic]:
    """Every request at once, question by question; and the same, page by page."""
    pages = [new_image(rng, 2040) for _ in range(count)]
    questions = [new_text(rng, 30) for _ in range(_QUESTIONS)]
    asked = [
        [
            request_of([SYSTEM, page, each], rng.randint(4, 16), is_streamed=False)
            for each in questions
        ]
        for page in pages
    ]

    def at_once(groups: Sequence[Sequence[Request]]) -> Traffic:
        requests = [request for group in groups for request in group]
        return Traffic(sessions=[[Burst(requests)]], clients=1)

    return at_once(list(zip(*asked, strict=True))), at_once(asked)


def _play(traffic: Traffic, routers: int, *, in_order: bool) -> _Run:
    clock = SimulatedClock()
    servers = [ApiServer(clock) for _ in _ENGINES]
    engines = [server.engine for server in servers]
    models = [
        LimpetRouter(clock, "sticky", _ENGINES, sends_names=True, in_order=in_order)
        for _ in range(routers)
    ]
    timings = World(clock, servers, models).play(traffic)
    score = Score.of(timings, engines, is_timed=False)
    times = {arrival.time for arrival in traffic.arrivals}
    waits = [each.first_token - each.sent for each in timings if not times or each.sent in times]
    return _Run(score.requests_per_second or 0, score.cached_share, median(waits), max(waits))
