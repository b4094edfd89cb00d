"""The router's own bugs are logged, counted as its own, and end nothing else."""

import json

import aiohttp
import pytest

from limpet.router.fleet.listing import Listings
from limpet.router.http.sse import EventSplitter
from limpet.router.placement.sticky import Sticky
from tests.bodies import chat
from tests.router.faults import stream, until_nothing_is_held
from tests.router.rig import in_one_process
from tests.waiting import until


def fail(*_):
    raise RuntimeError("".join(["hunter", "2"]))


async def test_a_bug_is_a_500(rig, monkeypatch, caplog, tmp_path):
    await rig.start(1, access_log=(log := tmp_path / "log"))
    monkeypatch.setattr(Sticky, "__call__", fail)
    reply = await rig.post(chat())
    assert (reply.status, (await reply.json())["error"]["code"]) == (500, "internal_error")
    assert await rig.metric("limpet_requests_total", status="500") == 1
    assert json.loads(await until(log.read_text))["status"] == 500
    assert "RuntimeError" in caplog.text
    assert "hunter2" not in caplog.text
    await until_nothing_is_held(rig)


@in_one_process
async def test_a_bug_in_a_stream_is_a_500_and_cuts_the_stream(rig, monkeypatch):
    await rig.start(1)
    stream(rig.engines[0], b"data: 1\n\n")
    monkeypatch.setattr(EventSplitter, "finish", lambda *_, **__: fail())
    with pytest.raises(aiohttp.ClientPayloadError):
        await rig.post(chat())
    await rig.until_metric("limpet_requests_total", 1, status="500")


async def test_a_probe_task_that_fails_is_logged_and_started_again(rig, monkeypatch, caplog):
    await rig.start(1)
    with monkeypatch.context() as patch:
        patch.setattr(Listings, "read", fail)
        await until(lambda: "starting it again" in caplog.text)
    assert "e0" in caplog.text
    rig.engines[0].health = 500
    await rig.until_healthy(0)


@pytest.mark.parametrize("host", ["gpu1..invalid", "a" * 70 + ".invalid"])
async def test_a_malformed_host_name_is_named_as_the_trouble(rig, host):
    router = await rig.new_router(healthy=0, engine=[host])
    assert await until(lambda: router.fleet.engines[0].trouble) == "its host name is not valid"
