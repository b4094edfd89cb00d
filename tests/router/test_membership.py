"""Engines that come and go: by DNS, by rank, and in a rolling restart."""

import asyncio
import socket
import sys

import pytest

from limpet.router.fleet import discovery as dns
from limpet.router.fleet.engine import Found
from tests.bodies import chat, image
from tests.router.faults import die_on_request
from tests.router.rig import ADMIN_KEY, placed
from tests.waiting import until

needs_many_loopback_addresses = pytest.mark.skipif(sys.platform != "linux", reason="uses 127.0.0.2")


class Zone:
    """Stands in for the resolver."""

    def __init__(self):
        self.answer = []
        self.lookups = 0

    async def look_up(self, name):
        assert name == "engine"
        self.lookups += 1
        if self.answer == "hang":
            await asyncio.Event().wait()
        if isinstance(self.answer, Exception):
            raise self.answer
        return [Found(engine.host) for engine in self.answer]


@pytest.fixture
async def zone(rig, monkeypatch):
    first = await rig.new_engine("e1")
    rig.engines = [first]
    for number in (2, 3, 4):
        at = {"host": f"127.0.0.{number}", "port": first.port}
        rig.engines.append(await rig.new_engine(f"e{number}", **at))
    monkeypatch.setattr(dns, "look_up", (zone := Zone()).look_up)
    zone.answer = rig.engines[:2]
    address = f"dns+http://engine:{first.port}"
    rig.router = await rig.new_router(healthy=2, engine=[address], admin_key=ADMIN_KEY)
    return zone


async def test_a_real_name_is_followed(rig):
    engine = await rig.new_engine("e0")
    await rig.new_router(engine=[f"dns+http://localhost:{engine.port}/v1"])
    assert placed(await rig.post(chat()))[0] == f"127.0.0.1:{engine.port}"
    assert engine.received[0].headers["Host"] == f"localhost:{engine.port}"


@needs_many_loopback_addresses
class TestDns:
    async def test_scaling_up_and_down_loses_no_request(self, rig, zone):
        async with rig.under_load() as answers:
            zone.answer = rig.engines
            await until(lambda: len(answers) == 4)
            zone.answer = rig.engines[3:]
            await rig.until_healthy(1)
            answers.clear()
            await until(lambda: answers["e4"] > 50)
        assert answers.total() - answers["e4"] <= 8

    async def test_an_address_that_leaves_finishes_its_work_and_is_forgotten(self, rig, zone):
        zone.answer = [leaver := rig.engines[0]]
        await rig.until_healthy(1)
        release, name = leaver.hold(), f"{leaver.host}:{leaver.port}"
        held = rig.post_soon(chat())
        await until(lambda: leaver.open_requests)
        zone.answer = rig.engines[2:]
        await rig.until_healthy(2)
        listed = (await rig.admin("GET", "engines"))[1]["engines"]
        assert (listed[-1]["name"], listed[-1]["state"]) == (name, "leaving")
        release.set()
        assert (await held).status == 200
        assert await rig.metric("limpet_requests_total", engine=name) == 1
        assert await rig.metric("limpet_requests_total", engine=name) == 0

    @pytest.mark.parametrize("answer", [socket.gaierror(-2, "unknown"), TimeoutError(), "hang", []])
    async def test_a_failed_lookup_keeps_the_last_good_set(self, rig, zone, answer):
        zone.answer, before = answer, zone.lookups
        await until(lambda: zone.lookups > before)
        async with rig.under_load() as answers:
            await until(lambda: answers["e1"] > 20 and answers["e2"] > 20)

    async def test_one_address_or_the_whole_name_can_be_removed(self, rig, zone):
        port = rig.engines[0].port
        await rig.admin("DELETE", f"engines/127.0.0.1:{port}")
        zone.answer = rig.engines[:3]
        await until(lambda: f"127.0.0.3:{port}" in rig.router.fleet.servers)
        assert len(rig.router.fleet.engines) == 2
        assert await rig.admin("DELETE", f"engines/engine:{port}") == (200, {"engines": []})


async def test_each_rank_is_an_engine_and_a_client_cannot_choose_one(rig):
    [server] = rig.engines = [await rig.new_engine("moe")]
    await rig.new_router(healthy=4, data_parallel_size=4)
    names = [
        placed(await rig.post(chat(image(seed)), headers={"x-data-parallel-rank": "0"}))[0]
        for seed in [*range(24)] * 2
    ]
    ranks = [received.headers.getall("X-data-parallel-rank") for received in server.received]
    assert names == [f"moe@{rank}" for [rank] in ranks]
    assert names[:24] == names[24:]
    assert len(set(names)) == 4
    server.kill()
    await rig.until_healthy(0)


@pytest.mark.parametrize("way", ["graceful", "killed", "crashed"])
async def test_a_rolling_restart_loses_no_request(rig, way):
    await rig.start(3)
    async with rig.under_load() as answers:
        for engine in rig.engines:
            if way == "graceful":
                engine.health = 503
                engine.fail_with(503)
            elif way == "crashed":
                die_on_request(engine)
            else:
                engine.kill()
            await rig.until_healthy(2)
            engine.kill()
            engine.health, engine.answer = 200, engine.ok
            await engine.start()
            await rig.until_healthy(3)
            answers.clear()
            await until(lambda: len(answers) == 3)
