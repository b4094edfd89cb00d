"""Files that were written for other programs, or by Python's `json.dumps`."""

import json
import shutil
from math import inf, isnan, nan
from pathlib import Path

import pytest
from aiohttp import web

from tests.batch.jobs import asking, line, picture
from tests.batch.replies import completion
from tests.bodies import chat, image, image_part


async def test_azures_routes_and_vllms_file_urls_run(rig, folder):
    [engine] = (await rig.start(1)).engines
    (path := folder.path / "a é.png").write_bytes(image(1))
    urls = [path.as_uri(), f"file://{path}", f"file://localhost{path}", f"file://{path.name}"]
    routes = ["/chat/completions", "chat/completions", "/chat/completions/", "/v1/chat/completions"]
    folder.write(map(line, "abcd", (asking(picture(url)) for url in urls), routes))
    assert (await folder.run()).status == 0
    assert [(got.target, json.loads(got.body)) for got in engine.received] == 4 * [
        ("/v1/chat/completions", asking(image_part(image(1))))
    ]


@pytest.mark.parametrize(
    ("given", "flags", "remedy"),
    [
        (line("a"), ["--model", "m"], "go to `limpet up`"),
        (line("a"), ["-i", "http://127.0.0.1/in.jsonl"], "curl URL |"),
        (line("a"), ["-o", "http://127.0.0.1/out.jsonl"], "Upload it afterwards"),
        (line("a", url="/v3/rerank"), [], "/rerank"),
        (line("a", {"input": "Hi"}, "/embeddings"), [], "Write /v1/embeddings"),
    ],
)
async def test_what_cannot_run_is_refused_with_the_remedy(rig, folder, given, flags, remedy):
    rig.engines = [await rig.new_engine("e0", metrics="vllm:num_requests_running 0\n")]
    rig.router = await rig.new_router()
    folder.write([given])
    run = await folder.run(*flags)
    assert (run.status in (2, 3), remedy in run.said, rig.engines[0].received) == (True, True, [])


async def test_half_an_emoji_and_nan_run_and_resume(rig, folder):
    async def answer(request):
        return web.json_response(completion("Cut \ud83d"))

    [engine] = (await rig.start(1)).engines
    engine.answer = answer
    (folder.path / "caf\udce9.png").write_bytes(image(1))  # a name that is not UTF-8
    cut = asking(picture("caf\udce9.png"), "😀 \ud83d")
    numbers = chat(logit_bias={"7": -inf}, score=nan)
    folder.write([line("a\ud83d", cut), line("a\ud83e", numbers)])
    assert (await folder.run()).status == 0
    bodies = sorted((json.loads(got.body) for got in engine.received), key=len)
    assert bodies[0] == asking(image_part(image(1)), "😀 \ufffd")
    assert (bodies[1]["logit_bias"], isnan(bodies[1]["score"])) == ({"7": -inf}, True)
    assert folder.results["a\ud83d"]["response"]["body"] == completion("Cut \ud83d")
    assert folder.output.read_bytes().isascii()
    assert "Earlier runs did 2" in (await folder.run()).said


async def test_an_output_of_an_earlier_release_resumes(rig, folder):
    [engine] = (await rig.start(1)).engines
    released = Path(__file__).parent.parent / "released/8bf7c1e-batch"
    shutil.copytree(released, folder.path, dirs_exist_ok=True)
    run = await folder.run()
    assert (run.status, "Earlier runs did 3" in run.said, len(engine.received)) == (0, True, 1)
