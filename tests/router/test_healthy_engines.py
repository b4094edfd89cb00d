"""Engines that look sick and are not, which a router with default settings must keep."""

import asyncio
import errno

import pytest
from aiohttp import web

from limpet.router.upstream.pool import ConnectionPool
from tests.bodies import chat, image
from tests.router.faults import EVENTS
from tests.router.rig import CHAT
from tests.router.sicknesses import (
    SICKNESSES,
    after_tokens,
    ejections,
    stop_answering_health_checks,
)
from tests.router.timed import DONE, TimedEngine, on_virtual_clock


class LlamaCpp(TimedEngine):
    """Of a version with no counter that rises before an answer ends."""

    owner = "llamacpp"

    def report(self):
        gauges = {"processing": self.running, "deferred": self.waiting}
        return "".join(f"llamacpp:requests_{name} {value}\n" for name, value in gauges.items())


@pytest.mark.parametrize("has_metrics", [True, False])
@pytest.mark.parametrize("seconds", [50, 200])
@on_virtual_clock
async def test_a_long_answer_on_one_seat_runs_once(rig, seconds, has_metrics):
    await rig.start([LlamaCpp(f"e{number}", seats=1) for number in range(3)])
    for engine in () if has_metrics else rig.engines:
        engine.report = lambda: ""
    long = rig.ask_soon(seconds=seconds)
    short = await rig.arrivals(0.5, seconds, seconds=0.5)
    assert all(each.is_whole for each in [await long, *short])
    sent = [got for engine in rig.engines for got in engine.received]
    assert (len(sent), ejections(rig)) == (len(short) + 1, [0, 0, 0])


@pytest.mark.parametrize(
    ("seats", "rate", "fields"),
    [
        (128, 2, {"seconds": 1, "stream": True}),
        (128, 0.1, {"seconds": 150}),  # long answers, of which nothing shows until their end
        (128, 0.1, {"seconds": 70, "stream": True}),  # 9 s between tokens
        (2, 1, {"seconds": 20}),  # far more than it can serve
        (128, 2, {"seconds": 30, "patience": 5}),  # every client gives up
        (128, 2, {"seconds": 8, "patience": 3, "stream": True}),
    ],
)
@on_virtual_clock
async def test_a_healthy_fleet_is_left_alone(rig, seats, rate, fields):
    await rig.start(4, seats)
    results = await rig.arrivals(rate, 60, **fields)
    assert ejections(rig) == [0, 0, 0, 0]
    assert sum(len(engine.received) for engine in rig.engines) == len(results)


@on_virtual_clock
async def test_an_image_that_fails_anywhere_does_not_eject_its_home(rig):
    def fail_on_poison(engine):
        fail = SICKNESSES["an error after a token"](engine)
        return lambda request, fields: (fail if "poison" in fields else engine.generate)(
            request, fields
        )

    for engine in (await rig.start(4)).engines:
        engine.work = fail_on_poison(engine)
    poisoned = rig.arrivals(5, 20, content=image("poison"), poison=True, stream=True)
    await asyncio.gather(poisoned, rig.arrivals(2, 20, stream=True))
    assert ejections(rig) == [0, 0, 0, 0]


@pytest.mark.parametrize(("pause", "ejected"), [(40, 0), (10_000, 1)])
@on_virtual_clock
async def test_streams_that_pause_eject_an_engine_only_if_they_never_go_on(rig, pause, ejected):
    async def go_on(response):
        await asyncio.sleep(pause)
        await response.write(DONE)

    slow = (await rig.start(2)).engines[0]
    pausing = after_tokens(20, go_on)(slow)
    slow.work = lambda request, fields: (pausing if "seconds" in fields else slow.generate)(
        request, fields
    )
    rig.callback(asyncio.create_task(rig.arrivals(2, 110, seconds=0.1, stream=True)).cancel)
    await asyncio.sleep(110)
    assert min(1, rig.seen[0].ejections) == ejected


@on_virtual_clock
async def test_a_client_that_reads_slowly_is_not_a_stalled_stream(rig):
    async def flood(request, fields):
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        while "flood" in fields:
            await response.write(b'data: {"text": "%b"}\n\n' % (b"a" * 2**18))
        return response

    await rig.start(2)
    home, _ = rig.ranking(image(1))
    home.work = lambda request, fields: (flood if "flood" in fields else home.generate)(
        request, fields
    )
    for _ in range(3):
        body = chat(image(1), stream=True, flood=True)
        await rig.enter_async_context(rig.client.post(CHAT, json=body))
    await rig.arrivals(1, 30, content=image(1), stream=True)
    assert ejections(rig) == [0, 0]


@on_virtual_clock
async def test_a_draining_engine_finishes_its_requests(rig):
    await rig.start(2)
    home, _ = rig.ranking(image(1))
    result = rig.ask_soon(image(1), seconds=12)
    await asyncio.sleep(0.1)
    home.health = 503
    assert (await result).engine == home.name


@on_virtual_clock
async def test_an_engine_that_streams_stays_up_though_its_health_checks_time_out(rig):
    await rig.start(2)
    home, _ = rig.ranking(image(1))
    joined = [engine.since for engine in rig.seen]
    stop_answering_health_checks(home)
    await rig.arrivals(0.5, 50, content=image(1), seconds=10, stream=True)
    assert [engine.since for engine in rig.seen] == joined


@on_virtual_clock
async def test_a_lack_of_file_descriptors_is_not_the_engines_fault(rig, monkeypatch):
    await rig.start(2)
    starved, loop = rig.ranking(image(1))[0], asyncio.get_running_loop()
    joined, connect = [engine.since for engine in rig.seen], loop.create_connection

    async def fail_to_connect(factory, *address, **options):
        if address[1:] == (starved.port,):
            raise OSError(errno.EMFILE, "Too many open files")
        return await connect(factory, *address, **options)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "create_connection", fail_to_connect)
        patch.setattr(ConnectionPool, "reuse", lambda *_: None)
        result = rig.ask_soon(image(1))
        await asyncio.sleep(90)
    assert (await result).engine == starved.name
    assert [engine.since for engine in rig.seen] == joined


@on_virtual_clock
async def test_frequent_health_checks_shorten_no_other_time(rig):
    await rig.start(2, health_interval=0.2)
    await rig.ask(seconds=24, stream=True)  # 3 s to its first token
    assert (ejections(rig), [engine.probes for engine in rig.engines]) == ([0, 0], [0, 0])
