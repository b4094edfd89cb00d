"""The policies, fed with real request bodies."""

import random
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from limpet.router.media.hints import read_hints
from limpet.router.placement.rendezvous import rank
from limpet.router.placement.sticky import make_policy
from limpet.tools.bench.placement.settings import PlacementSettings
from limpet.tools.bench.placement.shapes import SHAPES
from limpet.tools.bench.placement.workload import draw_sessions
from tests.bodies import chat, encode, image, image_part, user
from tests.router.candidates import EngineView

ANSWER = {"role": "assistant", "content": "OK"}


class Placer:
    def __init__(self, policy="sticky", engines=8):
        self.policy = make_policy(policy)
        self.engines = [EngineView(number, f"e{number}") for number in range(engines)]

    def place(self, document, session="", *, stays=False):
        return self.choose(read_hints(encode(document), session_id=session), stays=stays)

    def choose(self, hints, *, stays=False):
        usable = [engine for engine in self.engines if engine.healthy]
        engine, reason = self.policy(hints, len(self.engines)).choose(self.engines, usable)
        engine.in_flight += stays
        return engine.name, reason

    def ranking(self, content):
        return rank(read_hints(encode(chat(content))).media[0], self.engines)

    def see_no_repeats(self):
        for seed in range(10_000, 10_600):
            self.place(chat(image(seed)))


@settings(max_examples=15)
@given(st.lists(st.sampled_from(list(SHAPES)), min_size=2, max_size=2), st.binary(min_size=20))
def test_idle_routers_agree_on_a_new_image_whatever_they_have_seen(shapes, content):
    for shape in shapes:
        router = Placer()
        for session in draw_sessions(shape, PlacementSettings(requests=700)):
            for step in session:
                router.choose(step.hints)
        assert router.place(chat(content)) == (router.ranking(content)[0].name, "home")


def test_a_hot_image_overflows_along_its_own_ranking_and_then_returns():
    router = Placer()
    first, second, *_ = router.ranking(image(1))
    placed = [router.place(chat(image(1)), stays=True) for _ in range(7)]
    assert set(placed) == {(first.name, "home"), (second.name, "spilled")}
    first.in_flight = second.in_flight = 0
    assert router.place(chat(image(1))) == (first.name, "home")


def test_a_logo_is_set_aside():
    router = Placer()
    placed = [router.place(chat(image("logo"), image(page)))[0] for page in range(100)]
    assert placed[20:] == [router.ranking(image(page))[0].name for page in range(20, 100)]


def test_the_pages_of_a_document_come_together_in_every_router():
    documents = [[image(f"{number}/{page}") for page in range(6)] for number in range(40)]
    routers, rng = [Placer(), Placer()], random.Random(0)
    for _ in range(2000):
        rng.choice(routers).place(chat(*rng.sample(rng.choice(documents), 3)))
    for pages in documents:
        placed = [router.place(chat(*pages[n : n + 3])) for router in routers for n in (0, 3)]
        assert len({engine for engine, _ in placed}) == 1
        assert {reason for _, reason in placed} == {"home", "grouped"}


def test_a_sliding_window_follows_its_images():
    router, screens = Placer(), [image(seed) for seed in range(30)]
    placed = [router.place(chat(*screens[n : n + 4])) for n in range(26)]
    assert len({engine for engine, _ in placed}) == 1
    assert "followed" in {reason for _, reason in placed}


def test_fresh_routers_keep_a_growing_conversation_on_its_first_engine():
    messages = []
    for seed in range(8):
        messages.append(user(image_part(image(seed)), "And this?"))
        engine, _ = Placer().place({"messages": messages})
        assert engine == Placer().ranking(image(0))[0].name
        messages.append(ANSWER)


def test_new_images_are_spread_only_while_nothing_repeats():
    router = Placer()
    router.see_no_repeats()
    home, second, *_ = router.ranking(image(1))
    home.in_flight = 1
    assert router.place(chat(image(1))) == (second.name, "spread")
    home.in_flight = 0
    assert {router.place(chat(image(1))) for _ in range(10)} == {(second.name, "followed")}
    router.ranking(image(2))[0].in_flight = 1
    assert router.place(chat(image(2)))[1] == "home"


def test_a_spread_image_goes_home_in_the_end():
    router = Placer()
    router.see_no_repeats()
    home = router.ranking(image(1))[0]
    home.in_flight = 1
    router.place(chat(image(1)))
    home.in_flight, hints = 0, read_hints(encode(chat(image(1))))
    assert [router.choose(hints) for _ in range(5000)][-1] == (home.name, "home")


def test_a_session_overrides_the_images_and_a_cache_key_does_not():
    router = Placer()
    [(_, reason)] = {router.place(chat(image(seed)), "mine") for seed in range(20)}
    assert reason == "session"
    assert len({router.place(chat(text=str(n), prompt_cache_key="k")) for n in range(20)}) == 1
    assert router.place(chat(image(1), prompt_cache_key="k"))[1] == "home"


@pytest.mark.parametrize(("session", "fields"), [("all", {}), ("", {"prompt_cache_key": "all"})])
def test_a_key_shared_by_all_requests_cannot_swamp_an_engine(session, fields):
    router = Placer()
    for number in range(400):
        router.place(chat(text=str(number), **fields), session, stays=True)
    assert max(engine.in_flight for engine in router.engines) < 70


@pytest.mark.parametrize("field", ["messages", "input"])
def test_text_conversations_stay_put_and_a_shared_system_prompt_does_not_pile_them_up(field):
    homes = Counter()
    for number in range(400):
        first = [{"role": "system", "content": "Be brief. " * 500}, user(f"Question {number}")]
        home = Placer().place({field: first})
        assert home == Placer().place({field: [*first, ANSWER, user("Why?")]})
        homes[home] += 1
    assert len(homes) == 8
    assert max(homes.values()) < 75


@pytest.mark.parametrize("policy", ["sticky", "round-robin", "least-loaded"])
def test_a_uuid_without_its_payload_is_never_moved_for_load(policy):
    router = Placer(policy)
    first = {"messages": [user({"type": "image_url", "uuid": "a"})]}
    later = [user({"type": "image_url", "uuid": "a"}), ANSWER]
    later.append(user(image_part(image(2)) | {"uuid": "b"}))
    documents = [first, {"messages": later}] * 25
    [(_, reason)] = {router.place(one, str(n), stays=True) for n, one in enumerate(documents)}
    assert reason == "pinned"


@pytest.mark.parametrize("policy", ["sticky", "round-robin", "least-loaded"])
def test_load_follows_the_weights(policy):
    router = Placer(policy, engines=2)
    router.engines[1].weight = 3
    for seed in range(400):
        router.place(chat(image(seed)), stays=True)
    assert router.engines[1].in_flight == pytest.approx(300, abs=20)


@pytest.mark.parametrize("policy", ["round-robin", "least-loaded"])
def test_the_other_policies_ignore_the_image(policy):
    router = Placer(policy)
    placed = Counter(router.place(chat(image(1))) for _ in range(16))
    assert placed == {(engine.name, policy): 2 for engine in router.engines}


def test_memory_is_bounded_after_many_images():
    code = """if True:
        import random, resource
        from tests.router.candidates import EngineView
        from limpet.router.placement.sticky import make_policy
        from limpet.router.placement.policy import Gauges
        from limpet.router.media.hints import RoutingHints
        from limpet.router.scheduler.stored_responses import StoredResponses

        policy, owners, rng = make_policy("sticky"), StoredResponses(None, 1, 1), random.Random(0)
        engines = [EngineView(number, f"e{number}") for number in range(8)]
        for engine in engines:
            policy.on_gauges(engine, Gauges(0, 0, kv_tokens=10**12))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for number in range(70_000):
            hints = RoutingHints(media=tuple(rng.getrandbits(64) for _ in range(3)))
            engine, _ = (plan := policy(hints, 8)).choose(engines, engines)
            plan.on_answer()
            owners.learn_owner(f"resp_{number}", engine)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before / 1024)
    """
    # Through a shell, or the peak of this process would be inherited as the baseline.
    command = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, code]
    grown = float(subprocess.check_output(command)) / (1024 if sys.platform == "darwin" else 1)
    print(grown)
    assert 1 < grown < 60
