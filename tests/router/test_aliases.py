"""An alias stands for a model, and can move to another under load."""

import gzip
import json

import aiohttp
import pytest

from tests.bodies import chat, encode, image
from tests.router.rig import in_both_modes, placed
from tests.waiting import until


async def start(rig, **settings):
    rig.engines = [await rig.new_engine(name, models=[f"org/{name}"]) for name in ("v1", "v2")]
    rig.router = await rig.new_router(**settings)


async def listed(rig, **headers):
    async with rig.client.get("/v1/models", headers=headers) as reply:
        return sorted(card["id"] for card in (await reply.json())["data"])


@pytest.mark.parametrize(
    "template",
    [
        b'{"model":"%b"}',
        b'{ "metadata": {"model": "default"},\n "temperature": 1.50, "model" : "%b", "n": 1e0 }',
        b'{"model": "default", "text": "\\"model\\": \\"default\\"", "model": "%b"}',
        b'{"prompt": [' + b"1," * 200_000 + b'1], "model": "%b"}',
        b'{"image_url": "' + b"A" * 3_000_000 + b'", "model": "%b"}',
    ],
    ids=["plain", "nested too", "twice", "token ids", "large"],
)
async def test_only_the_model_field_is_rewritten(rig, template):
    await start(rig, aliases={"default": "org/v2"})
    for spelling in (b"default", rb"\u0064efault", b"org/v2"):
        assert placed(await rig.post(template % spelling))[0] == "v2"
    await rig.post(gzip.compress(template % b"default"), headers={"Content-Encoding": "gzip"})
    assert [each.body for each in rig.engines[1].received] == [template % b"org/v2"] * 4
    assert "Content-Encoding" not in rig.engines[1].received[-1].headers
    assert await rig.metric("limpet_client_requests_total", model="org/v2") == 4
    assert await rig.metric("limpet_buffered_bytes") == 0


async def test_a_form_may_name_one(rig):
    await start(rig, aliases={"default": "org/v2"})
    form = aiohttp.FormData({"prompt": "default", "model": "default"})
    form.add_field("file", b"sound", filename="a.wav")
    assert placed(await rig.post(form, path="/v1/audio/transcriptions"))[0] == "v2"
    body = rig.engines[1].received[0].body
    assert b'"prompt"\r\n\r\ndefault\r\n' in body
    assert b'"model"\r\n\r\norg/v2\r\n' in body


async def test_a_body_that_hides_its_model_among_many_is_refused(rig):
    await start(rig, aliases={"default": "org/v2"})
    reply = await rig.post({"metadata": [{"model": "default"}] * 1000, "model": "default"})
    assert (reply.status, (await reply.json())["error"]["code"]) == (400, "unreadable_body")


@in_both_modes
async def test_it_moves_with_its_clients_rights_and_a_broken_edit_changes_nothing(rig, tmp_path):
    def write(aliases):
        client = "{name: app, api_key: k, models: [default]}"
        file.write_text(f"clients: [{client}]\naliases: {aliases}\n")

    async def engine_for(model):
        reply = await rig.post(encode(chat(image(1), model=model)), headers={"x-api-key": "k"})
        return reply.headers.get("x-limpet-engine", reply.status)

    async def has_moved():
        engine = await engine_for("default")
        assert engine in ("v1", "v2")
        return engine == "v2"

    file = tmp_path / "limpet.yaml"
    write("{default: org/v1, other: org/v2, not-yet: 1.10}")
    await start(rig, config=file)
    assert [await engine_for(each) for each in ("default", "other", "org/v2")] == ["v1", 403, 403]
    assert await listed(rig, **{"x-api-key": "k"}) == ["default", "org/v1"]

    write("{default: org/v2}")
    await until(has_moved)
    assert json.loads(rig.engines[1].received[0].body)["model"] == "org/v2"
    assert await engine_for("org/v1") == 403

    write("{default: other, other: org/v1}")
    await rig.until_metric("limpet_config_broken", 1)
    assert await engine_for("default") == "v2"
