"""What the Batch API keeps through a kill, a restart, a full disk and the passing of time."""

import asyncio
import json
import os
import resource
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import openai
import pytest
import trustme
from aiohttp import web

from limpet.router.batches.store import MOST_ENDED
from limpet.router.config.settings import RouterSettings
from limpet.router.server import Router
from tests.batch.jobs import line
from tests.batch.replies import completion, names_sent
from tests.batch.script import Script
from tests.cli.process import Server, is_running
from tests.waiting import until

LINES = [line(str(number)) for number in range(40)]
RELEASED = Path(__file__).parent.parent / "released" / "batch-dir-1"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
async def engine(rig):
    """It answers ten requests, and the rest once its `release` is set."""
    engine = await rig.new_engine("e0")
    engine.release = asyncio.Event()
    rig.engines = [engine]

    async def answer(request):
        if len(engine.received) > 10:
            await engine.release.wait()
        return web.json_response(completion("Yes" * 100))

    engine.answer = answer
    return engine


@pytest.fixture
def serve(rig, engine, store):
    async def serve():
        flags = f"--engine=127.0.0.1:{engine.port}", f"--batch-dir={store}", "--workers=1"
        server = rig.enter_context(Server("route", *flags, "--timer-speed=20"))
        await asyncio.to_thread(server.wait_until_ready)
        return server, await rig.enter_async_context(Script(server.url))

    return serve


def jobs_of(server):
    found = subprocess.run(["pgrep", "-P", str(server.process.pid)], capture_output=True)
    return list(map(int, found.stdout.split()))


async def assert_completes(script, batch):
    batch = await script.until(batch, "completed")
    assert (await script.results(batch.output_file_id)).keys() == {x["custom_id"] for x in LINES}
    assert batch.request_counts.to_dict() == {"total": 40, "completed": 40, "failed": 0}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
async def test_a_second_router_takes_over_the_folder_and_its_jobs(serve, engine, how):
    first, script = await serve()
    batch = await script.submit(LINES)
    await script.until_answered(batch, 10)
    answered = names_sent(engine)[:10]
    _, successor = await serve()
    with pytest.raises(openai.InternalServerError, match="another router owns it"):
        await successor.files.list()

    [job] = jobs_of(first)
    last_upload = await script.upload(b"acknowledged")
    await asyncio.to_thread(first.stop, how)
    await until(lambda: not is_running(job))
    engine.release.set()
    await assert_completes(successor, batch)
    assert (await successor.files.content(last_upload.id)).content == b"acknowledged"
    assert [names_sent(engine).count(name) for name in answered] == [1] * 10


async def test_a_job_whose_process_dies_goes_on(serve, engine):
    server, script = await serve()
    batch = await script.submit(LINES)
    await script.until_answered(batch, 10)
    [job] = jobs_of(server)
    await asyncio.to_thread(subprocess.run, ["kill", "-KILL", str(job)], check=True)
    engine.release.set()
    await assert_completes(script, batch)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
async def test_a_full_disk_refuses_uploads_and_only_delays_a_job(rig, serve, engine, store):
    server, script = await serve()
    engine.release.set()
    file = await script.upload(LINES)
    _, most = before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (8000, most))
    with pytest.raises(openai.APIStatusError, match="cannot store") as refused:
        await script.upload(LINES)
    assert refused.value.status_code == 507
    assert len(list(store.glob("file-*"))) == 2

    batch = await script.create(file.id)
    await until(lambda: "cannot write its results" in server.output)
    assert (await script.batches.retrieve(batch.id)).status == "in_progress"
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)
    await assert_completes(script, batch)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
async def test_cancelling_on_a_full_disk_frees_the_input_and_survives_a_kill(serve, engine, store):
    server, script = await serve()
    batch = await script.submit(LINES)
    await script.until_answered(batch, 10)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, 1))
    await script.files.delete(batch.input_file_id)
    assert (await script.batches.cancel(batch.id)).status == "cancelling"
    assert not list(store.glob(f"{batch.input_file_id}*"))
    await asyncio.to_thread(server.stop, signal.SIGKILL)

    async with Router(settings(engine, store)) as router, Script(router.url) as script:
        await until(lambda: b'"cancelled_at":null' not in (store / f"{batch.id}.json").read_bytes())
        batch = await script.until(batch, "cancelled")
        assert len(await script.results(batch.output_file_id)) == 10


def settings(engine, store, **more):
    address = f"127.0.0.1:{engine.port}"
    return RouterSettings(engine=[address], port=0, batch_dir=store, timer_speed=20, **more)


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


async def test_old_files_go_and_an_old_job_expires_with_what_it_has(engine, store):
    async with Router(settings(engine, store)) as router, Script(router.url) as script:
        batch = await script.submit(LINES, output_expires_after={"seconds": 3600})
        await script.until_answered(batch, 10)
    for name in (batch.id, batch.input_file_id):
        edit(store / f"{name}.json", expires_at=1)
    (store / "notes.json").write_text("the operator's own")
    (store / f"file-{32 * '0'}.jsonl").write_text("an upload that a crash cut short")

    async with Router(settings(engine, store)) as router, Script(router.url) as script:
        batch = await script.until(batch, "expired")
        assert len(await script.results(batch.output_file_id)) == 10
        [output] = (await script.files.list()).data
        assert output.expires_at == output.created_at + 3600
        kept = {f"{batch.id}.json", f"{output.id}.json", f"{output.id}.jsonl", "notes.json"}
        await until(lambda: {path.name for path in store.glob("*.json*")} == kept)


async def test_results_that_all_succeeded_are_not_copied(engine, store):
    async with Router(settings(engine, store)) as router, Script(router.url) as script:
        batch = await script.submit(LINES)
        await script.until_answered(batch, 10)
        with (store / f"{batch.id}.results.jsonl").open() as results:
            engine.release.set()
            batch = await script.until(batch, "completed")
            output = store / f"{batch.output_file_id}.jsonl"
            assert os.path.samestat(os.fstat(results.fileno()), output.stat())


async def test_damaged_results_end_the_batch_with_those_that_are_whole(engine, store):
    shutil.copytree(RELEASED, store)
    [results] = store.glob("*.results.jsonl")
    results.write_bytes(b"\0\0\0}\n" + results.read_bytes())
    async with Router(settings(engine, store)) as router, Script(router.url) as script:
        [batch] = (await script.batches.list()).data
        batch = await script.until(batch, "failed")
        assert batch.errors.data[0].code == "results_damaged"
        assert list(await script.results(batch.output_file_id)) == ["a"]


async def test_a_client_is_not_told_the_servers_paths(rig, engine, store):
    rig.router = await rig.new_router(batch_dir=store)
    script = await rig.enter_async_context(Script(rig.router.url))
    batch = await script.submit(LINES)
    await script.until_answered(batch, 10)
    (results := store / f"{batch.id}.results.jsonl").unlink()
    results.mkdir()
    engine.release.set()
    seen = []

    async def has_an_obstacle():
        async with aiohttp.request("GET", f"{rig.router.url}/status.json") as reply:
            [shown] = (await reply.json())["batches"]
        seen.append(shown["obstacle"] or "")
        return "results" in seen[-1]

    await until(has_an_obstacle)
    assert str(store) not in seen[-1]


async def test_only_a_clients_latest_batches_are_kept(engine, store):
    shutil.copytree(RELEASED, store)
    [path] = store.glob("batch_*.json")
    record = json.loads(path.read_text())
    ids = [f"batch_{number:032x}" for number in range(MOST_ENDED + 1)]
    for number, name in enumerate(ids):
        ended = {"id": name, "completed_at": int(time.time()) - len(ids) + number}
        (store / f"{name}.json").write_text(json.dumps(record | ended))
    async with Router(settings(engine, store)) as router, Script(router.url) as script:
        await until(lambda: not (store / f"{ids[0]}.json").exists())
        assert (await script.batches.retrieve(ids[2])).status == "completed"


async def test_the_router_needs_no_temporary_folder(engine, store, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(store / "unusable"))
    async with Router(settings(engine, store)) as router, Script(router.url) as script:
        assert (await script.upload(b"{}")).bytes == 2


async def test_a_later_format_is_refused_and_left_alone(engine, store):
    store.mkdir()
    (store / "limpet.format").write_text("2\n")
    (unknown := store / f"file-{32 * '0'}.jsonl").write_text("{}")
    async with Router(settings(engine, store)) as router, Script(router.url) as script:
        with pytest.raises(openai.InternalServerError, match="a later version"):
            await script.files.list()
    assert unknown.exists()


async def test_a_folder_of_format_1_opens_and_its_job_resumes(engine, store):
    shutil.copytree(RELEASED, store)
    async with Router(settings(engine, store)) as router, Script(router.url) as script:
        [batch] = (await script.batches.list()).data
        batch = await script.until(batch, "completed")
        assert sorted(await script.results(batch.output_file_id)) == ["a", "b"]
    assert names_sent(engine) == ["b"]


async def test_a_job_reaches_a_router_whose_certificate_has_another_name(engine, store, tmp_path):
    certificate = trustme.CA().issue_cert("limpet.example")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "router.pem")
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    async with (
        Router(settings(engine, store, ssl_certfile=pem)) as router,
        Script(router.url, http_client=openai.DefaultAsyncHttpxClient(verify=trusting)) as script,
    ):
        batch = await script.until(await script.submit([line("a")]), "completed")
        assert batch.request_counts.completed == 1
