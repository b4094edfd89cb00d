"""Faults that `/health` does not show, met by a router with default settings on a virtual clock."""

import asyncio
import errno
from functools import partial

import pytest
from aiohttp import web

from limpet.router.upstream.pool import Pool
from tests.bodies import chat, data_url, image
from tests.router.faults import EVENTS, until_nothing_is_held
from tests.router.rig import CHAT
from tests.router.timed import DONE, TimedEngine, on_virtual_clock

ERROR = b'data: {"error": {"message": "no", "code": 500}}\n\n'


async def hang(*_):
    await asyncio.Event().wait()


async def send_only_comments(request, _):
    response = web.StreamResponse(headers=EVENTS)
    await response.prepare(request)
    while True:
        await response.write(b": keep-alive\n\n")
        await asyncio.sleep(2)


def refusal(status, message="no", after=0):
    async def refuse(*_):
        await asyncio.sleep(after)
        return web.json_response({"error": {"message": message}}, status=status)

    return refuse


def after_tokens(tokens, then):
    return lambda engine: partial(engine.generate, tokens=tokens, then=then)


def cut_streams(engine):
    async def work(request, fields):
        async def cut(_):
            await asyncio.sleep(0.01)
            request.transport.abort()

        return await engine.generate(request, fields, 1, cut)

    return work


def hang_on_images(engine):
    return lambda request, fields: (hang if "seconds" in fields else engine.generate)(
        request, fields
    )


SICKNESSES = {
    "an error after a token": after_tokens(1, lambda response: response.write(ERROR + DONE)),
    "a freeze after five tokens": after_tokens(5, hang),
    "a cut": cut_streams,
    "only comments": lambda _: send_only_comments,
    "a hang": lambda _: hang,
    "a hang that spares probes": hang_on_images,
    "404": lambda _: refusal(404),
    "500": lambda _: refusal(500),
}


def stop_answering_health_checks(engine):
    handle = engine._server.request_handler

    async def ignore_checks(request):
        return await (hang if request.path == "/health" else handle)(request)

    engine._server.request_handler = ignore_checks
    for connection in engine._server.connections:
        connection._request_handler = ignore_checks


def ejections(rig):
    return [engine.ejections for engine in rig.seen]


@pytest.mark.parametrize("sickness", SICKNESSES)
@on_virtual_clock
async def test_a_sick_engine_is_ejected_tried_at_no_cost_and_let_back(rig, sickness):
    sick = (await rig.start(4)).engines[0]
    sick.work = SICKNESSES[sickness](sick)
    results = await rig.arrivals(2, 120, seconds=1, stream=True, patience=30)
    settled = 80 if sickness == "a hang that spares probes" else 30  # five clients must give up
    assert [each for each in results if each.sent > settled and not each.is_whole] == []
    assert rig.seen[0].trouble
    assert ejections(rig)[1:] == [0, 0, 0]

    sick.work = sick.generate
    assert all(each.is_whole for each in await rig.arrivals(0.5, 90, seconds=1, stream=True))
    assert (rig.seen[0].state, rig.seen[0].trouble) == ("up", "")
    await until_nothing_is_held(rig)


@pytest.mark.parametrize("sickness", ["only comments", "a hang", "404", "500"])
@on_virtual_clock
async def test_a_patient_client_never_notices_a_fault_before_any_output(rig, sickness):
    sick = (await rig.start(2)).engines[0]
    sick.work = SICKNESSES[sickness](sick)
    results = await rig.arrivals(2, 20, seconds=1, stream=True)
    assert all(each.is_whole and each.seconds < 90 for each in results)
    assert sick.received


@pytest.mark.parametrize("has_metrics", [True, False])
@pytest.mark.parametrize("is_streamed", [True, False])
@on_virtual_clock
async def test_a_lone_request_moves_on_from_a_hung_engine(rig, is_streamed, has_metrics):
    await rig.start(2)
    home, other = rig.ranking(image(1))
    home.work = hang
    if not has_metrics:
        home.report = other.report = lambda: ""
        await asyncio.sleep(6)
    result = await rig.ask(image(1), stream=is_streamed)
    assert (result.is_whole, result.engine) == (True, other.name)
    assert result.seconds < 90


@on_virtual_clock
async def test_a_stream_that_freezes_ends_with_an_error_once_its_engine_is_out(rig):
    await rig.start(2)
    home, _ = rig.ranking(image(1))

    async def freeze(_):
        home.work = hang
        await hang()

    home.work = after_tokens(5, freeze)(home)
    result = await rig.ask(image(1), stream=True)
    assert (result.is_whole, result.seconds < 90) == (False, True)
    assert await rig.metric("limpet_requests_total", status="504") == 1


@on_virtual_clock
async def test_a_sleeping_engine_is_sent_nothing_and_strands_nothing(rig):
    sleeper, other = (await rig.start(2)).engines
    sleeper.awake.clear()
    before_it_was_read = await rig.arrivals(4, 6, seconds=1)
    assert all(each.is_whole and each.seconds < 7 for each in before_it_was_read)
    assert (rig.seen[0].state, rig.seen[0].ejections) == ("asleep", 0)
    sleeper.received.clear()
    assert {each.engine for each in await rig.arrivals(2, 30)} == {other.name}
    assert not sleeper.received

    sleeper.awake.set()
    await asyncio.sleep(1)
    assert {each.engine for each in await rig.arrivals(10, 3)} == {sleeper.name, other.name}


@on_virtual_clock
async def test_requests_outwait_a_fleet_that_is_all_asleep(rig):
    await rig.start(2, queue_timeout=10)
    for engine in rig.engines:
        engine.awake.clear()
    early = rig.ask_soon()
    await asyncio.sleep(10)
    late = rig.ask_soon()
    await asyncio.sleep(100)
    assert (await rig.client.get("/ready")).status == 200
    assert (await rig.post(chat(), path="/tokenize")).status == 200
    rig.engines[0].awake.set()
    results = await asyncio.gather(early, late)
    assert all(each.is_whole and each.sent + each.seconds < 113 for each in results)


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


@on_virtual_clock
async def test_an_engine_that_fails_its_one_popular_image_and_a_probe_is_ejected(rig):
    await rig.start(2)
    home, other = rig.ranking(image(1))
    home.work = SICKNESSES["an error after a token"](home)
    others = rig.arrivals(1, 30, content=next(rig.images_at_home_on(other)), stream=True)
    results, _ = await asyncio.gather(rig.arrivals(1, 30, content=image(1), stream=True), others)
    assert all(each.is_whole for each in results if each.sent > 15)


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
async def test_at_most_half_of_a_fleet_is_ejected(rig):
    for engine in (await rig.start(3)).engines[:2]:
        engine.work = refusal(500)
        await rig.arrivals(3, 20)
    assert rig.seen[0].ejections > 1
    assert ejections(rig)[1:] == [0, 0]


@on_virtual_clock
async def test_an_ejected_engine_serves_when_no_other_can(rig):
    sick, other = (await rig.start(2)).engines
    sick.work = refusal(500)
    await rig.arrivals(3, 40)
    assert rig.seen[0].state != "up"
    sick.work = sick.generate
    other.kill()
    result = await rig.ask()
    assert (result.is_whole, result.engine, result.seconds < 2) == (True, sick.name, True)


@pytest.mark.parametrize(
    ("message", "after"),
    [("Request running timeout reached.", 5), ("Using priority is disabled", 0), ("Too slow", 5)],
)
@pytest.mark.parametrize("engines", [1, 2])
@on_virtual_clock
async def test_a_503_that_a_request_earned_is_its_answer(rig, engines, message, after):
    for engine in (await rig.start(engines)).engines:
        engine.work = refusal(503, message, after)
    assert (await rig.ask()).status == 503
    assert [len(engine.received) for engine in rig.engines] == [1] * engines


@pytest.mark.parametrize(
    "busy",
    [refusal(429, after=5), refusal(503), refusal(503, "Request waiting timeout reached.", 5)],
)
@on_virtual_clock
async def test_a_request_outwaits_an_engine_that_has_no_room(rig, busy):
    [engine] = (await rig.start(1)).engines
    engine.work, result = busy, rig.ask_soon()
    await asyncio.sleep(60)
    engine.work = engine.generate
    assert (await result).is_whole


@pytest.mark.parametrize(("fields", "tries"), [({}, 2), ({"model": "an alias"}, 1)])
@on_virtual_clock
async def test_a_404_is_tried_elsewhere_once_if_the_engine_lists_the_model(rig, fields, tries):
    for engine in (await rig.start(3)).engines:
        engine.work = refusal(404)
    assert (await rig.ask(**fields)).status == 404
    assert sum(len(engine.received) for engine in rig.engines) == tries


@pytest.mark.parametrize(("fault", "within"), [("frozen", 10), ("stopped", 20)])
@on_virtual_clock
async def test_requests_move_on_from_an_engine_that_is_down_and_silent(rig, fault, within):
    await rig.start(2)
    victim, other = rig.ranking(image(1))
    victim.hold()
    turn = {
        "role": "user",
        "content": [{"type": "input_image", "image_url": data_url(image(1))}],
    }
    background = rig.post_soon({"input": [turn], "background": True}, path="/v1/responses")
    await asyncio.sleep(0.1)
    stuck = rig.ask_soon(image(1))
    await asyncio.sleep(0.1)
    assert victim.open_requests == 2
    if fault == "frozen":
        stop_answering_health_checks(victim)
    else:
        victim.health = 503
    result = await stuck
    assert (result.engine, result.seconds < within) == (other.name, True)
    assert await rig.metric("limpet_retries_total", cause="silent") == 1
    assert not background.done()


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
        patch.setattr(Pool, "reuse", lambda *_: None)
        result = rig.ask_soon(image(1))
        await asyncio.sleep(90)
    assert (await result).engine == starved.name
    assert [engine.since for engine in rig.seen] == joined
