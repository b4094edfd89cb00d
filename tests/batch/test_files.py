"""Files that change while a job runs, and files that are large."""

import gc
import json
import re
import tracemalloc
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from limpet.tools.batch.errors import BatchError
from tests.batch.jobs import line
from tests.batch.replies import completion
from tests.bodies import image, image_part, user
from tests.waiting import until


def about(path, question="What is this?", kind="image_url"):
    return {"model": "m", "messages": [user({"type": kind, kind: {"url": path}}, question)]}


def on_first_request(engine, action):
    async def answer(request):
        if len(engine.received) == 1:
            action()
        return await engine.ok(request)

    engine.answer = answer


async def test_a_picture_that_changes_is_never_answered_under_its_old_digest(rig, folder):
    def change():
        pictures["edited"].write_bytes(image("new"))
        (spare := folder.path / "spare").write_bytes(image("new", 999))
        spare.replace(pictures["replaced"])
        pictures["deleted"].unlink()
        pictures["saved again"].write_bytes(image("saved again"))

    [engine] = (await rig.start(1)).engines
    names = "edited", "replaced", "deleted", "saved again"
    pictures = {name: folder.path / f"{name}.png" for name in names}
    for name, path in pictures.items():
        path.write_bytes(image(name))
    first = [line(f"n{number}") for number in range(40)]
    folder.write([*first, *(line(name, about(f"{name}.png")) for name in names)])
    on_first_request(engine, change)
    assert (await folder.run_in_process()).errors == {"bad_line": 3}
    assert "'edited.png' has changed" in folder.results["edited"]["error"]["message"]
    assert len(engine.received) == 41

    pictures["deleted"].write_bytes(image("new"))
    assert (await folder.run()).status == 0
    parts = [json.loads(got.body)["messages"][0]["content"][0] for got in engine.received[41:]]
    assert (len(parts), parts.count(image_part(image("new")))) == (3, 2)


@pytest.mark.parametrize("change", ["deleted", "replaced", "added to"])
async def test_a_job_whose_output_is_changed_stops(rig, folder, change):
    def act():
        if change != "added to":
            folder.output.unlink()
        if change != "deleted":
            folder.output.write_text("My notes")

    [engine] = (await rig.start(1)).engines
    on_first_request(engine, act)
    folder.write(line(f"n{number}") for number in range(40))
    with pytest.raises(BatchError, match="changed while the job ran"):
        await folder.run_in_process()
    assert change == "deleted" or folder.output.read_text() == "My notes"


async def test_many_questions_about_a_large_file_take_little_memory(rig, folder):
    [engine] = (await rig.start(1)).engines
    engine.records, release = False, engine.hold()
    (folder.path / "a.mp4").write_bytes(image(1, 8 * 2**20))
    folder.write(about("a.mp4", f"Question {number}", "video_url") for number in range(16))
    process = await folder.start()
    await until(lambda: engine.open_requests == 16)  # so the bound is on uploads, not on requests
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())  # noqa: ASYNC240
    release.set()
    assert await process.wait() == 0
    assert int(peak[1]) < 200 * 1024


async def test_an_upload_that_is_cut_is_let_go_at_once(rig, folder):
    async def hang_up_at_first(request):
        if request.method == "POST" and next(posts) < 12:
            request.transport.abort()
        else:
            await request.release()
        return web.json_response(completion())

    posts = count()
    server = await rig.enter_async_context(RawTestServer(hang_up_at_first))
    rig.router = SimpleNamespace(url=f"http://127.0.0.1:{server.port}")
    (folder.path / "a.mp4").write_bytes(image(1, 12 * 2**20))
    folder.write(about("a.mp4", f"Question {number}", "video_url") for number in range(12))
    gc.disable()  # as the command seldom collects, and an error's traceback is a cycle
    rig.callback(gc.enable)
    tracemalloc.start()
    rig.callback(tracemalloc.stop)
    assert (await folder.run_in_process()).succeeded == 12
    _, peak = tracemalloc.get_traced_memory()
    assert peak < 150 * 2**20
