"""The router as a real process: its memory, its open files and its end."""

import asyncio
import gzip
import os
import random
import re
import resource
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import pytest
from aiohttp import web

from tests.bodies import chat, encode, image
from tests.cli.process import Server
from tests.router.faults import EVENTS, head, until_nothing_is_held
from tests.waiting import until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


async def start_process(rig, engines, *arguments):
    rig.engines = [await rig.new_engine(f"e{number}") for number in range(engines)]
    addresses = [f"--engine=127.0.0.1:{engine.port},name={engine.name}" for engine in rig.engines]
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, usual[1]))  # as most shells have it
    rig.router = rig.enter_context(
        Server("route", f"--workers={rig.workers}", *addresses, *arguments)
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    await asyncio.to_thread(rig.router.wait_until_ready)
    await rig.use(rig.router.url, engines)
    return rig.router


def megabytes(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6


@linux_only
@pytest.mark.parametrize(("budget", "held"), [(256, 256), (2048, 800)])
async def test_a_flood_of_fresh_sockets_succeeds_within_the_budget(rig, budget, held):
    server = await start_process(rig, 4, "--max-buffered-mb", budget)
    releases = [engine.hold() for engine in rig.engines]
    for engine in rig.engines:
        engine.records = False
    bodies = [encode(chat(image(seed, 375_000))) for seed in range(16)]
    requests = [head(len(body)) + body for body in bodies]
    flood = asyncio.gather(*(rig.send_raw(requests[n % 16], patience=600) for n in range(1600)))

    async def is_full():
        waiting = await rig.metric("limpet_buffer_waiting_requests")
        return waiting + sum(engine.open_requests for engine in rig.engines) == 1600

    await until(is_full, patience=300)
    for release in releases:
        release.set()
    assert {reply[:12] for reply in await flood} == {b"HTTP/1.1 200"}
    print(f"Peak: {megabytes(server, 'VmHWM'):.0f} MB")
    assert held < megabytes(server, "VmHWM") < 1.25 * held + 100


async def test_sigterm_fails_ready_and_finishes_the_work_in_hand(rig):
    server = await start_process(rig, 1)
    [engine] = rig.engines
    release = engine.hold()
    early = rig.post_soon(chat())
    await until(lambda: engine.open_requests)
    server.process.send_signal(signal.SIGTERM)

    async def is_unready():
        return (await rig.client.get("/ready")).status == 503

    await until(is_unready)
    late = rig.post_soon(chat())  # from a load balancer that has yet to notice
    await until(lambda: engine.open_requests == 2)
    release.set()
    assert [(await reply).status for reply in (early, late)] == [200, 200]
    assert await asyncio.to_thread(server.process.wait, 30) == 0


@pytest.mark.parametrize(("grace", "signals"), [(0.2, 1), (600, 2)])
async def test_the_grace_period_or_a_second_signal_ends_the_wait(rig, grace, signals):
    server = await start_process(rig, 1, "--shutdown-grace", grace)
    rig.engines[0].hold()
    stuck = rig.post_soon(chat())
    await until(lambda: rig.engines[0].open_requests)
    for _ in range(signals):
        server.process.send_signal(signal.SIGTERM)
        await until(lambda: "Stopping" in server.output)
    assert await asyncio.to_thread(server.process.wait, 30) == 0
    assert "Traceback" not in server.output
    await asyncio.gather(stuck, return_exceptions=True)


@linux_only
async def test_memory_is_flat_under_mixed_traffic_and_faults(rig):
    """A round is counted in answers, so that a slow machine does the same work.

    Set SOAK_SECONDS for a long run.
    """
    seconds, rng = float(os.environ.get("SOAK_SECONDS", 0)), random.Random(0)
    server = await start_process(
        rig, 4, "--request-timeout", 1, "--health-interval", 0.2, "--timer-speed", 10
    )
    deadline, samples, outcomes = time.monotonic() + seconds, [], Counter()

    async def answer(request):
        fault = rng.choices(["none", "500", "429", "drop", "cut", "hang"], [400, 8, 8, 4, 4, 1])[0]
        await asyncio.sleep(5 if fault == "hang" else rng.random() / 10)
        if fault.isdigit():
            return web.Response(status=int(fault))
        response = web.StreamResponse(headers=EVENTS)
        with suppress(ConnectionError):
            await response.prepare(request)
            for _ in range(0 if fault == "drop" else 5):
                await response.write(b"data: {}\n\n")
                await asyncio.sleep(0.002)
            if fault != "none":
                request.transport.abort()
        return response

    async def client():
        while not restarts.done():
            size = rng.choice([0, 0, 5_000, 50_000, 500_000])
            body, lines = encode(chat(*[rng.randbytes(size)] * bool(size))), []
            if size < 100_000 and rng.random() < 0.1:
                body, lines = gzip.compress(body, 1), ["Content-Encoding: gzip"]
            patience = rng.random() / 20 if rng.random() < 0.1 else 30
            try:
                reply = await rig.send_raw(head(len(body), *lines) + body, patience)
                outcomes[reply[9:12].decode()] += 1
            except TimeoutError:
                outcomes["left"] += 1

    async def until_answered(more):
        goal = outcomes["200"] + more
        await until(lambda: outcomes["200"] >= goal, patience=120)

    async def restart_engines_and_sample():
        while len(samples) < 10 or time.monotonic() < deadline:
            (victim := rng.choice(rig.engines)).kill()
            await until_answered(60)
            await victim.start()
            await until_answered(140)
            samples.append(megabytes(server, "VmRSS"))

    for engine in rig.engines:
        engine.answer, engine.records = answer, False
    async with asyncio.TaskGroup() as group:
        restarts = group.create_task(restart_engines_and_sample())
        for _ in range(32):
            group.create_task(client())
    fifths = [median(samples[n * len(samples) // 5 :][: len(samples) // 5]) for n in range(5)]
    print(f"{dict(outcomes)}; MB in each fifth of the run: {[round(size) for size in fifths]}")
    await until_nothing_is_held(rig)
    del outcomes["left"], outcomes["504"]  # how many run out of time depends on the machine
    assert outcomes["200"] > 0.9 * outcomes.total()
    assert fifths[-1] - fifths[-2] < 8
    assert "Traceback" not in server.output


@pytest.mark.parametrize("sent_before", [10, -10], ids=["in its head", "in its body"])
async def test_a_client_is_not_blamed_for_the_time_that_the_router_stood_still(rig, sent_before):
    server = await start_process(rig, 1, "--workers=1", "--client-timeout=0.5")
    body = encode(chat(image(1)))
    request, (reader, writer) = head(len(body)) + body, await rig.connect()
    writer.write(request[:sent_before])
    await rig.post(body)  # by now it has read that much
    server.process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.to_thread(os.waitpid, server.process.pid, os.WUNTRACED)
        writer.write(request[sent_before:])
        await asyncio.sleep(0.6)  # the fault itself: longer than the client's timeout
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert (await reader.readline()).startswith(b"HTTP/1.1 200")
