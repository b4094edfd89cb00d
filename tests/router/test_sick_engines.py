"""Faults that `/health` does not show, through real sockets."""

import asyncio
import errno
from itertools import count

import aiohttp
import pytest
from aiohttp import web

from limpet.router.fleet import prober
from limpet.router.upstream.pool import Pool
from tests.bodies import chat, image
from tests.router.faults import EVENTS, stream, until_nothing_is_held
from tests.router.rig import CHAT, FakeEngine, placed
from tests.waiting import until

TOKEN, DONE = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n', b"data: [DONE]\n\n"
SEEDS = count(1000)


def cut_streams(engine):
    async def cut(request):
        await asyncio.sleep(0.005)  # so that the token is relayed first
        request.transport.abort()

    stream(engine, TOKEN, cut)


def stop_answering_probes(engine):
    """Returns a list of the probes that it has ignored so far."""
    handle, ignored = engine._server.request_handler, []

    async def ignore_probes(request):
        if request.path == "/health":
            ignored.append(request)
            await asyncio.Event().wait()
        return await handle(request)

    engine._server.request_handler = ignore_probes
    for connection in engine._server.connections:
        connection._request_handler = ignore_probes
    return ignored


async def is_served(rig, patience=0.3):
    try:
        async with asyncio.timeout(patience):
            return (await rig.post(chat(image(next(SEEDS)), stream=True))).status == 200
    except (TimeoutError, aiohttp.ClientError):
        return False


async def send_until(rig, condition, patience=0.3):
    """Returns how many requests failed meanwhile."""
    failed = 0
    while not condition():
        failed += (await asyncio.gather(*(is_served(rig, patience) for _ in range(12)))).count(
            False
        )
    return failed


@pytest.mark.parametrize("sicken", [FakeEngine.hold, cut_streams, lambda e: e.fail_with(404)])
async def test_a_sick_engine_is_ejected_tried_at_no_cost_and_let_back(rig, sicken):
    await rig.start(4)
    sick, seen = rig.engines[0], rig.router.fleet.engines[0]
    sicken(sick)
    await send_until(rig, lambda: seen.ejections)
    assert await send_until(rig, lambda: seen.ejections >= 2, patience=20) == 0
    assert seen.trouble
    sick.answer = sick.ok
    assert await send_until(rig, lambda: seen.healthy, patience=20) == 0
    assert (seen.trouble, await rig.metric("limpet_ejections_total")) == ("", seen.ejections)
    await until_nothing_is_held(rig)


async def test_at_most_half_of_a_fleet_is_ejected(rig):
    await rig.start(3)
    engines = rig.router.fleet.engines
    for engine, seen in zip(rig.engines[:2], engines, strict=False):
        engine.fail_with(500)
        await send_until(rig, lambda seen=seen: seen.ejections or len(seen.record.faults) > 30)
    await send_until(rig, lambda: engines[0].ejections > 1)
    assert [engine.ejections for engine in engines[1:]] == [0, 0]


async def test_an_ejected_engine_serves_when_no_other_can(rig):
    await rig.start(2)
    fleet = rig.router.fleet
    fleet.eject(fleet.engines[0], "a test", pause=1000)
    rig.engines[1].kill()
    assert placed(await rig.post(chat()))[0] == "e0"


@pytest.mark.parametrize(("fields", "tries"), [({}, 2), ({"model": "an alias"}, 1)])
async def test_a_404_is_tried_elsewhere_once_if_the_engine_lists_the_model(rig, fields, tries):
    await rig.start()
    for engine in rig.engines:
        engine.fail_with(404)
    assert (await rig.post(chat(**fields))).status == 404
    assert sum(len(engine.received) for engine in rig.engines) == tries


@pytest.mark.parametrize("fault", ["frozen", "stopped"])
async def test_requests_move_on_from_an_engine_that_is_down_and_silent(rig, fault):
    await rig.start(2)
    for engine in rig.engines:
        engine.hold()
    background = rig.post_soon({"input": "Think.", "background": True}, path="/v1/responses")
    victim = await until(lambda: next((e for e in rig.engines if e.open_requests), None))
    [other] = set(rig.engines) - {victim}
    other.answer = other.ok
    while victim.open_requests < 2:
        stuck = rig.post_soon(chat(image(next(SEEDS))))
        await until(lambda stuck=stuck: stuck.done() or victim.open_requests == 2)
    if fault == "frozen":
        stop_answering_probes(victim)
    else:
        victim.health = 503
    assert placed(await stuck)[0] == other.name
    assert await rig.metric("limpet_retries_total", cause="silent") == 1
    assert not background.done()


async def test_a_draining_engine_finishes_its_requests(rig):
    await rig.start(2, health_interval=0.5)
    home = rig.ranking(image(1))[0]
    release = home.hold()
    reply = rig.post_soon(chat(image(1)))
    await until(lambda: home.open_requests)
    home.health = 503
    await rig.until_healthy(1)
    await asyncio.sleep(0.3)  # two sweeps, in which nothing must happen
    release.set()
    assert placed(await reply)[0] == home.name


async def test_an_engine_that_streams_stays_up_though_its_probes_time_out(rig, monkeypatch):
    async def answer(request):
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        while True:  # a token at each turn of the loop, so that one comes during every probe
            await response.write(TOKEN)
            await asyncio.sleep(0)

    await rig.start(1)
    rig.engines[0].answer = answer
    seen = rig.router.fleet.engines[0]
    joined = seen.since
    async with rig.client.post(CHAT, json=chat(stream=True)) as reply:
        monkeypatch.setattr(prober, "_PATIENCE", 0.2)
        ignored = stop_answering_probes(rig.engines[0])
        while len(ignored) < 3:
            assert await reply.content.readany()
        assert (seen.state, seen.since) == ("up", joined)


async def test_a_lack_of_file_descriptors_is_not_the_engines_fault(rig, monkeypatch):
    await rig.start(2)
    starved, loop = rig.ranking(image(1))[0], asyncio.get_running_loop()
    joined = [engine.since for engine in rig.router.fleet.engines]
    refused, connect = [], loop.create_connection

    async def fail_to_connect(factory, *address, **options):
        if address[1:] == (starved.port,):
            refused.append(loop.time())
            raise OSError(errno.EMFILE, "Too many open files")
        return await connect(factory, *address, **options)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "create_connection", fail_to_connect)
        patch.setattr(Pool, "reuse", lambda *_: None)
        reply = rig.post_soon(chat(image(1)))
        await until(lambda: refused and refused[-1] - refused[0] > 1.5)  # longer than a freeze
    assert placed(await reply)[0] == starved.name
    assert [engine.since for engine in rig.router.fleet.engines] == joined


async def test_a_client_that_leaves_at_the_last_event_keeps_its_usage(rig):
    usage = b'data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 1}}\n\n'
    await rig.start(1)
    stream(rig.engines[0], TOKEN, usage + DONE, lambda _: asyncio.Event().wait())
    async with rig.client.post(CHAT, json=chat(stream=True)) as reply:
        await reply.content.readuntil(DONE)
        reply.close()
    await rig.until_metric("limpet_client_prompt_tokens_total", 7)
    assert await rig.metric("limpet_requests_total", status="200") == 1
