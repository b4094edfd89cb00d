"""`limpet check --times-file` against an engine that has little room."""

import json
from base64 import b64decode
from io import BytesIO

from aiohttp import web
from PIL import Image

from limpet.tools.replay.log_entries import read_entry
from tests.check.test_check import invoke
from tests.router.conftest import rig as rig

ADMIN_KEY = "an-admin-key-of-some-length"
LARGEST_SIDE = 500  # pixels


async def test_a_small_context_and_a_cache_that_keeps_nothing_are_timed(rig, tmp_path):
    def refusal(message):
        return web.json_response({"error": {"message": message}}, status=400)

    async def miss(request):
        return refusal("Cache miss for image at index 0 but data is not provided.")

    async def answer(request):
        parts = json.loads(engine.received[-1].body)["messages"][0]["content"]
        pictures = [part["image_url"] for part in parts if "image_url" in part]
        if None in pictures:
            return await miss(request)
        if any(width_of(picture["url"]) > LARGEST_SIDE for picture in pictures):
            return refusal("The prompt is longer than the maximum model length of 1024.")
        # The tokens are overstated, so that a few pictures fill the encoder cache.
        usage = {"prompt_tokens": 10_000 if pictures else 50, "completion_tokens": 1}
        events = [{"choices": [{"delta": {"content": "a"}}]}, {"choices": [], "usage": usage}]
        stream = "".join(f"data: {each}\n\n" for each in [*map(json.dumps, events), "[DONE]"])
        return web.Response(text=stream, content_type="text/event-stream")

    facts = {"owner": "vllm", "card": {"max_model_len": 1024}, "answer_name_probe": miss}
    rig.engines = [engine := await rig.new_engine("e0", answer=answer, **facts)]
    router = await rig.new_router(admin_key=ADMIN_KEY)
    times = tmp_path / "times.jsonl"
    result = await invoke("--router", router.url, "--admin-key", ADMIN_KEY, "--times-file", times)
    assert result.exit_code == 0, result.stderr
    lines = map(json.loads, times.read_text().splitlines())
    stays = [read_entry(line, file=0).stay for line in lines]
    assert len(stays) > 50
    assert {(stay.output_tokens, stay.files_not_sent) for stay in stays} == {(1, 0)}
    assert all(stay.start < stay.first_token <= stay.end for stay in stays)


def width_of(url):
    return Image.open(BytesIO(b64decode(url.partition(",")[2]))).width
