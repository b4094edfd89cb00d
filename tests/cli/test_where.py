"""`limpet where` must name the engine that a request then reaches."""

import json
import re

import pytest

from tests.bodies import chat, data_url, image, user
from tests.cli.inquiring import complaint, output, rows
from tests.router.conftest import rig as rig
from tests.router.rig import ADMIN_KEY, placed
from tests.waiting import until


@pytest.fixture
def file_of(tmp_path):
    def write(content):
        (path := tmp_path / "page: 1.png").write_bytes(content)
        return path

    return write


async def foretold(router, *arguments):
    text = await output("where", router.url, *arguments)
    return re.search(r"It would go to (\S+) now \((\S+)\)", text).groups()


async def test_the_home_is_that_of_the_callers_key(rig, file_of):
    await rig.start(4, clients=[{"name": name, "api_key": name} for name in "abcdefgh"])
    places = set()
    for key in "abcdefgh":
        place = await foretold(rig.router, file_of(image(1)), "--api-key", key)
        assert place == placed(await rig.post(chat(image(1)), headers={"x-api-key": key}))
        places.add(place)
    assert len(places) > 1


async def test_with_weights_ranks_models_and_engines_out_of_service(rig, file_of):
    models = {"heavy": ["m"], "ranked": ["m", "n"], "down": ["m"], "drained": ["n"], "any": []}
    rig.engines = [await rig.new_engine(name, models=models[name]) for name in models]
    addresses = [{"url": f"127.0.0.1:{each.port}", "name": each.name} for each in rig.engines]
    addresses[0]["weight"], addresses[1]["data_parallel_size"] = 3, 2
    router = await rig.new_router(engine=addresses, healthy=6, admin_key=ADMIN_KEY)
    rig.engines[2].kill()
    await rig.admin("POST", "engines/drained/drain")
    await rig.until_healthy(4)

    seen = set()
    for seed in range(45):
        content, model = image(seed, 300 + seed), ("m", "n", "unlisted")[seed % 3]
        place = await foretold(router, file_of(content), "--model", model)
        assert place == placed(await rig.post(chat(content, model=model)))
        seen.update(place)
    assert seen == {"heavy", "ranked@0", "ranked@1", "any", "home", "drained", "failover"}


async def test_keys_are_those_of_the_access_log_and_no_url_is_fetched(rig, file_of, tmp_path):
    await rig.start(3, access_log=(log := tmp_path / "log"))
    host, content = await rig.new_engine("host"), image(1, 500_000)
    url, inline = f"http://127.0.0.1:{host.port}/a b.png?é", data_url(image(2))
    cases = {url: url, inline: inline, file_of(content): data_url(content)}
    keys = []
    for given, sent in cases.items():
        keys.append(rows(await output("where", rig.router.url, given))[0])
        reply = await rig.post({"messages": [user({"image_url": {"url": sent}})]})
        assert await foretold(rig.router, given) == placed(reply)
    await until(lambda: log.read_text().count("\n") == len(cases))
    assert keys == [f"Key {json.loads(line)['media'][0]}" for line in log.read_text().splitlines()]
    assert host.received == []


@pytest.mark.parametrize(("cap", "load"), [(1, 1), (None, 5)])
async def test_a_busy_home(rig, file_of, cap, load):
    await rig.start(3, max_in_flight=cap)
    home, second, third = rig.ranking(content := image(1))
    release = home.hold()
    held = [rig.post_soon(chat(content)) for _ in range(load)]
    await until(lambda: home.open_requests == load)
    assert rows(await output("where", rig.router.url, file_of(content)))[3:6] == [
        f"1 {home.name} up 1 {load} home",
        f"2 {second.name} up 1 0 goes here now",
        f"3 {third.name} up 1 0",
    ]
    assert await foretold(rig.router, file_of(content)) == placed(await rig.post(chat(content)))
    release.set()
    for request in held:
        await request


async def test_it_names_no_engine_when_it_cannot_know(rig, file_of):
    path = file_of(image(1))
    await rig.start(1, policy="round-robin")
    assert "round-robin, which ignores the ranking" in await output("where", rig.router.url, path)
    router = await rig.new_router()
    rig.engines[0].kill()
    await rig.until_healthy(0)
    assert "it would wait" in await output("where", router.url, path)


async def test_bad_input(rig, file_of, tmp_path):
    rig.engines = [await rig.new_engine(name, models=[name]) for name in "ab"]
    url, path = (await rig.new_router()).url, file_of(image(1))
    assert "name one. The models are: a, b." in await complaint("where", url, path)
    assert "no engine serves it" in await complaint("where", url, path, "--model", "c")
    assert "No such file" in await complaint("where", url, tmp_path / "absent\n")
    assert "not a regular file" in await complaint("where", url, tmp_path)
    assert "empty" in await complaint("where", url, file_of(b""))
