import asyncio
import time

import pytest
from aiohttp import web

from tests.bodies import chat, image
from tests.router.faults import die_on_request, hang_up_on_request, until_nothing_is_held
from tests.router.rig import in_both_modes, in_one_process, placed
from tests.router.timed import on_virtual_clock
from tests.waiting import until

WORKERS = 2

BACKGROUND = {"input": "Think.", "background": True}


def deliveries(rig):
    return sum(len(engine.received) for engine in rig.engines)


@in_both_modes
async def test_requests_on_a_killed_engine_succeed_on_the_next_in_their_ranking(rig):
    await rig.start(4)
    await rig.show_that_images_repeat()
    victim = rig.engines[0]
    victim.hold()
    at_home = rig.images_at_home_on(victim)
    images = [next(at_home) for _ in range(4)]
    replies = [rig.post_soon(chat(content)) for content in images]
    await until(lambda: victim.open_requests == 4)
    victim.kill()
    for content, reply in zip(images, await asyncio.gather(*replies), strict=True):
        assert (reply.status, *placed(reply)) == (200, rig.ranking(content)[1].name, "failover")
    await until_nothing_is_held(rig)


@pytest.mark.parametrize("framing", [{"Content-Length": "100"}, {}])
async def test_a_request_moves_until_a_byte_of_its_reply_is_relayed(rig, framing):
    await rig.start()
    home, second, _ = rig.ranking(image(1))

    async def answer(request):
        response = web.StreamResponse(headers=framing)
        await response.prepare(request)
        await response.write(b'{"half' if framing else b"")
        await asyncio.sleep(0.05)
        request.transport.abort()
        return response

    home.answer = answer
    assert await (await rig.post(chat(image(1)))).json() == {"engine": second.name}


@pytest.mark.parametrize("warm", [False, True])
async def test_a_poisonous_request_kills_two_engines_at_most(rig, warm):
    await rig.start(4)
    for engine in rig.engines:
        if warm:
            await rig.post(chat(next(rig.images_at_home_on(engine))))
            engine.received.clear()
        die_on_request(engine)
    reply = await rig.post(chat(image(1)))
    assert (reply.status, reply.headers["x-should-retry"], deliveries(rig)) == (502, "false", 2)


async def test_refused_connections_are_not_deaths(rig):
    await rig.start(5, health_interval=60)
    *dead, dying, last = rig.ranking(image(1))
    for engine in dead:
        engine.kill()
    die_on_request(dying)
    reply = await rig.post(chat(image(1)))
    assert (reply.status, placed(reply)[0]) == (200, last.name)


@on_virtual_clock
async def test_a_pooled_connection_that_closes_as_it_is_reused_is_never_seen(rig):
    await rig.start(3)
    home, used = rig.ranking(image(1))[0], set()

    async def answer(request):
        if request.protocol in used:
            request.transport.abort()
        used.add(request.protocol)
        return await home.ok(request)

    home.answer = answer
    for _ in range(10):
        reply = await rig.post(chat(image(1)))
        assert (reply.status, *placed(reply)) == (200, home.name, "home")
    assert len(home.received) > 10


@pytest.mark.parametrize("status", [None, 500, 503])
async def test_a_delivered_background_request_is_never_sent_again(rig, status):
    await rig.start()
    for engine in rig.engines:
        engine.fail_with(status) if status else hang_up_on_request(engine)
    reply = await rig.post(BACKGROUND, path="/v1/responses")
    assert (reply.status, deliveries(rig)) == (status or 502, 1)


async def test_a_background_request_that_was_not_delivered_moves(rig):
    await rig.start(2, health_interval=60)
    first, _ = placed(await rig.post(BACKGROUND, path="/v1/responses"))
    next(engine for engine in rig.engines if engine.name == first).kill()
    assert (await rig.post(BACKGROUND, path="/v1/responses")).status == 200


@pytest.mark.parametrize("status", [400, 401, 413, 422])
async def test_a_4xx_passes_through(rig, status):
    await rig.start()
    home = rig.ranking(image(1))[0]
    home.fail_with(status)
    reply = await rig.post(chat(image(1)))
    assert (reply.status, await reply.json()) == (status, {"error": {"message": home.name}})
    assert deliveries(rig) == 1


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_engine_is_passed_over_and_never_ejected(rig, status):
    await rig.start()
    first, second, third = rig.ranking(image(1))
    first.fail_with(status)
    second.fail_with(status)
    for _ in range(10):
        assert placed(await rig.post(chat(image(1))))[0] == third.name
    assert await rig.metric("limpet_engine_healthy") == 3
    assert await rig.metric("limpet_retries_total", cause="busy") == 20


async def test_when_all_are_busy_a_request_backs_off_and_then_goes_through(rig):
    await rig.start(2)
    for engine in rig.engines:
        engine.fail_with(429)
    reply = rig.post_soon(chat(image(1)))
    began = time.monotonic()
    await until(lambda: deliveries(rig) >= 6)
    assert time.monotonic() - began > 0.2  # two back-offs, which a busy machine only lengthens
    rig.engines[1].answer = rig.engines[1].ok
    assert (await reply).status == 200


async def test_bad_images_are_tried_twice_and_eject_nobody(rig):
    await rig.start()
    for engine in rig.engines:
        engine.fail_with(500)
    replies = await asyncio.gather(*(rig.post(chat(image(seed))) for seed in range(100)))
    assert {reply.status for reply in replies} == {500}
    assert (deliveries(rig), await rig.metric("limpet_engine_healthy")) == (200, 3)


async def test_the_only_engines_error_passes_through_at_once(rig):
    await rig.start(1)
    rig.engines[0].fail_with(500)
    assert ((await rig.post(chat())).status, deliveries(rig)) == (500, 1)


@in_both_modes
async def test_an_engine_that_fails_everything_is_ejected_until_it_recovers(rig):
    await rig.start()
    broken = rig.ranking(image(1))[0]
    broken.fail_with(500)
    while not await rig.metric("limpet_ejections_total", engine=broken.name):
        assert (await rig.post(chat(image(1)))).status == 200

    async def is_back():
        return placed(await rig.post(chat(image(1)))) == (broken.name, "home")

    broken.answer = broken.ok
    await until(is_back)
    await rig.until_healthy(3)


@in_one_process
async def test_a_hung_engine_takes_little_traffic_and_times_out(rig, silence_clock):
    await rig.start(request_timeout=0.1, health_interval=2)
    hung = rig.ranking(image(1))[0]
    hung.hold()
    stuck = [rig.post_soon(chat(image(1))) for _ in range(5)]
    await until(lambda: hung.open_requests == 5)
    assert {(await rig.post(chat(image(1)))).status for _ in range(10)} == {200}
    silence_clock.now += 0.2
    assert [reply.status for reply in await asyncio.gather(*stuck)] == [504] * 5
    await until(lambda: hung.open_requests == 0)


async def test_an_engine_that_does_not_even_read_times_out(rig):
    await rig.start(1, request_timeout=0.3)
    rig.engines[0].reads = False
    assert (await rig.post(chat(image(1, 20_000_000)))).status == 504
    await until_nothing_is_held(rig)


@in_one_process
async def test_an_engine_that_serves_some_while_others_time_out_is_only_busy(rig, silence_clock):
    await rig.start(1, request_timeout=0.1)
    [engine] = rig.engines
    engine.hold()
    slow = [rig.post_soon(chat()) for _ in range(5)]
    await until(lambda: engine.open_requests == 5)
    engine.answer = engine.ok
    assert (await rig.post(chat())).status == 200
    silence_clock.now += 0.2
    assert {reply.status for reply in await asyncio.gather(*slow)} == {504}
    assert await rig.metric("limpet_engine_healthy") == 1
