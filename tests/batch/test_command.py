"""The real command, through a real router: what it writes, and how it stops and resumes."""

import asyncio
import gzip
import json
import signal

import pytest
from aiohttp import web

from tests.batch.jobs import jsonl, line
from tests.batch.replies import completion, message
from tests.bodies import b64, chat, data_url, image, image_part, user
from tests.router.rig import ADMIN_KEY
from tests.waiting import until

NAMES = [f"n{number}" for number in range(60)]


def sent(rig):
    return [json.loads(got.body) for engine in rig.engines for got in engine.received]


def answer_by_name(engine, answer):
    """`answer` takes a request's name, and returns a reply or None for the usual one."""

    async def handle(request):
        name = json.loads(engine.received[-1].body).get("name")
        usage = {
            "prompt_tokens": 10,
            "completion_tokens": 2,
            "prompt_tokens_details": {"cached_tokens": 5},
        }
        reply = await answer(name)
        usual = completion() | {"name": name, "usage": usage}
        return web.json_response(usual) if reply is None else reply

    engine.answer = handle


def failing(names, status=400):
    async def answer(name):
        if name in names:
            return web.json_response({"error": {"message": "a bad page"}}, status=status)
        return None

    return answer


async def test_each_line_gets_its_result_and_a_failed_one_can_be_retried(rig, folder):
    [engine] = (await rig.start(1)).engines
    answer_by_name(engine, failing(bad := {"n3", "n7"}))
    folder.write(map(line, NAMES))
    run = await folder.run()
    assert run.status == 1
    assert "58 lines succeeded and 2 failed" in run.said
    assert "580 prompt tokens, of which 50%" in run.said
    results = folder.results
    assert results["n3"]["error"] == {"code": "http_400", "message": "a bad page"}
    assert results["n3"]["response"]["status_code"] == 400
    assert list(results["n0"]) == ["id", "custom_id", "response", "error"]
    assert all(results[name]["response"]["body"]["name"] == name for name in set(NAMES) - bad)
    assert await rig.metric("limpet_priority_wait_seconds_count", priority="low") == 60

    bad.remove("n3")
    folder.output.chmod(0o600)
    assert (await folder.run("--retry-failed")).status == 1
    assert [name for name, result in folder.results.items() if result["error"]] == ["n7"]
    folder.write(line(name, chat(name="mended") if name == "n7" else None) for name in NAMES)
    assert (await folder.run()).status == 0
    assert (len(folder.results), len(engine.received)) == (60, 63)
    assert sorted(folder.path.iterdir()) == [folder.input, folder.output]
    assert folder.output.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
async def test_a_job_that_was_cut_off_resumes(rig, folder, how, status):
    async def answer(name):
        if name not in NAMES[:10]:
            await release.wait()

    [engine], release = (await rig.start(1)).engines, asyncio.Event()
    answer_by_name(engine, answer)
    folder.write(map(line, NAMES))
    process = await folder.start()
    await until(lambda: folder.output.exists() and folder.output.read_bytes().count(b"\n") == 10)
    if how is signal.SIGINT:
        assert "another run is writing" in (await folder.run()).said
    process.send_signal(how)
    assert await process.wait() == status
    with folder.output.open("ab") as file:
        file.write(b'{"id":"batch_req_12')
    await until(lambda: not engine.open_requests)
    engine.received.clear()
    release.set()
    assert (await folder.run()).status == 0
    assert folder.results.keys() == set(NAMES)
    assert sorted(body["name"] for body in sent(rig)) == sorted(NAMES[10:])


async def test_a_full_disk_leaves_whole_lines(rig, folder):
    await rig.start(1)
    folder.write(map(line, NAMES))
    run = await folder.run(before=["prlimit", "--fsize=3000"])
    assert (run.status, "cannot write" in run.said) == (3, True)
    assert 0 < len(folder.results) < 60
    assert (await folder.run()).status == 0
    assert len(folder.results) == 60


async def test_it_rides_out_a_pause_a_quota_and_a_restart(rig, folder):
    settings = {
        "clients": [{"name": "a", "api_key": "a", "max_concurrent": 20}],
        "admin_key": ADMIN_KEY,
    }
    await rig.start(1, **settings)
    await rig.admin("POST", "pause")
    folder.write(map(line, NAMES))
    run = asyncio.create_task(folder.run("--api-key", "a"))
    await rig.until_metric("limpet_queued_requests", 20)
    port = int(rig.address[1])
    await rig.router.__aexit__()
    await rig.new_router(port=port, **settings)
    assert (await run).status == 0
    assert sorted(body["name"] for body in sent(rig)) == sorted(NAMES)


async def test_a_job_whose_requests_all_fail_alike_stops_and_keeps_no_result(rig, folder):
    [engine] = (await rig.start(1)).engines
    names = [f"n{number}" for number in range(500)]
    answer_by_name(engine, failing(bad := set(names)))
    folder.write(map(line, names))
    run = await folder.run()
    assert (run.status, "all failed: 'a bad page'" in run.said) == (3, True)
    assert (folder.results, len(engine.received) < 100) == ({}, True)

    bad.difference_update(names[200:])  # a bad start is no reason to stop
    assert (await folder.run()).status == 1
    assert len(folder.results) == 500


async def test_an_output_that_is_not_this_jobs_is_left_alone(rig, folder):
    await rig.start(1)
    folder.write([line("a")])
    assert (await folder.run()).status == 0
    results = folder.output.read_bytes()
    for lines, output, cause in [
        ([line("a", chat(text="Another"))], results, "differs from the input's"),
        ([line("b")], results.rstrip(), "a custom_id that the input lacks"),
        ([line("a")], b"My notes", "is no result"),
    ]:
        folder.write(lines)
        folder.output.write_bytes(output)
        run = await folder.run()
        assert (run.status, cause in run.said, folder.output.read_bytes()) == (3, True, output)
    assert "is the input" in (await folder.run("-o", folder.input)).said
    assert len(sent(rig)) == 1


async def test_bad_lines_and_routes_are_named_before_anything_is_sent(rig, folder):
    await rig.start(1)
    folder.input.write_bytes(jsonl([line("a"), line("b"), line("a")]) + b"\n{broken\n")
    run = await folder.run()
    assert run.status == 3
    assert "line 3: line 1 has the same custom_id" in run.said
    assert "line 5: it is not one whole JSON value" in run.said
    folder.write([line("a"), line("b", url="/v1/chat/completion")])
    assert "line 2: the router does not forward" in (await folder.run()).said
    assert sent(rig) == []


async def test_gzip_on_standard_input_with_paths_and_other_routes(rig, folder):
    async def answer(request):
        if request.path == "/v1/audio/speech":
            return web.Response(body=b"\xff\xfb", content_type="audio/mpeg")
        if request.path == "/v1/audio/transcriptions":
            return web.Response(text="Hello")
        is_chat = request.path == "/v1/chat/completions"
        return web.json_response(completion() if is_chat else message("Hi", stop_reason="end_turn"))

    [engine] = (await rig.start(1)).engines
    engine.answer = answer
    (folder.path / "a.png").write_bytes(image(1))
    (folder.path / "a.mp3").write_bytes(b"a sound")
    source = {"type": "image", "source": {"type": "url", "url": "a.png"}}
    lines = [
        {"messages": [user({"type": "image_url", "image_url": {"url": "a.png"}})], "stream": True},
        line("anthropic", {"messages": [user(source)]}, "/v1/messages"),
        line("words", {"file_url": "a.mp3", "response_format": "text"}, "/v1/audio/transcriptions"),
        line("sound", {"input": "Hello"}, "/v1/audio/speech"),
    ]
    assert (await folder.run("-i", "-", given=gzip.compress(jsonl(lines)))).status == 0
    got = {each.target: each.body for each in engine.received}
    assert json.loads(got["/v1/chat/completions"]) == {
        "messages": [user(image_part(image(1)))],
        "stream": False,
    }
    inline = {"type": "base64", "media_type": "image/png", "data": b64(image(1))}
    assert json.loads(got["/v1/messages"])["messages"][0]["content"][0]["source"] == inline
    assert b"\r\n\r\na sound\r\n" in got["/v1/audio/transcriptions"]
    bodies = {name: result["response"]["body"] for name, result in folder.results.items()}
    assert (bodies["words"], bodies["sound"]) == ("Hello", "data:audio/mpeg;base64,//s=")


@pytest.mark.parametrize("is_evicted", [False, True])
async def test_a_bare_uuid_runs_after_its_payload_and_gets_it_if_need_be(rig, folder, is_evicted):
    async def answer(request):
        [part] = json.loads(engine.received[-1].body)["messages"][0]["content"]
        if "image_url" in part:
            await asyncio.sleep(0.05)  # time for a bare one to overtake it, if it could
            cached.append(not is_evicted)
        elif not any(cached):
            miss = "Cache miss for image at index 0 but data is not provided."
            return web.json_response({"error": {"message": miss}}, status=400)
        return await engine.ok(request)

    [engine], cached = (await rig.start(1)).engines, []
    engine.answer = answer
    bare = {"type": "image_url", "uuid": "page"}
    whole = bare | {"image_url": {"url": data_url(image(1))}}
    folder.write(line(n, {"messages": [user(part)]}) for n, part in enumerate([bare, whole]))
    assert (await folder.run()).status == 0
    parts = [body["messages"][0]["content"][0] for body in sent(rig)]
    assert parts == [whole, bare, whole][: 2 + is_evicted]


async def test_a_dry_run_says_what_the_order_saves(rig, folder):
    await rig.start(1)
    folder.write(chat(image(page), text=text) for text in "abcd" for page in range(32))
    run = await folder.run("--dry-run")
    assert "128 requests, with 32 distinct images" in run.said
    assert "128 in the file's order, and 32 in the planned one" in run.said
    assert (run.status, sent(rig), folder.output.exists()) == (0, [], False)
