"""The queue against engine models, on a simulated clock: engines stay busy, with little waiting."""

from dataclasses import replace
from random import Random

import pytest

from limpet.bench.placement.prompts import Piece, body_of, parts_of, request_of
from limpet.bench.placement.score import Score
from limpet.bench.simulation.clock import SimulatedClock
from limpet.bench.simulation.gpu_engine import GpuEngine
from limpet.bench.simulation.image_engine import ImageEngine
from limpet.bench.simulation.queueing_router import QueueingRouter
from limpet.bench.simulation.routers import LimpetRouter
from limpet.bench.simulation.traffic import Burst, Request, Traffic
from limpet.bench.simulation.world import World
from limpet.bench.statistics import percentile
from limpet.router.media.hints import read_hints
from limpet.router.placement.gauges import Gauges
from limpet.router.placement.window import Window


class TimedEngine(GpuEngine):
    """Seats about 50 requests, and keeps each one's wait for a first token."""

    def __init__(self, clock, has_gauges):
        super().__init__(clock, kv_tokens=100_000)
        self.clock, self.has_gauges, self.waits = clock, has_gauges, []

    def submit(self, job):
        def on_first_token(sent=self.clock.now):
            self.waits.append(self.clock.now - sent)
            job.on_first_token()

        super().submit(replace(job, on_first_token=on_first_token))

    def gauges(self):
        return super().gauges() if self.has_gauges else None


def flood(asks_per_image=1, stream=False):
    rng, sessions = Random(0), []
    for number in range(1500 // asks_per_image):
        pieces = [Piece(f"page {number}", 1500, "image")]
        parts, hints = parts_of(pieces), read_hints(body_of(pieces, stream=stream))
        asks = (Request(parts, rng.randint(100, 500), hints) for _ in range(asks_per_image))
        sessions.append([Burst([ask]) for ask in asks])
    return Traffic(sessions=sessions, clients=400 if asks_per_image == 1 else 200)


def play(traffic, routers, has_queue, has_gauges=True):
    clock, names = SimulatedClock(), ["a", "b"]
    engines = [TimedEngine(clock, has_gauges) for _ in names]
    models = [
        QueueingRouter("sticky", names, clock) if has_queue else LimpetRouter("sticky", names)
        for _ in range(routers)
    ]
    score = Score.of(World(clock, engines, models).play(traffic), engines, is_timed=False)
    return score, percentile([wait for engine in engines for wait in engine.waits], 75)


@pytest.mark.parametrize(("routers", "has_gauges"), [(1, True), (3, True), (1, False)])
def test_a_flood_waits_in_the_router_and_loses_no_throughput(routers, has_gauges):
    traffic = flood(stream=not has_gauges)
    flooded, wait_in_flood = play(traffic, routers, has_queue=False)
    queued, wait = play(traffic, routers, has_queue=True, has_gauges=has_gauges)
    assert queued.requests_per_second > 0.95 * flooded.requests_per_second
    assert wait < 3 < wait_in_flood / 5


def test_an_engine_that_shows_nothing_is_not_starved():
    flooded, _ = play(flood(), 1, has_queue=False)
    queued, _ = play(flood(), 1, has_queue=True, has_gauges=False)
    assert queued.requests_per_second > 0.95 * flooded.requests_per_second


def test_a_backlog_does_not_scatter_requests_that_share_an_image():
    rng, sessions = Random(0), []
    for _ in range(2500):
        pieces = [Piece(f"page {rng.randrange(80)}", 1500, "image")]
        hints = read_hints(body_of(pieces, stream=False))
        sessions.append([Burst([Request(parts_of(pieces), rng.randint(500, 1500), hints)])])
    traffic = Traffic(sessions=sessions, clients=600)
    flooded, _ = play(traffic, 1, has_queue=False)
    queued, _ = play(traffic, 1, has_queue=True)
    assert queued.cached_share > 0.9 * flooded.cached_share


def test_small_windows_do_not_thrash_small_caches():
    """A miss takes these engines seven times as long as a hit, so every spill brings more."""
    pages = Random(0).choices(range(260), k=3000)
    requests = (request_of([Piece(f"page {n}", 1, "image")], 400, is_streamed=True) for n in pages)
    traffic = Traffic(sessions=[[Burst([each])] for each in requests], clients=500)
    clock, names = SimulatedClock(), list("abcdefgh")
    engines = [ImageEngine(clock, 1, 48) for _ in names]
    World(clock, engines, [QueueingRouter("sticky", names, clock)]).play(traffic)
    assert sum(engine.hits for engine in engines) > 0.95 * (3000 - 260)


def fill(window, readings, gauges, ends=0):
    """Keeps the window full for so many readings."""
    in_flight = 0
    for reading in range(readings):
        while in_flight < window.limit:
            window.on_send(object(), reading / 2, in_flight, is_streamed=False)
            in_flight += 1
        for _ in range(ends):
            window.on_release(None)
        window.read(reading / 2, in_flight, gauges(in_flight))


def test_requests_that_wait_in_an_api_server_stop_the_growth():
    fill(window := Window(), 20, lambda _: Gauges(running=2, waiting=0))
    assert window.limit < 32


def test_gauges_that_never_move_do_not_hold_an_engine_back():
    fill(window := Window(), 20, lambda _: Gauges(running=0, waiting=0), ends=1)
    assert window.limit > 200


def test_a_limit_from_an_earlier_flood_lets_in_no_burst():
    fill(window := Window(), 20, lambda in_flight: Gauges(running=in_flight, waiting=0))
    assert window.limit > 200
    window.read(100, 0, Gauges(running=0, waiting=0))
    assert window.limit <= 32
