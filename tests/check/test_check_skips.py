"""What `limpet check` says of the tests that it did not run."""

import pytest
from aiohttp import web

from tests.check.test_check import check, direct, invoke
from tests.check.test_check import start as start
from tests.ports import free_port
from tests.router.conftest import rig as rig


def reasons(document, engine):
    skips = (skip for skip in document["skipped"] if engine in skip["engines"])
    return {test: skip["reason"] for skip in skips for test in skip["tests"]}


async def test_with_nothing_timed_it_does_not_say_that_there_is_no_fault():
    result = await invoke(f"--engine=127.0.0.1:{free_port()}")
    assert "No fault" not in result.stdout
    assert "No engine was timed" in result.stdout
    assert "(timing, prefix-cache," in result.stdout
    assert "It was not timed: it cannot be reached." in result.stdout


async def test_an_engine_that_refuses_every_request_for_its_rank_is_not_passed(start):
    async def answer(request):
        return web.Response(status=400, text="data_parallel_rank 1 is out of range [0, 1)")

    document = await check(*direct(await start(answer=answer)))
    assert document["exit_status"] == 3
    assert "no such rank" in reasons(document, "e0")["timing"]


@pytest.mark.parametrize(
    ("facts", "test", "reason"),
    [
        ({}, "encoder-later", "--other-tokens is 0"),
        ({}, "speed", "No other engine"),
        ({"prefix_caching": False}, "encoder", "a prefix cache that hits"),
        ({"has_metrics": False}, "image-cache", "does not report"),
        ({"ranks": 2}, "prefix-cache", "scatters"),
        ({"slowness": 0.01}, "encoder", "too close in time"),
    ],
)
async def test_a_skipped_test_is_named_with_its_cause(start, facts, test, reason):
    document = await check(*direct(await start(**facts)), "--other-tokens", 0)
    assert reason in reasons(document, "e0")[test]


async def test_through_a_router_only_what_did_not_run_is_listed(start, rig):
    await start(), await start()
    document = await check("--router", (await rig.new_router()).url, "--other-tokens", 1)
    first, second = reasons(document, "e0"), reasons(document, "e1")
    assert set(first) == {"image-cache", "by-name", "max-model-len", "weights"}
    assert "--engine" in first["image-cache"]
    assert set(second) - set(first) == {"encoder-later", "evicted"}
    assert all(skip["engines"] for skip in document["skipped"])
    assert "No fault found in the tests that ran" in document["summary"]
