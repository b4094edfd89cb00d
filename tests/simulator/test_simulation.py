"""The simulator's models, against cases worked out by hand."""

from random import Random

import pytest

from limpet.router.media.hints import RoutingHints
from limpet.tools.bench.placement.prompts import Piece, parts_of
from limpet.tools.simulator.api_server import ApiServer
from limpet.tools.simulator.clock import SimulatedClock
from limpet.tools.simulator.engine import Job
from limpet.tools.simulator.gpu_engine import GpuEngine
from limpet.tools.simulator.kv_cache import KvCache
from limpet.tools.simulator.limpet_router import LimpetRouter
from limpet.tools.simulator.profile import EngineProfile
from limpet.tools.simulator.rivals import Ledger, RivalRouter, least_loaded, llm_d, lmetric
from limpet.tools.simulator.traffic import Burst, Request, Traffic
from limpet.tools.simulator.world import World


def text(name, tokens=1000):
    return Piece(name, tokens)


def image(name, tokens=1000):
    return Piece(name, tokens, "image")


def request(*pieces, answer=1):
    return Request(parts_of(pieces), answer, RoutingHints())


class Rig:
    def __init__(self, speed=1, **options):
        self.clock = SimulatedClock()
        self.engine = GpuEngine(self.clock, EngineProfile(**options).faster(speed))

    def send(self, request, at=0):
        """A list that will hold the milliseconds to its first token, and to its end."""
        times, at = [], self.clock.now + at

        def note():
            times.append((self.clock.now - at) * 1000)

        self.clock.call_at(at, lambda: self.engine.submit(Job(request, note, note)))
        return times

    def wait_for(self, *pieces):
        times = self.send(request(*pieces))
        self.clock.run()
        return times[0]


@pytest.mark.parametrize("speed", [0.4, 1, 8])
def test_a_step_costs_its_tokens_its_images_and_its_context(speed):
    rig = Rig(speed=speed)
    times = rig.send(request(text("a"), image("b"), answer=3))
    rig.clock.run()
    first = 10 + 2000 * 0.05 + 1000 * 0.02
    end = first + 2 * 10.05 + (2001 + 2002) * 0.00002
    assert times == pytest.approx([first / speed, end / speed])
    assert rig.engine.generated == 3


def test_prompts_share_a_step_in_order_and_a_long_one_takes_two():
    rig = Rig()
    short, long = rig.send(request(text("a"))), rig.send(request(text("b", 9000)))
    rig.clock.run()
    assert (short[0], long[0]) == pytest.approx((10 + 8192 * 0.05, 20 + 10_000 * 0.05))


def test_an_arrival_joins_the_next_step_and_slows_the_running_answer():
    rig = Rig()
    running = rig.send(request(text("a", 100), answer=11))
    late = rig.send(request(text("b")), at=0.030)  # in the second step after the first token
    rig.clock.run()
    assert late[0] == pytest.approx(15 + 3 * 10.05 + 50 - 30, abs=0.02)
    assert running[1] == pytest.approx(15 + 10 * 10.05 + 50, abs=0.05)


def test_gauges_count_every_request_and_at_most_256_run():
    rig = Rig()
    for number in range(300):
        rig.send(request(text(str(number), 10), answer=10))
    for time in (0.001, 0.15):  # during their prompts, and during their answers
        rig.clock.run_until(time)
        assert rig.engine.gauges()[:4] == (256, 44, 256 * 20 / 720_000, 720_000)
    rig.clock.run()
    assert rig.engine.gauges()[:3] == (0, 0, 0)


def test_a_request_waits_until_its_prompt_and_answer_fit():
    rig = Rig(kv_tokens=2019)
    first, second = (rig.send(request(text(name), answer=10)) for name in "ab")
    rig.clock.run()
    assert second[0] == pytest.approx(first[1] + 60)


def test_a_part_hits_only_after_all_before_it():
    rig = Rig()
    assert rig.wait_for(text("a"), text("b")) == pytest.approx(110)
    assert rig.wait_for(text("a"), text("c")) == pytest.approx(60)
    assert rig.wait_for(text("d"), text("b")) == pytest.approx(110)
    assert rig.wait_for(text("a"), text("b")) == pytest.approx(10.05)
    assert (rig.engine.hits, rig.engine.queries) == (3000, 8000)


def test_an_image_skips_the_encoder_if_it_is_there_or_the_next_part_hit():
    rig = Rig()
    assert rig.wait_for(image("x"), text("a")) == pytest.approx(130)
    assert rig.wait_for(text("b"), image("x")) == pytest.approx(110)
    rig.wait_for(image("evicts x", 15_385))
    assert rig.wait_for(image("x"), text("a"), text("c")) == pytest.approx(60)
    assert rig.wait_for(image("x"), text("d")) == pytest.approx(80)


def test_the_kv_cache_loses_the_tail_of_its_oldest_prompt_first():
    cache = KvCache(4001)
    old, new = request(text("a"), text("b")), request(text("c"), text("d"))
    for each in (old, new, request(text("e"))):
        assert cache.hold(each) == 0
        cache.release(each)
    assert (cache.hold(new), cache.hold(old)) == (2, 1)


def test_running_requests_share_the_room_of_their_prefix():
    cache, shared = KvCache(1020), request(text("a"), answer=10)
    cache.hold(shared)
    assert cache.has_room(shared)
    assert not cache.has_room(request(text("b", 1), answer=10))
    cache.hold(shared)
    assert cache.usage == 1
    cache.release(shared)
    assert cache.usage == 1010 / 1020


def test_the_rivals_rules():
    busy, idle = Ledger(open_requests=3, queued_tokens=500), Ledger()
    assert least_loaded(idle, 1000, 1000) < least_loaded(busy, 0, 1000)
    assert lmetric(busy, 100, 1000) == (2400,)
    assert llm_d(busy, 200, 1000) < llm_d(idle, 201, 1000) < llm_d(busy, 201, 1000)


def test_a_rival_counts_queued_tokens_until_the_first_token():
    router = RivalRouter(lmetric, 2, 10_000, Random(0))
    placed = []
    router.submit(request(text("a")), placed.append)
    router.submit(request(text("b", 10)), placed.append)
    placed[0].on_first_token()
    router.submit(request(text("c", 10)), placed.append)
    assert placed[1].engine != placed[0].engine == placed[2].engine


def test_a_rival_forgets_tails_first():
    ledger, old = Ledger(), parts_of([text("a"), text("b")])
    ledger.remember(old, 2000)
    assert ledger.uncached(old, 2000) == 0
    ledger.remember(parts_of([text("c")]), 2000)
    assert ledger.uncached(old, 2000) == 1000


def test_a_client_awaits_its_whole_burst_and_then_pauses():
    clock = SimulatedClock()
    world = World(clock, [GpuEngine(clock)], [LimpetRouter(clock, "round-robin", ["only"])])
    burst = Burst([request(text("a")), request(text("a"), answer=5)], pause=2)
    short, long, later, _ = world.play(Traffic(sessions=[[burst], [burst]], clients=1))
    assert short.ended < long.ended == pytest.approx(later.sent - 2)


@pytest.mark.parametrize(
    ("sends_names", "between", "decoded"), [(False, 0, 2), (True, 0, 1), (True, 400_000, 2)]
)
def test_an_api_server_decodes_a_repeat_unless_it_comes_by_name(sends_names, between, decoded):
    clock = SimulatedClock()
    server = ApiServer(clock)
    clip = Burst([request(Piece("clip", 10_000, "video"), text("question"))])
    other = Burst([request(image("evicts the clip", between + 1))])
    router = LimpetRouter(clock, "sticky", ["only"], sends_names=sends_names)
    *_, repeat = World(clock, [server], [router]).play(
        Traffic(sessions=[[clip, other, clip]], clients=1)
    )
    assert server.cpu_seconds == pytest.approx(1.5 * decoded + 12e-6 * (between + 1))
    assert (repeat.first_token - repeat.sent > 1.5) == (decoded == 2)


@pytest.mark.parametrize(("shares_core", "wait"), [(False, 0.06), (True, 0.12)])
def test_decoding_slows_the_model_only_on_a_shared_core(shares_core, wait):
    clock = SimulatedClock()
    server = ApiServer(clock, EngineProfile(shares_core=shares_core))
    both = Burst([request(Piece("clip", 10_000, "video")), request(text("a"))])
    router = LimpetRouter(clock, "round-robin", ["only"])
    _, words = World(clock, [server], [router]).play(Traffic(sessions=[[both]], clients=1))
    assert words.first_token == pytest.approx(wait)
