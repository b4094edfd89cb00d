"""Who goes next when requests wait, and what a wait may and may not cost them."""

import asyncio
import json
from collections import Counter

from aiohttp import web

from tests.bodies import chat, image, user
from tests.router.rig import ADMIN_KEY, in_both_modes
from tests.waiting import until

CLIENTS = [
    {"name": "people", "api_key": "people-key", "priority": "high"},
    {"name": "a", "api_key": "a-key"},
    {"name": "b", "api_key": "b-key"},
    {"name": "heavy", "api_key": "heavy-key", "weight": 3},
]


def seat(engine, seats):
    """Makes the engine report as vLLM does, with so many running and the rest waiting."""

    class Seated(type(engine)):
        @property
        def metrics(self):
            running = min(seats, self.open_requests)
            return (
                f"vllm:num_requests_running {running}\n"
                f"vllm:num_requests_waiting {self.open_requests - running}\n"
            )

    engine.__class__ = Seated


def ask(rig, client, priority=None, **fields):
    headers = {"Authorization": f"Bearer {client}-key"}
    headers |= {"x-limpet-priority": priority} if priority else {}
    return rig.post_soon(chat(who=priority or client, **fields), headers=headers)


async def order_of(rig, asks, usage=lambda who: 100):
    """Lines the requests up behind a pause, and returns whose each turn was."""

    async def answer(request):
        who = json.loads(rig.engines[0].received[-1].body)["who"]
        return web.json_response({"usage": {"prompt_tokens": 1, "completion_tokens": usage(who)}})

    await rig.start(1, max_in_flight=1, clients=CLIENTS, admin_key=ADMIN_KEY)
    rig.engines[0].answer = answer
    await rig.admin("POST", "pause")
    replies = []
    for count, *arguments in asks:
        replies += [ask(rig, *arguments) for _ in range(count)]
        await rig.until_metric("limpet_queued_requests", len(replies))
    await rig.admin("POST", "resume")
    assert {reply.status for reply in await asyncio.gather(*replies)} == {200}
    return [json.loads(got.body)["who"] for got in rig.engines[0].received]


@in_both_modes
async def test_a_higher_priority_goes_first(rig):
    order = await order_of(rig, [(3, "a", "low"), (3, "a", "normal"), (3, "people")])
    assert order == ["people"] * 3 + ["normal"] * 3 + ["low"] * 3


async def test_every_lower_priority_keeps_a_small_share(rig):
    order = await order_of(rig, [(10, "a", "low"), (10, "a", "normal"), (70, "people")])
    assert Counter(order[:64]) == {"people": 58, "normal": 3, "low": 3}


async def test_clients_share_by_tokens_and_not_by_sockets(rig):
    order = await order_of(rig, [(100, "a"), (10, "b")], {"a": 100, "b": 400}.get)
    assert Counter(order[:25]) == {"a": 20, "b": 5}


async def test_a_weight_scales_a_share(rig):
    order = await order_of(rig, [(30, "a"), (30, "heavy")])
    assert Counter(order[:20]) == {"a": 5, "heavy": 15}


async def test_a_request_is_planned_when_it_leaves_the_queue(rig):
    """Copies that all arrived before the first was sent still find the engine that it went to."""
    await rig.start(3, admin_key=ADMIN_KEY)
    for engine in rig.engines:
        seat(engine, 100)
    for number in range(600):  # so that the router expects no repeats
        await rig.post(chat(image(number)))
    await rig.admin("POST", "pause")
    copies = [rig.post_soon(chat(image("prompt"))) for _ in range(4)]
    await rig.until_metric("limpet_queued_requests", 4)
    await rig.admin("POST", "resume")
    assert len({reply.headers["x-limpet-engine"] for reply in await asyncio.gather(*copies)}) == 1


async def test_a_pinned_request_of_low_priority_is_not_starved(rig):
    await rig.start(2, max_in_flight=1, admin_key=ADMIN_KEY)
    await rig.admin("POST", "pause")
    pinned = {"messages": [user({"type": "image_url", "uuid": "a"})]}
    replies = [rig.post_soon(pinned, headers={"x-limpet-priority": "low"})]
    replies += [rig.post_soon(chat(number=number)) for number in range(120)]
    await rig.until_metric("limpet_queued_requests", 121)
    await rig.admin("POST", "resume")
    await asyncio.gather(*replies)
    [turn] = [n for e in rig.engines for n, got in enumerate(e.received) if b"uuid" in got.body]
    assert 0 < turn <= 21


async def test_a_pause_returns_when_the_fleet_is_idle_and_fails_no_request(rig):
    await rig.start(1, admin_key=ADMIN_KEY, queue_timeout=0)
    [engine] = rig.engines
    release = engine.hold()
    running = rig.post_soon(chat())
    await until(lambda: engine.open_requests)
    pause = asyncio.create_task(rig.admin("POST", "pause"))
    await rig.until_metric("limpet_paused", 1)
    held = rig.post_soon(chat())
    await rig.until_metric("limpet_queued_requests", 1)
    assert not pause.done()
    release.set()
    assert await pause == (200, {"paused": True, "queued_requests": 1})
    assert (await running).status == 200

    engine.kill()  # as a trainer may, to load new weights
    await rig.until_healthy(0)
    await engine.start()
    await rig.until_healthy(1)
    assert (await rig.admin("POST", "pause"))[0] == 200
    assert len(engine.received) == 1
    assert await rig.admin("POST", "resume") == (200, {"paused": False})
    assert (await held).status == 200


async def test_a_pause_that_is_resumed_early_does_not_claim_an_idle_fleet(rig):
    await rig.start(1, admin_key=ADMIN_KEY)
    rig.engines[0].hold()
    rig.post_soon(chat())
    await until(lambda: rig.engines[0].open_requests)
    pause = asyncio.create_task(rig.admin("POST", "pause"))
    await rig.until_metric("limpet_paused", 1)
    await rig.admin("POST", "resume")
    status, document = await pause
    assert (status, document["error"]["code"]) == (409, "resumed")
