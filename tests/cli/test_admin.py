"""`limpet admin`, against real routers."""

import asyncio

from click.testing import CliRunner

from limpet.cli.main import limpet
from tests.bodies import chat
from tests.ports import free_port
from tests.router.conftest import rig as rig
from tests.router.rig import ADMIN_KEY, placed
from tests.router.trainable import start as start_vllm
from tests.router.trainable import state_of, update
from tests.waiting import until


async def admin(*arguments, routers, key=ADMIN_KEY):
    flags = [f"--router={each}" for each in routers]
    return await asyncio.to_thread(
        CliRunner().invoke, limpet, ["admin", *arguments, *flags], env={"LIMPET_ADMIN_KEY": key}
    )


async def test_a_drain_returns_when_the_engine_is_idle_on_every_router(rig):
    await rig.start(1, admin_key=ADMIN_KEY)
    routers = rig.router, await rig.new_router(admin_key=ADMIN_KEY)
    urls, release = [each.url for each in routers], rig.engines[0].hold()
    held = rig.post_soon(chat())
    await until(lambda: rig.engines[0].open_requests)
    draining = asyncio.create_task(admin("drain", "e0", routers=urls))
    await until(lambda: all(each.fleet.engines[0].is_drained for each in routers))
    assert not (await asyncio.wait([draining], timeout=0.05))[0]
    release.set()
    result = await draining
    assert (result.exit_code, result.stdout.count("e0 is drained, and idle")) == (0, 2)
    assert (await held).status == 200
    assert (await admin("undrain", "e0", routers=urls)).exit_code == 0
    assert not any(each.fleet.engines[0].is_drained for each in routers)


async def test_one_model_is_paused_and_another_is_served(rig):
    rig.engines = [await rig.new_engine(name, models=[f"org/{name}"]) for name in "ab"]
    urls = [(await rig.new_router(admin_key=ADMIN_KEY, queue_timeout=0)).url]
    assert (await admin("pause", "--model", "org/a", routers=urls)).exit_code == 0
    held = rig.post_soon(chat(model="org/a"))
    await rig.until_metric("limpet_queued_requests", 1)
    assert placed(await rig.post(chat(model="org/b")))[0] == "b"
    assert (await admin("resume", "--model", "org/a", routers=urls)).exit_code == 0
    assert (await held).status == 200


async def test_each_router_that_fails_is_named_with_its_cause(rig):
    await rig.start(1, admin_key=ADMIN_KEY)
    locked, gone = await rig.new_router(admin_key="another"), f"http://127.0.0.1:{free_port()}"
    no_router = f"http://127.0.0.1:{rig.engines[0].port}"
    result = await admin("pause", routers=[rig.router.url, locked.url, gone, no_router])
    lines = {
        url.rstrip("/"): rest
        for url, rest in (each.split(": ", 1) for each in result.stdout.splitlines())
    }
    assert lines[rig.router.url] == "paused, and idle"
    assert "key is missing or wrong" in lines[locked.url]
    assert "cannot be reached" in lines[gone]
    assert "does not answer as a Limpet router" in lines[no_router]
    assert (result.exit_code, result.stderr) == (1, "It failed on 3 of 4 routers.\n")

    rig.engines[0].fail_with(404)
    result = await admin("reset-caches", routers=[rig.router.url])
    assert "FAILED: e0: it has no such route" in result.stdout


async def test_adapters_are_loaded_listed_and_unloaded_through_routers_that_share_engines(rig):
    engines = await start_vllm(rig, "mm")
    urls = [rig.router.url, (await rig.new_router(admin_key=ADMIN_KEY)).url]
    assert (await admin("adapters", "load", "a", "/loras/a", routers=urls)).exit_code == 0
    assert (await admin("adapters", "list", routers=urls)).stdout.count("a (of m) on e0, e1") == 2
    assert (await admin("adapters", "unload", "a", "--model", "m", routers=urls)).exit_code == 0
    assert [engine.paths for engine in engines] == [{}, {}]

    engines[1].refuses = ["/v1/load_lora_adapter"]
    result = await admin("adapters", "load", "a", "/loras/a", routers=urls[:1])
    assert (result.exit_code, result.stdout.split(": ", 1)[1]) == (1, "FAILED: e1: no memory\n")


async def test_undrain_says_that_an_engine_is_stale_and_only_vouch_ends_that(rig):
    restarted, _ = await start_vllm(rig, "mm")
    urls = [rig.router.url]
    await update(rig, 1)
    await admin("drain", "e0", routers=urls)
    restarted.reset()
    result = await admin("undrain", "e0", routers=urls)
    assert "e0 is undrained, but is stale: it lacks the last weight update" in result.stdout
    result = await admin("vouch", "e0", routers=urls)
    assert result.stdout.endswith("e0 counts as holding the newest weights\n")
    assert await state_of(rig, 0) == "up"
    assert (await admin("vouch", "e9", routers=urls)).exit_code == 1
