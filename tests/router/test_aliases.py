"""An alias stands for a model, and can move to another under load."""

import gzip
import json

import aiohttp
import pytest

from tests.bodies import chat, encode, image
from tests.router.faults import until_nothing_is_held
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
        b'{"messages": [' + b'{"model": "default"},' * 1000 + b'{}], "model": "%b"}',
        rb'{"messages": [{"model": "default"}], "m\u006Fdel": "%b"}',
    ],
    ids=["plain", "nested too", "twice", "token ids", "large", "in a history", "escaped key"],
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


@in_both_modes
@pytest.mark.parametrize("keyed", [False, True])
async def test_queued_requests_follow_it(rig, tmp_path, keyed):
    def write(model):
        clients = "clients: [{name: app, api_key: k, models: [default, org/v1]}]\n" * keyed
        file.write_text(f"{clients}aliases: {{default: {model}}}\n")

    def ask(model, seed):
        return rig.post_soon(chat(image(seed), model=model), headers={"x-api-key": "k"})

    file = tmp_path / "limpet.yaml"
    write("org/v1")
    await start(rig, config=file, max_in_flight=1)
    old, new = rig.engines
    release = old.hold()
    running = ask("default", 0)
    await until(lambda: old.open_requests)
    by_name, by_alias = ask("org/v1", 1), [ask("default", seed) for seed in range(2, 6)]
    await rig.until_metric("limpet_queued_requests", 5)

    write("org/v2")
    assert {placed(await reply)[0] for reply in by_alias} == {"v2"}
    assert [json.loads(each.body)["model"] for each in new.received] == ["org/v2"] * 4
    release.set()
    assert [placed(await reply)[0] for reply in (running, by_name)] == ["v1", "v1"]
    await until_nothing_is_held(rig)


async def test_they_follow_it_only_once_its_new_model_has_an_engine(rig, tmp_path):
    file = tmp_path / "limpet.yaml"
    file.write_text("aliases: {default: org/v1}")
    await start(rig, config=file, max_in_flight=1)
    old, new = rig.engines
    old.hold()
    rig.post_soon(chat(model="org/v1"))
    await until(lambda: old.open_requests)
    queued = rig.post_soon(chat(model="default"))
    await rig.until_metric("limpet_queued_requests", 1)
    file.write_text("aliases: {default: org/v3}")

    async def has_moved():
        return (await (await rig.client.get("/status.json")).json())["aliases"][
            "default"
        ] == "org/v3"

    await until(has_moved)
    new.models = ["org/v3"]
    assert placed(await queued)[0] == "v2"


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
