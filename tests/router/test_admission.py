"""Only as many conversations are admitted as the KV caches can keep. Nothing else ever waits."""

import asyncio
import json
from itertools import count

import pytest
from aiohttp import web

from limpet.router.media.hints import read_hints
from tests.bodies import chat, image_part, png, user
from tests.router.faults import until_nothing_is_held
from tests.router.rig import ADMIN_KEY
from tests.router.timed import TimedEngine, on_virtual_clock

KV_TOKENS = 20_000
LARGE = 8000  # Two conversations of this size fit, and a third does not.
NAMES = count()


class CountingEngine(TimedEngine):
    """Reports its KV cache, and counts `rate` tokens for each that the router guesses."""

    def __init__(self, name="e0", rate=1):
        super().__init__(name)
        self.rate = rate
        self.prompt_tokens = 0
        self.others = 0
        self.has_hits = self.has_size = True
        self.extra = ""

    def report(self):
        size = f'vllm:cache_config_info{{kv_cache_size_tokens="{KV_TOKENS}"}} 1\n'
        return (
            f"vllm:num_requests_running {self.running + self.others}\n"
            f"vllm:num_requests_waiting {self.waiting}\n"
            f"vllm:generation_tokens_total {self.tokens}\n"
            f"vllm:prompt_tokens_total {self.prompt_tokens}\n"
            f"vllm:prompt_tokens_cached_total {self.prompt_tokens // 2 * self.has_hits}\n"
            f"{size * self.has_size}{self.extra}"
        )

    async def generate(self, request, fields):
        tokens = int(self.rate * read_hints(json.dumps(fields).encode()).tokens)
        await asyncio.sleep(0.1)
        self.prompt_tokens += tokens  # vLLM counts a prompt at its first token.
        reply = await super().generate(request, fields | {"seconds": 0})
        usage = {"prompt_tokens": tokens, "completion_tokens": 8}
        return reply if fields.get("stream") else web.json_response({"usage": usage})


class Agent:
    """Opens with a large screenshot, and then takes turns until it is stopped."""

    def __init__(self, rig, tokens=LARGE, *, adds=1, pause=1, job="a", first=None, **options):
        self.turns = 0
        self.waits = []
        self._rig = rig
        self._window = options.pop("window", None)
        self._headers = options.pop("headers", None)
        self._fields = options
        self._opening = [{"role": "system", "content": f"You work on job {job}."}]
        self._history = [user(image_part(first or png(tokens, str(next(NAMES)))))]
        self.task = asyncio.create_task(self._run(adds, pause))
        rig.callback(self.task.cancel)

    async def _run(self, adds, pause):
        while True:
            sent = self._rig.now
            messages = self._opening + self._history
            body = {"model": "m", "messages": messages, **self._fields}
            assert (await self._rig.post(body, headers=self._headers, timeout=None)).status == 200
            self.waits.append(self._rig.now - sent)
            self.turns += 1
            await asyncio.sleep(pause)
            screenshot = image_part(png(adds, str(next(NAMES))))
            self._history += [{"role": "assistant", "content": "ok"}, user(screenshot)]
            if self._window:
                self._history = self._history[1 - 2 * self._window :]


async def fill(rig, engine=None, settings=None, **options):
    """Starts two agents, which fill the cache, and lets the router get to know them."""
    await rig.start([engine or CountingEngine()], **settings or {})
    agents = [Agent(rig, **options) for _ in range(2)]
    await asyncio.sleep(12)
    return agents


async def conversations(rig):
    return (await (await rig.client.get("/status.json")).json())["conversations"]


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"session_id": "s"}])
@on_virtual_clock
async def test_new_conversations_wait_in_order_until_an_open_one_goes_quiet(rig, options):
    first, second = await fill(rig, **options)
    large = Agent(rig, **options)
    await asyncio.sleep(1)
    small = Agent(rig, 100, **options)  # It would fit, but may not pass.
    await asyncio.sleep(20)
    assert (large.turns, small.turns) == (0, 0)
    assert max(first.waits + second.waits) < 1
    shown = await conversations(rig)
    assert (shown["open"], shown["waiting"]) == (2, 2)
    assert "fill the KV caches" in shown["why"]
    assert await rig.metric("limpet_waiting_conversations") == 2
    assert await rig.metric("limpet_model_waiting_requests") == 2

    first.task.cancel()
    second.task.cancel()
    await asyncio.sleep(5)
    assert min(large.turns, small.turns) > 0


@on_virtual_clock
async def test_a_single_question_passes_them_with_nothing_to_mark_it(rig):
    await fill(rig)
    unopened = Agent(rig)
    await asyncio.sleep(1)
    assert (await rig.ask(png(LARGE, "mine"))).seconds < 1
    assert not unopened.turns


@on_virtual_clock
async def test_a_pause_counts_the_conversations_that_wait(rig):
    await fill(rig, settings={"admin_key": ADMIN_KEY})
    Agent(rig)
    await rig.until_metric("limpet_waiting_conversations", 1)
    _, reply = await rig.admin("POST", "pause")
    assert reply["queued_requests"] == 1


@on_virtual_clock
async def test_after_five_minutes_a_turn_is_sent_anyway(rig):
    await fill(rig)
    late = Agent(rig)
    await asyncio.sleep(310)
    assert late.waits == [pytest.approx(300, abs=1)]


@on_virtual_clock
async def test_a_client_that_times_out_and_asks_again_keeps_its_place(rig):
    agents = await fill(rig)
    impatient = Agent(rig, first=png(LARGE, "mine"))
    await asyncio.sleep(1)
    later = Agent(rig, 2 * LARGE)
    await asyncio.sleep(1)
    impatient.task.cancel()
    await asyncio.sleep(1)
    again = Agent(rig, first=png(LARGE, "mine"))
    await asyncio.sleep(1)
    for agent in agents:
        agent.task.cancel()
    await asyncio.sleep(5)
    assert again.turns
    assert not later.turns


@on_virtual_clock
async def test_a_client_that_leaves_while_it_waits_leaves_nothing_behind(rig):
    agents = [*await fill(rig), Agent(rig)]
    await rig.until_metric("limpet_waiting_conversations", 1)
    for agent in agents:
        agent.task.cancel()
    await asyncio.sleep(11)
    await until_nothing_is_held(rig)
    assert await rig.metric("limpet_open_conversations") == 0


@on_virtual_clock
async def test_if_open_conversations_outgrow_the_cache_the_youngest_waits(rig):
    await rig.start([CountingEngine()])
    agents = []
    for _ in range(3):
        agents.append(Agent(rig, 500, adds=500))
        await asyncio.sleep(0.1)
    await asyncio.sleep(25)
    oldest, middle, youngest = (agent.turns for agent in agents)
    assert oldest > middle > youngest
    assert youngest == pytest.approx(KV_TOKENS / 3 / 500, abs=1)


@on_virtual_clock
async def test_a_prefix_that_they_share_counts_once(rig):
    await fill(rig, first=png(2 * LARGE, "shared"))
    copies = [Agent(rig, first=png(2 * LARGE, "shared")) for _ in range(6)]
    await asyncio.sleep(5)
    assert all(copy.turns > 2 for copy in copies)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("rate", "tokens", "is_held"), [(0.25, LARGE, False), (4, 2000, True)])
@on_virtual_clock
async def test_sizes_follow_the_engines_own_counts(rig, stream, rate, tokens, is_held):
    await fill(rig, CountingEngine(rate=rate), tokens=tokens, stream=stream)
    third = Agent(rig, tokens, stream=stream)
    await asyncio.sleep(5)
    assert (third.turns == 0) == is_held


@pytest.mark.parametrize(
    ("priority", "theirs", "takes_room"),
    [("normal", "low", True), ("normal", "normal", True), ("low", "normal", False)],
)
@on_virtual_clock
async def test_priorities_and_shares_come_before_age(rig, priority, theirs, takes_room):
    older, younger = await fill(rig, headers={"x-limpet-priority": theirs})
    ours = {"job": "b", "headers": {"x-limpet-priority": priority}}
    earlier = Agent(rig, 10, **ours)  # It shows that this job's conversations grow too.
    await asyncio.sleep(5)
    earlier.task.cancel()
    await asyncio.sleep(5)
    new = Agent(rig, **ours)
    await asyncio.sleep(3)
    before = older.turns + younger.turns
    await asyncio.sleep(11)
    assert bool(new.turns) == takes_room
    assert older.turns + younger.turns - before == pytest.approx(10 if takes_room else 20, abs=2)


@pytest.mark.parametrize(
    ("engine", "settings", "options"),
    [
        ({"has_size": False}, {}, {}),
        ({"has_hits": False}, {}, {}),
        ({"others": 5}, {}, {}),
        ({"extra": "vllm:external_prefix_cache_hits_total 5\n"}, {}, {}),
        ({}, {"in_order": True}, {}),
        ({}, {"policy": "least-loaded"}, {}),
        ({}, {}, {"pause": 60}),
        ({}, {}, {"window": 2, "adds": LARGE // 2, "tokens": LARGE // 2}),
    ],
)
@on_virtual_clock
async def test_without_evidence_that_waiting_helps_nothing_waits(rig, engine, settings, options):
    vars(counting := CountingEngine()).update(engine)
    agents = await fill(rig, counting, settings, **options)
    agents += (Agent(rig, **options) for _ in range(3))
    await asyncio.sleep(130 if "pause" in options else 10)
    assert all(agent.turns >= 3 and max(agent.waits) < 1 for agent in agents)


@on_virtual_clock
async def test_those_that_wait_go_when_the_evidence_does(rig):
    await fill(rig)
    third = Agent(rig)
    await rig.until_metric("limpet_waiting_conversations", 1)
    rig.engines[0].has_size = False
    await asyncio.sleep(7)
    assert third.turns
    assert "KV cache's size" in (await conversations(rig))["why"]


@on_virtual_clock
async def test_a_new_conversation_goes_to_the_engine_that_has_room(rig):
    await rig.start([CountingEngine("e0"), CountingEngine("e1")])
    agents = []
    for _ in range(5):
        agents.append(Agent(rig))
        await asyncio.sleep(6)
    assert [agent.turns > 2 for agent in agents] == [True] * 4 + [False]


@pytest.mark.parametrize("in_order", [False, True])
@on_virtual_clock
async def test_a_floods_requests_about_one_page_leave_together(rig, in_order):
    await rig.start(1, max_in_flight=1, queue_timeout=600, in_order=in_order)
    [engine] = rig.engines
    logo = png(100, "logo")
    asked = [(question, page) for question in range(3) for page in range(12)]
    tasks = [rig.ask_soon(seconds=5)]
    for question, page in asked:
        await asyncio.sleep(0.01)
        body = chat(logo, png(1000, str(page)), text=str(question), asked=[question, page])
        tasks.append(rig.post_soon(body))
    await asyncio.gather(*tasks)
    order = [tuple(json.loads(got.body)["asked"]) for got in engine.received[1:]]
    assert order == (asked if in_order else sorted(asked, key=lambda each: each[::-1]))


@on_virtual_clock
async def test_no_request_passes_one_that_has_waited_for_five_minutes(rig):
    await rig.start(1, max_in_flight=1, queue_timeout=600)
    [engine] = rig.engines
    tasks = [rig.ask_soon(png(1000, "first"), seconds=305, name="first")]
    for delay, name, page in [(1, "a", "a"), (1, "b", "b"), (1, "c", "c"), (200, "a again", "a")]:
        await asyncio.sleep(delay)
        tasks.append(rig.ask_soon(png(1000, page), name=name))
    await asyncio.gather(*tasks)
    names = [json.loads(got.body)["name"] for got in engine.received]
    assert names == ["first", "a", "b", "c", "a again"]
