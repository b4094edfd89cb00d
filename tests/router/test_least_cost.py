"""The default policy in front of engines that report on themselves, as vLLM does."""

from collections import Counter

import pytest
from aiohttp import web

from limpet.router.media.hints import read_hints
from limpet.router.placement.policy import Gauges
from limpet.router.placement.rendezvous import first_ranked, rank
from limpet.router.placement.sticky import make_policy
from tests.bodies import chat, encode, image_part, png, user
from tests.router.candidates import EngineView
from tests.router.rig import placed
from tests.waiting import until


class Router:
    """A policy, and the counts that a queue would keep for it."""

    def __init__(self, engines=4, *, is_alone=True, kv_tokens=720_000):
        self.policy, self.kv_tokens = make_policy("sticky"), kv_tokens
        self.engines = [EngineView(number, f"e{number}") for number in range(engines)]
        for engine in self.engines:  # one reading, of a load that is this router's or is not
            engine.in_flight = int(is_alone)
            self.read(engine, running=1)
            engine.in_flight = 0

    def read(self, engine, running=0, waiting=0, kv_usage=0, times=1):
        for _ in range(times):
            self.policy.on_gauges(engine, Gauges(running, waiting, kv_usage, self.kv_tokens))

    def send(self, document):
        self.plan = self.policy(read_hints(encode(document | {"stream": True})), len(self.engines))
        engine, self.reason = self.plan.choose(self.engines, self.engines)
        engine.in_flight += 1
        return engine

    def begin(self, document):
        """It stays open, past its first token."""
        engine = self.send(document)
        self.plan.on_answer()
        return engine

    def ask(self, document):
        engine = self.begin(document)
        engine.in_flight -= 1
        return engine

    def keep_busy(self):
        for engine in self.engines:
            engine.in_flight += 1

    def home(self, file):
        return rank(read_hints(encode(chat(file))).media[0], self.engines)[0]

    def pages_at_home_on(self, engine, tokens=1000):
        pages = (png(tokens, f"page {number}") for number in range(10**6))
        return (page for page in pages if self.home(page) is engine)


def manual(name, *parts):
    return {"messages": [{"role": "system", "content": f"{name} " * 5000}, user(*parts)]}


def test_thumbnails_do_not_wait_behind_a_large_image():
    router = Router(engines=2)
    large = router.send(chat(png(15_000, "poster")))
    assert large not in {router.send(chat(png(100, str(number)))) for number in range(20)}


@pytest.mark.parametrize("tokens", [20_000, 130_000])
def test_a_prompt_of_token_ids_is_priced_and_so_is_a_request_with_no_key(tokens):
    router = Router(engines=2)
    long = router.send({"prompt": list(range(tokens))})
    assert long not in {router.send({"prompt": f"Short {number}"}) for number in range(8)}
    assert router.reason == "least-loaded"


def test_a_prompt_stops_counting_as_queued_at_its_first_token():
    router = Router(engines=2)
    router.begin(chat(png(15_000, "poster")))
    assert len({router.send(chat(png(100, str(number)))) for number in range(6)}) == 2


def test_questions_in_a_row_stay_with_their_image_and_new_images_take_the_quietest_engine():
    router = Router()
    router.keep_busy()
    pages = [next(pages) for pages in [router.pages_at_home_on(router.engines[0])] * 4]
    chosen = [{router.send(chat(page, text=f"{n}?")) for n in range(6)} for page in pages]
    assert sorted(engine.number for [engine] in chosen) == [0, 1, 2, 3]
    assert router.reason == "followed"


def test_a_new_router_spreads_its_first_burst_over_idle_built_in_engines():
    router = Router(engines=2)
    router.policy = make_policy("sticky")
    for engine in router.engines:
        router.policy.on_gauges(engine, Gauges(0, 0, hits_out_of_order=True))
    pages = router.pages_at_home_on(router.engines[0])
    assert Counter(router.send(chat(next(pages))).number for _ in range(4)) == {0: 2, 1: 2}


def test_routers_that_are_not_alone_agree_on_a_new_image():
    router = Router(is_alone=False)
    pages = router.pages_at_home_on(home := router.engines[0])
    assert {router.begin(chat(next(pages))) for _ in range(6)} == {home}


@pytest.mark.parametrize(
    "question", [lambda n: [f"{n}?"], lambda n: [image_part(png(300, str(n)))]]
)
def test_a_long_shared_text_draws_its_requests_as_an_image_does(question):
    router, engines = Router(), {name: set() for name in "abc"}
    router.keep_busy()
    for number in range(24):
        name = "abc"[number % 3]
        engines[name].add(router.ask(manual(name, *question(number))))
    assert list(map(len, engines.values())) == [1, 1, 1]


def test_a_text_that_all_share_piles_nothing_up():
    router = Router()
    chosen = Counter(router.begin(manual("all", f"{number}?")) for number in range(200))
    assert max(chosen.values()) < 60


def test_one_hot_image_fills_a_large_fleet():
    router = Router(engines=64)
    assert len({router.begin(chat(png(1000, "hot"))) for _ in range(640)}) == 64


def test_an_image_after_a_new_question_is_no_reason_to_wait():
    router, page = Router(), image_part(png(1000, "page"))
    router.keep_busy()
    chosen = {router.send({"messages": [user(f"Question {n}", page)]}) for n in range(4)}
    assert len(chosen) == 4


@pytest.mark.parametrize(("kv_tokens", "is_remembered"), [(720_000, True), (5000, False)])
def test_a_prefix_is_remembered_for_as_long_as_it_fits_the_kv_memory(kv_tokens, is_remembered):
    router, first = Router(engines=2, kv_tokens=kv_tokens), chat(png(1000, "first"))
    holder = router.ask(first)
    for page in map(next, [router.pages_at_home_on(holder)] * 10):
        router.ask(chat(page))
    holder.in_flight = 3
    assert (router.ask(first) is holder) == is_remembered


@pytest.mark.parametrize("how", ["failed", "restarted"])
def test_an_engine_is_not_believed_to_hold_what_it_failed_or_lost(how):
    router, page = Router(engines=2), chat(png(1000, "page"))
    first = router.send(page)
    if how == "failed":
        router.plan.on_release()
    else:
        router.plan.on_answer()
        router.policy.forget(first.name)
    assert router.send(page) is not first


@pytest.mark.parametrize(
    ("fates", "is_held"),
    [
        (["fails", "stays"], True),
        (["stays", "fails"], True),
        (["fails", "answers"], True),
        (["answers", "fails"], True),
        (["fails", "fails"], False),
    ],
)
def test_a_prefix_is_forgotten_only_when_all_of_its_twins_have_failed(fates, is_held):
    router, page = Router(engines=2), chat(png(1000, "page"))
    [(holder, first), (same, second)] = [(router.send(page), router.plan) for _ in fates]
    for plan, fate in zip((first, second), fates, strict=True):
        if fate != "stays":
            plan.on_answer() if fate == "answers" else plan.on_release()
    assert same is holder
    assert (router.send(page) is holder) == is_held


@pytest.mark.parametrize("is_alone", [True, False])
def test_on_an_idle_fleet_one_image_goes_home_whatever_came_before(is_alone):
    router = Router(is_alone=is_alone)
    for number in range(100):
        page = png(300, str(number % 40))
        router.home(page).in_flight = 200
        router.ask(manual("all", image_part(page)))
        router.home(page).in_flight = 0
        assert router.ask(manual("all", image_part(page))) is router.home(page)


@pytest.mark.parametrize("reading", [{"running": 100}, {"waiting": 20}])
def test_work_that_passed_no_router_is_avoided_until_it_ends(reading):
    router = Router()
    busy = router.engines[0]
    pages = router.pages_at_home_on(busy)
    for _ in range(600):  # so that it expects no repeat, which would be worth some waiting
        router.ask(chat(next(pages)))
    router.keep_busy()
    router.read(busy, **reading, times=10)
    assert busy not in {router.ask(chat(next(pages))) for _ in range(10)}
    router.policy.on_gauges(busy, None)
    assert router.ask(chat(next(pages))) is busy


def test_a_stale_reading_sends_no_herd_to_the_engine_that_was_quiet():
    chosen = Counter()
    for name in "abcd":
        router = Router(engines=8, is_alone=False)
        for _ in range(10):
            for engine in router.engines:
                router.read(engine, running=40 if engine.number else 0)
        chosen.update(router.begin(chat(png(1000, f"{name}{n}"))).number for n in range(80))
    assert chosen[0] < 2 * chosen.total() / 8


def test_a_lying_header_is_forgotten_with_its_request():
    def place_after(first):
        router = Router()
        router.keep_busy()
        for number in range(200):
            router.ask(chat(png(500, str(number % 50))))
        router.send(first).in_flight -= 1
        router.plan.on_release()
        return [router.begin(chat(png(500, str(number)))).number for number in range(100)]

    lies = [png(10**8, str(number)) for number in range(100)]
    assert place_after(chat(*lies)) == place_after(chat(png(500, "honest")))


@pytest.mark.parametrize("weights", [[1] * 40, [1, 2, 3] * 5])
def test_the_shortlist_is_the_start_of_the_ranking(weights):
    engines = [EngineView(n, f"e{n}", weight=weight) for n, weight in enumerate(weights)]
    for key in range(200):
        assert first_ranked(key, engines, 12) == rank(key, engines)[:12]


def report(engine, running=0, waiting=0):
    engine.metrics = (
        f'vllm:num_requests_running{{engine="0"}} {running}\n'
        f'vllm:num_requests_waiting{{engine="0"}} {waiting}\n'
    )


async def test_a_real_router_reads_the_gauges(rig):
    await rig.start(3)
    page = png(1000, "page")
    home, *others = rig.ranking(page)

    async def goes_home():
        return placed(await rig.post(chat(page)))[0] == home.name

    async def leaves_home():
        return not await goes_home()

    for engine in others:
        report(engine)
    report(home, running=256, waiting=500)
    await until(leaves_home)
    home.metrics = ""
    await until(goes_home)


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_prices_follow_the_usage_that_engines_report(rig, is_streamed):
    """These engines take any image for 50 tokens, so a text of 2,000 is by far the longer wait."""
    await rig.start(2)
    usage = encode({"usage": {"prompt_tokens": 50}})

    async def answer(request):
        body = b"data: %b\n\ndata: [DONE]\n\n" % usage if is_streamed else usage
        kind = "text/event-stream" if is_streamed else "application/json"
        return web.Response(body=body, content_type=kind)

    for engine in rig.engines:
        engine.answer = answer
    for number in range(520):
        await rig.post(chat(png(16_000, str(number))))
    for engine in rig.engines:
        engine.hold()
    rig.post_soon(chat(text="long " * 1600))
    await until(lambda: any(engine.open_requests for engine in rig.engines))
    [other] = (engine for engine in rig.engines if not engine.open_requests)
    for number in range(3):
        rig.post_soon(chat(png(16_000, f"new {number}")))
    await until(lambda: sum(engine.open_requests for engine in rig.engines) == 4)
    assert other.open_requests == 3


@pytest.mark.parametrize(("seconds_of_a_hit", "engines_used"), [(0.1, 1), (1.8, 1), (2.4, 2)])
def test_a_hit_is_worth_waiting_for_only_if_hits_have_been_quick(seconds_of_a_hit, engines_used):
    router = Router(engines=2)
    home = router.engines[0]
    pages = [page for page, _ in zip(router.pages_at_home_on(home), range(4), strict=False)]
    for page in pages:
        for seconds in (3, seconds_of_a_hit):
            assert router.ask(chat(page)) is home
            router.plan.on_timed(seconds)
    assert len({router.send(chat(page, text="And this?")) for page in pages}) == engines_used


def test_agents_that_share_a_long_system_prompt_leave_no_engine_idle():
    router = Router(engines=2)
    system = {"role": "system", "content": "You are an agent. " * 250}
    turns = (user(image_part(png(1200, str(agent)))) for agent in range(4))
    used = Counter(router.send({"model": "m", "messages": [system, turn]}) for turn in turns)
    assert sorted(used.values()) == [2, 2]
