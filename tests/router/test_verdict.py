"""What `/status.json` says of the router's condition, and how it counts requests."""

import time
from types import SimpleNamespace

import pytest

from limpet.router import sliding_counter
from limpet.router.fleet.engine import State
from limpet.router.telemetry import model_health
from tests.bodies import chat
from tests.router.rig import ADMIN_KEY
from tests.waiting import until


@pytest.fixture
def clock(monkeypatch):
    """Adding to `ahead` ages the counts."""
    clock = SimpleNamespace(ahead=0, monotonic=lambda: time.monotonic() + clock.ahead)
    for module in (model_health, sliding_counter):
        monkeypatch.setattr(module, "time", clock)
    return clock


async def status(rig):
    return await (await rig.client.get("/status.json")).json()


async def verdict(rig):
    document = await status(rig)
    return document["verdict"], *document["causes"]


async def send(rig, requests):
    for _ in range(requests):
        await rig.post(chat())


async def test_the_verdict_follows_failures_and_recovers_before_the_window_ends(rig, clock):
    [engine] = (await rig.start(1)).engines
    assert await verdict(rig) == ("serving",)
    engine.fail_with(500)
    await send(rig, 1)
    assert await verdict(rig) == ("degraded", "The last request for m failed with 500.")
    await send(rig, 3)
    assert await verdict(rig) == ("failing", "4 of the last 4 requests for m failed with 500.")
    clock.ahead += 60
    assert await verdict(rig) == ("failing", "4 of the last 4 requests for m failed with 500.")

    engine.answer = engine.ok
    await send(rig, 1)
    document = await status(rig)
    assert (document["verdict"], document["requests"]["failed_share"]) == ("serving", 0.8)
    assert document["engines"][0]["requests"] == document["requests"]

    engine.fail_with(500)
    await send(rig, 1)
    assert await verdict(rig) == ("degraded", "1 of the last 2 requests for m failed with 500.")
    clock.ahead += sliding_counter.WINDOW
    assert await verdict(rig) == ("serving",)


async def test_a_retry_counts_against_its_engine_but_not_the_fleet(rig):
    bad, _ = (await rig.start(2)).engines
    bad.fail_with(500)
    await rig.post(chat(next(rig.images_at_home_on(bad))))
    document = await status(rig)
    tallies = [each["requests"] for each in (document, *document["engines"])]
    counts = [(each["served"], each["failed"], each["retried"]) for each in tallies]
    assert counts == [(1, 0, 1), (0, 0, 1), (1, 0, 0)]
    assert (document["verdict"], sum(document["decisions"].values())) == ("serving", 2)


async def test_a_clients_mistake_or_hang_up_is_no_failure(rig):
    [engine] = (await rig.start(1)).engines
    engine.fail_with(400)
    await send(rig, 3)
    engine.hold()
    held = rig.post_soon(chat())
    await until(lambda: engine.open_requests)
    held.cancel()
    await rig.until_metric("limpet_requests_total", 4)
    document = await status(rig)
    assert document["verdict"] == "serving"
    assert document["requests"] == {
        "served": 0,
        "failed": 0,
        "failed_share": None,
        "refused": 3,
        "abandoned": 1,
        "retried": 0,
    }


async def test_a_request_that_no_engine_took_fails_the_fleet_alone(rig):
    await rig.start(1, admin_key=ADMIN_KEY, queue_timeout=0.05)
    await rig.admin("POST", "engines/e0/drain")
    await send(rig, 1)
    assert await verdict(rig) == (
        "not ready",
        "Every engine is drained.",
        "The last request for m failed with 503.",
    )
    assert (await status(rig))["engines"][0]["requests"]["failed"] == 0


async def test_engines_get_time_to_start_and_a_drained_one_is_not_missed(rig):
    rig.engines = [await rig.new_engine(name) for name in "abc"]
    rig.engines[1].health = rig.engines[2].health = 503
    router = await rig.new_router(healthy=1, admin_key=ADMIN_KEY)
    late = router.fleet.engines[2]
    await until(lambda: late.trouble)
    assert (await verdict(rig))[:2] == ("serving", "2 of 3 engines are not up.")

    late.since -= 3 * 3600
    assert await verdict(rig) == (
        "degraded",
        "2 of 3 engines are not up.",
        "c is starting, not up for 3 h: its health check answered 503.",
    )
    up, _, overdue = (engine["outage_seconds"] for engine in (await status(rig))["engines"])
    assert (up, overdue // 3600) == (None, 3)
    await rig.admin("POST", "engines/c/drain")
    assert (await status(rig))["verdict"] == "serving"


async def test_the_history_keeps_an_hour_and_no_more(rig, clock):
    [engine] = (await rig.start(1)).engines

    async def history_after(minutes):
        async def has_turned():
            history = (await status(rig))["history"]
            return history["requests"][-1] == 0 and history

        clock.ahead += 60 * minutes
        return await until(has_turned)

    engine.fail_with(500)
    await send(rig, 2)
    history = await history_after(10)
    assert history["requests"] == history["failed"] == [2] + [0] * 10
    assert history["mean_wait_seconds"][1:] == [None] * 10
    engine.answer = engine.ok
    await send(rig, 1)
    history = await history_after(55)
    assert (history["requests"], history["failed"]) == ([0] * 4 + [1] + [0] * 55, [0] * 60)


async def test_an_engine_on_trial_is_still_trouble(rig):
    await rig.start(2)
    engine = rig.router.fleet.engines[0]
    engine.state, engine.trouble = State.ON_TRIAL, "its requests time out"
    engine.since -= 300
    cause = "e0 is on-trial, not up for 5 min: its requests time out."
    assert await verdict(rig) == ("degraded", cause)
