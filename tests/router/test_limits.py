"""How much the router holds back, with default settings, on a virtual clock."""

import asyncio
from collections import Counter

import pytest

from limpet.tools.bench.sharing.loads import LOADS
from limpet.tools.bench.sharing.throughput import measure_throughput
from tests.bodies import chat
from tests.router.rig import ADMIN_KEY
from tests.router.timed import TimedEngine, on_virtual_clock

LOW = {"x-limpet-priority": "low"}
CLIENTS = [{"name": name, "api_key": name} for name in "ab"]
A, B = ({"Authorization": f"Bearer {name}"} for name in "ab")


@pytest.mark.parametrize("load", LOADS)
def test_the_queue_costs_a_lone_client_nothing(load):
    scale = 1 / 2 if load == "rl" else 1 / 16  # only several engines can be loaded unevenly
    rates = measure_throughput(load, scale=scale, ways=["flood", "default"]).rates
    assert rates["default"] >= 0.95 * rates["flood"]


@pytest.mark.parametrize("headers", [{}, LOW])
@pytest.mark.parametrize("silent", [1, 4])
@on_virtual_clock
async def test_an_engine_whose_gauges_fail_does_not_take_the_backlog(rig, silent, headers):
    for engine in (await rig.start(4, seats=4)).engines[:silent]:
        engine.report = lambda: ""
    results = await asyncio.gather(*(rig.ask(headers=headers, seconds=4) for _ in range(240)))
    assert max(Counter(each.engine for each in results).values()) < 1.15 * 60


@pytest.mark.parametrize("after", [0.05, 4, 30])
@on_virtual_clock
async def test_a_question_waits_only_for_what_is_already_running(rig, after):
    await rig.start(2, seats=4)
    job = [rig.ask_soon(headers=LOW, seconds=8) for _ in range(60)]
    await asyncio.sleep(after)
    question = await rig.ask(seconds=1)
    assert (question.is_whole, question.seconds < 12) == (True, True)
    assert max(each.seconds for each in await asyncio.gather(*job)) < 1.05 * 8 * 8


@on_virtual_clock
async def test_a_limit_from_a_quick_job_is_forgotten_before_a_slow_one(rig):
    await rig.start(1, seats=4)
    await asyncio.gather(*(rig.ask(headers=LOW, seconds=0.05) for _ in range(300)))
    await asyncio.sleep(90)
    for _ in range(60):
        rig.ask_soon(headers=LOW, seconds=8)
    await asyncio.sleep(4)
    assert (await rig.ask(seconds=1)).seconds < 12


@on_virtual_clock
async def test_a_slow_engine_gets_less_of_a_backlog(rig):
    await rig.start([TimedEngine("quick", 8), TimedEngine("slow", 8, slowness=4)])
    results = await asyncio.gather(*(rig.ask(seconds=2) for _ in range(400)))
    assert Counter(each.engine for each in results)["slow"] < 110
    assert rig.now < 110  # an even split would take 200 s, and a perfect one 80


@on_virtual_clock
async def test_an_engine_that_joins_takes_part_of_a_backlog(rig):
    await rig.start(1, seats=8, admin_key=ADMIN_KEY)
    job = [rig.ask_soon(seconds=4) for _ in range(200)]
    await asyncio.sleep(10)
    rig.callback((new := await TimedEngine("new", 8).start()).kill)
    await rig.admin("POST", "engines", json={"url": f"127.0.0.1:{new.port}", "name": "new"})
    assert 70 < Counter(each.engine for each in await asyncio.gather(*job))["new"] < 110


@pytest.mark.parametrize("engines_with_adapter", [2, 3, 4])
@on_virtual_clock
async def test_equal_clients_get_equal_shares_whichever_engines_have_their_model(
    rig, engines_with_adapter
):
    engines = [TimedEngine(f"e{number}", 4) for number in range(4)]
    for engine in engines[:engines_with_adapter]:
        engine.models = ["m", "adapter"]
    await rig.start(engines, clients=CLIENTS)
    of_a = rig.backlog(120, headers=A, seconds=2)
    await asyncio.sleep(5)
    of_b = rig.backlog(40, headers=B, seconds=2, model="adapter")
    await asyncio.sleep(10)
    of_a.clear(), of_b.clear()
    await asyncio.sleep(40)
    assert len(of_b) / (len(of_a) + len(of_b)) == pytest.approx(0.5, abs=0.05)
    assert len(of_a) + len(of_b) > 0.95 * 16 * 40 / 2


@on_virtual_clock
async def test_routes_that_run_no_model_never_wait(rig):
    await rig.start(1, max_in_flight=1, admin_key=ADMIN_KEY)
    rig.backlog(5, seconds=30)
    await asyncio.sleep(1)
    assert (await rig.post(chat(), path="/tokenize")).status == 200
    assert (await rig.client.get("/version")).status == 200
    assert rig.now < 1.1


@on_virtual_clock
async def test_saturation_reads_full_only_when_the_engines_are(rig):
    await rig.start(1, seats=64)
    rig.backlog(60, headers=LOW, seconds=20)
    for _ in range(20):  # while the limit grows, and requests wait for it
        await asyncio.sleep(0.25)
        assert await rig.metric("limpet_model_saturation") == 0
    rig.backlog(60, headers=LOW, seconds=20)
    await asyncio.sleep(5)
    assert await rig.metric("limpet_model_saturation") == 1


@on_virtual_clock
async def test_the_timeout_starts_only_when_busy_engines_go_down(rig):
    await rig.start(1, seats=2, queue_timeout=5)
    job = [rig.ask_soon(headers=LOW, seconds=20) for _ in range(20)]
    await asyncio.sleep(50)
    assert [task.result().status for task in job if task.done()] == [200] * 4
    rig.engines[0].health = 500
    await asyncio.sleep(8)
    assert Counter(task.result().status for task in job if task.done())[503] >= 10


@pytest.mark.parametrize(
    ("headers", "fields", "passed"),
    [
        (LOW, {}, "1"),
        ({}, {}, None),
        (LOW, {"priority": 5}, None),
        (LOW | {"X-Vllm-Priority": "7"}, {}, "7"),
    ],
)
@on_virtual_clock
async def test_vllm_is_told_a_priority_unless_the_request_has_its_own(rig, headers, fields, passed):
    [engine] = (await rig.start(1)).engines
    await rig.ask(headers=headers, **fields)
    assert engine.received[0].headers.get("X-Vllm-Priority") == passed
