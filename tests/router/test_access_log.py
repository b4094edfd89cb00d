import asyncio
import json

import pytest
from aiohttp import web

from limpet.router.config.errors import SettingsError
from limpet.router.config.settings import RouterSettings
from limpet.router.media.hints import read_hints
from limpet.router.server import Router
from tests.bodies import b64, chat, encode, image
from tests.router.rig import CHAT, placed
from tests.router.test_model_load import gauges
from tests.waiting import until


async def entries(file, count):
    await until(lambda: file.exists() and file.read_text().count("\n") == count)
    return list(map(json.loads, file.read_text().splitlines()))


async def test_a_line_says_what_happened_and_holds_no_content(rig, tmp_path):
    await rig.start(2, access_log=(file := tmp_path / "log"), api_key=["secret-key"])
    body = chat(image(1), image(2), text="secret question", model='a\n"b"')
    headers = {"x-api-key": "secret-key", "x-session-id": "secret-user", "x-request-id": "mine"}
    reply = await rig.post(body, path=CHAT + "?secret", headers=headers)
    await rig.post(body)
    served, refused = await entries(file, 2)

    assert (served["limpet_log"], served["id"], served["model"]) == (1, "mine", 'a\n"b"')
    assert (served["engine"], served["reason"], served["status"]) == (*placed(reply), 200)
    assert [int(key, 16) for key in served["media"]] == list(read_hints(encode(body)).media)
    assert [block.split(":")[3:] for block in served["blocks"] if block.count(":") == 3] == [
        [key] for key in served["media"]
    ]
    assert (served["stream"], served["prompt_tokens"]) == (False, None)
    assert 0 < served["first_byte_seconds"] <= served["seconds"]
    assert (refused["status"], refused["engine"], refused["media"]) == (401, None, [])
    assert "secret" not in file.read_text()
    assert b64(image(1))[:16] not in file.read_text()


async def test_a_line_has_the_time_of_a_streams_headers_apart_from_its_first_token(rig, tmp_path):
    prefill = 0.02  # seconds

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await rig.metric("limpet_requests_total")  # By now the router has read those headers.
        await asyncio.sleep(prefill)
        await response.write(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\ndata: [DONE]\n\n')
        return response

    [engine] = (await rig.start(1, access_log=(file := tmp_path / "log"))).engines
    engine.answer = answer
    await rig.post(chat(stream=True))
    [line] = await entries(file, 1)
    sent = line["attempts"][0]["sent_seconds"]
    assert sent <= line["headers_seconds"] < line["first_byte_seconds"] - prefill / 2


async def test_a_line_has_each_attempt_and_its_engines_load(rig, tmp_path):
    bad, good = (await rig.start(2, access_log=(file := tmp_path / "log"))).engines
    bad.metrics = good.metrics = gauges(running=3, waiting=0, kv_usage=0.25)
    await rig.until_metric("limpet_model_saturation", 0.25)
    bad.fail_with(500)
    await rig.post(chat(next(rig.images_at_home_on(bad))))
    [line] = await entries(file, 1)

    first, second = line["attempts"]
    assert 0 <= first.pop("sent_seconds") <= second.pop("sent_seconds") <= line["seconds"]
    load = {"in_flight": 0, "running": 3, "waiting": 0, "kv_usage": 0.25, "kv_tokens": None}
    assert first == {"engine": "e0", "reason": "home", "retry_cause": "error"} | load
    assert second == {"engine": "e1", "reason": "failover", "retry_cause": None} | load


async def test_it_follows_a_rotation_and_outlasts_a_lost_folder(rig, tmp_path, caplog):
    (folder := tmp_path / "logs").mkdir()
    await rig.start(1, access_log=(file := folder / "log"))
    folder.rename(tmp_path / "old")
    assert (await rig.post(chat())).status == 200
    await until(lambda: "Cannot write the access log" in caplog.text)
    folder.mkdir()
    await rig.post(chat())
    await entries(file, 1)
    await until(lambda: "lacks 1 requests" in caplog.text)


async def test_the_last_lines_are_written_at_the_end(rig, capsys):
    await rig.start(1, access_log="-")
    await rig.post(chat())
    await rig.aclose()
    assert json.loads(capsys.readouterr().out)["status"] == 200


async def test_a_file_that_cannot_be_written_is_named_at_start(tmp_path):
    with pytest.raises(SettingsError, match="--access-log: cannot write"):
        await Router(RouterSettings(port=0, access_log=tmp_path)).__aenter__()
