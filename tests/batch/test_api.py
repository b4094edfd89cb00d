"""`/v1/files` and `/v1/batches`, through the OpenAI SDK."""

import asyncio
import gzip
import json
from functools import partial

import aiohttp
import openai
import pytest
from aiohttp import web
from openai.types import Batch, FileObject

from limpet.router.batches.runner import MOST_RUNNING, MOST_RUNNING_FOR_ONE_CLIENT
from tests.batch.jobs import jsonl, line
from tests.batch.replies import completion, names_sent
from tests.batch.script import Script
from tests.bodies import chat, user
from tests.router.rig import ADMIN_KEY, CHAT, METRICS_KEY
from tests.waiting import until

CLIENTS = [{"name": name, "api_key": f"{name}-key"} for name in ("ann", "bob", "cat")]
FORM = "multipart/form-data; boundary=B"
FORM_START = (
    b'--B\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    b'--B\r\nContent-Disposition: form-data; name="file"; filename="a\xff.jsonl"\r\n\r\n'
)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start(rig, store):
    async def start(**settings):
        await rig.start(2, **{"batch_dir": store} | settings)
        return await script_of(rig, "ann")

    return start


async def script_of(rig, client):
    return await rig.enter_async_context(Script(rig.router.url, f"{client}-key"))


def stored(store):
    return [path.name for path in store.iterdir() if not path.name.startswith("limpet.")]


async def batches_seen_by(rig, key):
    async with rig.client.get("/status.json", headers={"x-api-key": key}) as reply:
        return (await reply.json())["batches"]


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_script_for_openai_gets_its_output_errors_counts_and_usage(rig, start, workers):
    script = await start(workers=workers, clients=CLIENTS)

    async def answer(engine, request):
        if names_sent(engine)[-1] == "bad":
            return web.json_response({"error": {"message": "No"}}, status=400)
        usage = {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 4}}
        usage |= {"completion_tokens": 3, "completion_tokens_details": {"reasoning_tokens": 2}}
        return web.json_response(completion() | {"usage": usage})

    for engine in rig.engines:
        engine.answer = partial(answer, engine)
    made = await script.submit([*map(line, "abc"), line("bad")], metadata={"run": "1"})
    assert made.status == "validating"
    batch = await script.until(made, "completed")

    Batch.model_validate(batch.to_dict(), strict=True)
    assert batch.request_counts.to_dict() == {"total": 4, "completed": 3, "failed": 1}
    assert batch.usage.to_dict() == {
        "input_tokens": 30,
        "input_tokens_details": {"cached_tokens": 12},
        "output_tokens": 9,
        "output_tokens_details": {"reasoning_tokens": 6},
        "total_tokens": 39,
    }
    assert (batch.model, batch.metadata) == ("m", {"run": "1"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert sorted(await script.results(batch.output_file_id)) == ["a", "b", "c"]
    [failure] = (await script.results(batch.error_file_id)).values()
    assert (failure["custom_id"], failure["response"]["status_code"]) == ("bad", 400)
    output = await script.files.retrieve(batch.output_file_id)
    assert FileObject.model_validate(output.to_dict(), strict=True).purpose == "batch_output"
    with pytest.raises(openai.ConflictError, match="already completed"):
        await script.batches.cancel(batch.id)

    await rig.until_metric("limpet_client_output_tokens_total", 9, client="ann")
    for got in (got for engine in rig.engines for got in engine.received):
        assert "x-limpet-job" not in got.headers
        assert "cache_salt" in json.loads(got.body)


async def test_files_come_back_whole_and_page_even_while_they_are_deleted(start, store):
    script = await start()
    content = bytes(range(256)) * 20_000 + b"\r\n--"
    name = "../<b>é 日本.jsonl"
    first = await script.files.create(file=(name, content), purpose="batch")
    assert (first.filename, first.bytes) == (name, len(content))
    reply = await script.files.content(first.id)
    assert reply.content == content
    assert reply.response.headers["content-type"] == "application/octet-stream"

    ids = [first.id, *[(await script.upload([line("a")])).id for _ in range(4)]]
    assert [each.id async for each in script.files.list(limit=2, order="asc")] == ids
    assert not (await script.files.list(purpose="batch_output")).data
    pages = script.files.list(limit=2)
    assert [(await script.files.delete(each.id)).id async for each in pages] == ids[::-1]
    assert stored(store) == []


async def test_another_client_finds_nothing_and_sees_no_progress(rig, start):
    ann = await start(clients=CLIENTS, admin_key=ADMIN_KEY)
    bob = await script_of(rig, "bob")
    for engine in rig.engines:
        engine.hold()
    batch = await ann.until(await ann.submit([line("a")]), "in_progress")
    file_id = batch.input_file_id
    for call in (bob.files.retrieve, bob.files.content, bob.files.delete, bob.create):
        with pytest.raises(openai.NotFoundError):
            await call(file_id)
    for call in (bob.batches.retrieve, bob.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            await call(batch.id)
    assert (await bob.files.list()).data == (await bob.batches.list()).data == []
    assert await batches_seen_by(rig, "bob-key") == []
    for key in ("ann-key", METRICS_KEY):
        [seen] = await batches_seen_by(rig, key)
        assert (seen["id"], seen["client"], seen["total"]) == (batch.id, "ann", 1)
    assert (await rig.client.get("/v1/files")).status == 401
    assert not (await rig.client.get("/v1/files", headers={"x-api-key": ADMIN_KEY})).ok


async def test_a_job_runs_at_low_priority_and_with_its_clients_models(rig, start):
    script = await start(clients=[CLIENTS[0] | {"models": ["m"]}], admin_key=ADMIN_KEY)
    await rig.admin("POST", "pause")
    made = await script.submit([line("a"), line("b", chat(model="other"))])

    async def waiting():
        async with rig.client.get("/status.json", headers={"x-api-key": METRICS_KEY}) as reply:
            return [(row["client"], row["priority"]) for row in (await reply.json())["waiting"]]

    await until(waiting)
    assert await waiting() == [("ann", "low")]
    await rig.admin("POST", "resume")
    batch = await script.until(made, "completed")
    errors = await script.results(batch.error_file_id)
    assert errors["b"]["error"]["code"] == "model_not_allowed"
    assert names_sent(*rig.engines) == ["a"]


async def test_a_jobs_credential_opens_only_its_endpoint(rig, start):
    await start(clients=CLIENTS)
    credential = rig.router.changeover.clients.job_credential("ann", CHAT)

    async def status(path, credential=credential):
        return (await rig.post(chat(), path, headers={"x-limpet-job": credential})).status

    assert await status(CHAT) == 200
    for path in ("/v1/embeddings", "/v1/files", "/v1/batches", "/v1/models"):
        assert await status(path) == 401
    assert await status(CHAT, credential.replace("ann", "bob")) == 401
    assert await status("/v1/embeddings", credential.replace(CHAT, "/v1/embeddings")) == 401


async def test_a_bad_file_fails_its_batch_before_any_request(rig, start, store):
    script = await start()
    picture = await script.files.create(file=("p.png", b"a secret"), purpose="batch")

    def about(url):
        return {"model": "m", "messages": [user({"type": "image_url", "image_url": {"url": url}})]}

    paths = [f"{picture.id}.jsonl", f"{store}/limpet.format", f"file://{store}/limpet.format"]
    files = [
        jsonl([line("ok"), *(line(path, about(path)) for path in paths)]) + b"{",
        jsonl([line("ok"), line("other", {"input": "a"}, "/v1/embeddings")]),
        gzip.compress(jsonl([line("ok")])),
    ]
    made = [await script.submit(content) for content in files]
    local, mixed, zipped = [(await script.until(each, "failed")).errors.data for each in made]
    assert [(each.line, "local file" in each.message) for each in local] == [
        *((2, True), (3, True), (4, True)),
        (5, False),
    ]
    assert [(each.line, each.code) for each in mixed] == [(2, "mismatched_endpoint")]
    assert "gzipped" in zipped[0].message
    assert names_sent(*rig.engines) == []


async def test_azures_form_of_the_route_runs(rig, start):
    script = await start(api_key=["ann-key"])
    made = await script.submit([line("a", url="/chat/completions")], endpoint="/chat/completions")
    assert (await script.until(made, "completed")).request_counts.completed == 1


async def test_cancelling_keeps_the_results_so_far_even_if_the_input_was_deleted(rig, start, store):
    script = await start()
    never = asyncio.Event()
    for engine in rig.engines:

        async def answer(request, engine=engine):
            if b'"slow"' in engine.received[-1].body:
                await never.wait()
            return web.json_response(completion())

        engine.answer = answer
    made = await script.submit([line("a"), line("slow")])
    await script.files.delete(made.input_file_id)
    await script.until_answered(made, 1)
    assert (await script.batches.cancel(made.id)).status == "cancelling"
    batch = await script.until(made, "cancelled")
    assert list(await script.results(batch.output_file_id)) == ["a"]
    assert batch.error_file_id is None
    await until(lambda: not any(engine.open_requests for engine in rig.engines))
    await until(lambda: len(stored(store)) == 3)  # two records, and the output


async def test_a_job_ends_when_its_client_is_removed(rig, start, tmp_path, store):
    (config := tmp_path / "limpet.yaml").write_text(json.dumps({"clients": CLIENTS}))
    script = await start(config=config)
    for engine in rig.engines:
        engine.hold()
    made = await script.submit([line("a")])
    await until(lambda: any(engine.open_requests for engine in rig.engines))
    assert not any(b"ann-key" in path.read_bytes() for path in store.iterdir())
    config.write_text(json.dumps({"clients": CLIENTS[1:]}))
    await until(lambda: not any(engine.open_requests for engine in rig.engines))
    await until(lambda: b"client_removed" in (store / f"{made.id}.json").read_bytes())


async def test_a_late_client_takes_a_place_from_one_with_many_jobs(rig, start):
    await start(clients=CLIENTS, timer_speed=1)
    ann, bob, cat = [await script_of(rig, each["name"]) for each in CLIENTS]
    releases = [engine.hold() for engine in rig.engines]
    for script in (ann, bob):
        for number in range(MOST_RUNNING_FOR_ONE_CLIENT + 1):
            await script.submit([line(f"early {number}")])
    await until(lambda: sum(engine.open_requests for engine in rig.engines) == MOST_RUNNING)
    late = await cat.submit([line("late")])
    await until(lambda: "late" in names_sent(*rig.engines))
    assert f"early {MOST_RUNNING_FOR_ONE_CLIENT}" not in names_sent(*rig.engines)

    for release in releases:
        release.set()
    await cat.until(late, "completed")
    for script in (ann, bob):
        async for batch in script.batches.list(limit=2):
            assert (await script.until(batch, "completed")).request_counts.completed == 1


async def test_a_clients_total_is_refused_at_once_and_deleting_makes_room(rig, start, store):
    script = await start(batch_quota_mb=1)
    kept = await script.files.create(file=("a", bytes(600_000)), purpose="batch")
    with pytest.raises(openai.APIStatusError, match="1 MiB in all") as refused:
        await script.files.create(file=("b", bytes(30_000_000)), purpose="batch")
    assert refused.value.status_code == 413

    async def of_unknown_length():
        yield FORM_START + bytes(600_000) + b"\r\n--B--\r\n"

    reply = await rig.post(of_unknown_length(), "/v1/files", headers={"Content-Type": FORM})
    assert reply.status == 413
    await script.files.delete(kept.id)
    reply = await rig.post(of_unknown_length(), "/v1/files", headers={"Content-Type": FORM})
    assert (await reply.json())["filename"] == "a?.jsonl"
    assert len(stored(store)) == 2


def upload_head(length):
    head = f"POST /v1/files HTTP/1.1\r\nHost: a\r\nContent-Type: {FORM}\r\n"
    return f"{head}Content-Length: {length}\r\n\r\n".encode()


async def test_a_file_past_the_limit_is_refused_before_its_body(rig, start):
    await start()
    reader, writer = await rig.connect()
    writer.write(upload_head(11 * 2**30))
    assert b" 413 " in await reader.readuntil(b"file_too_large")


async def test_an_upload_that_is_cut_or_stalls_leaves_nothing(rig, start, store):
    script = await start(client_timeout=0.5)
    reply = await rig.post(FORM_START + b"{}\n{", "/v1/files", headers={"Content-Type": FORM})
    assert reply.status == 400
    for stalls in (False, True):
        reader, writer = await rig.connect()
        writer.write(upload_head(10**6) + FORM_START + bytes(1000))
        await until(lambda: stored(store))
        assert not stalls or b" 408 " in await reader.readline()
        writer.close()
        await until(lambda: not stored(store))
    assert not (await script.files.list()).data


async def test_bad_requests_name_their_cause(rig, start):
    script = await start()
    file = await script.upload([line("a")])
    calls = {
        "must be batch": script.files.create(file=("a", b"{}"), purpose="fine-tune"),
        "empty": script.upload(b""),
        ">= 3600": script.upload(b"{}", expires_after={"anchor": "created_at", "seconds": 1}),
        "inference route": script.create(file.id, endpoint="/sleep"),
        "metadata": script.create(file.id, metadata={"a": "b" * 513}),
        "limit": script.batches.list(limit=101),
    }
    for cause, call in calls.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            await call
    assert (await rig.post({}, "/v1/files")).status == 400
    reply = await rig.post({}, f"/v1/files/{file.id}/other")
    assert (reply.status, (await reply.json())["error"]["code"]) == (404, "not_found")


async def test_without_a_folder_the_404_names_the_flag(start):
    script = await start(batch_dir=None)
    with pytest.raises(openai.NotFoundError, match="--batch-dir"):
        await script.upload([line("a")])


async def test_files_are_refused_where_only_the_engines_check_keys(rig, store):
    rig.engines = [await rig.new_engine("e0", key="its-own")]
    rig.router = await rig.new_router(batch_dir=store)
    with pytest.raises(openai.PermissionDeniedError, match="--engine-api-key"):
        await (await script_of(rig, "ann")).upload([line("a")])


async def test_another_router_passes_the_routes_on(rig, start):
    await start(clients=CLIENTS)
    front = await rig.new_router(clients=CLIENTS, batch_router=rig.router.url)
    async with Script(front.url, "ann-key") as script:
        batch = await script.until(await script.submit([line("a")]), "completed")
        assert list(await script.results(batch.output_file_id)) == ["a"]

    further = await rig.new_router(clients=CLIENTS, batch_router=front.url)
    async with aiohttp.request(
        "GET", f"{further.url}/v1/files", headers={"x-api-key": "ann-key"}
    ) as reply:
        assert reply.status == 508
