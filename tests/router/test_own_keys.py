"""The router's own keys: each follows the config file, and none reaches an engine."""

import json
from base64 import b64encode
from urllib.parse import quote

import pytest

from limpet.router.config.errors import SettingsError
from limpet.router.config.settings import RouterSettings
from limpet.router.server import Router
from tests.bodies import chat
from tests.router.rig import CHAT, METRICS_KEY, in_both_modes
from tests.router.test_client_config import status, until_status
from tests.router.test_named_clients import bearer
from tests.waiting import until

ADMIN, PLAIN, NAMED = "hunter:/admin=", "hunter-plain", "hunter-named"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "limpet.yaml"


def basic(credentials):
    return "Basic " + b64encode(credentials.encode()).decode()


def ways_to_send(key):
    return [
        ("Authorization", basic(f"trainer:{key}")),
        ("Authorization", basic(f":{key}").rstrip("=").replace("Basic", "basic")),
        ("Authorization", basic(f"{key}:" if ":" not in key else key)),
        *(("Authorization", f"{scheme}{key}") for scheme in ("", "Token ", "Bearer \t")),
        *((name, key) for name in ("api-key", "x-goog-api-key", "x-request-id", "x-session-id")),
        ("X-Forwarded-Authorization", f"Bearer {key}"),
        ("Cookie", f'theme=dark; token="{key}"'),
        ("Referer", f"http://page.test/?key={quote(key, safe='')}&a=1"),
    ]


async def causes(rig, key=METRICS_KEY):
    async with rig.client.get("/status.json", headers=bearer(key)) as reply:
        document = await reply.json()
    return document["verdict"], document["causes"]


async def until_causes(rig, *expected):
    async def has_them():
        return await causes(rig) == ("degraded" if expected else "serving", list(expected))

    await until(has_them)


@in_both_modes
@pytest.mark.parametrize("asks_for_key", [False, True])
async def test_no_key_reaches_an_engine_however_it_is_sent(rig, tmp_path, asks_for_key):
    keys = {"admin_key": ADMIN}
    if asks_for_key:
        keys |= {"api_key": [PLAIN], "clients": [{"name": "a", "api_key": NAMED}]}
    await rig.start(1, access_log=tmp_path / "log", **keys)
    own = [("x-api-key", PLAIN)] * asks_for_key + [("x-kept", "a value of some length")]
    for key in [ADMIN, METRICS_KEY] + [PLAIN, NAMED] * asks_for_key:
        for name, value in ways_to_send(key):
            path = f"{CHAT}?a=1&api-key={quote(key, safe='')}&b=%2F"
            assert (await rig.post(chat(), path, headers=[*own, (name, value)])).status == 200
            received = rig.engines[0].received[-1]
            assert received.headers.get(name) != value, value
            assert received.headers["x-kept"]
            assert received.target.lower() in (f"{CHAT}?a=1&b=%2f", f"{CHAT}?a=1&b=/")
    assert "hunter" not in (tmp_path / "log").read_text()


async def test_other_credentials_still_reach_an_engine_that_checks_them(rig):
    await rig.start(1, admin_key=ADMIN)
    await rig.post(chat(), headers={"Authorization": basic("user:theirs"), "api-key": ADMIN})
    assert rig.engines[0].received[-1].headers["Authorization"] == basic("user:theirs")


@pytest.mark.parametrize(("key", "seen"), [(METRICS_KEY, None), ("theirs", "Bearer theirs")])
async def test_an_operators_call_passes_on_only_a_foreign_key(rig, key, seen):
    await rig.start(1, admin_key=ADMIN)
    path = f"/admin/engines/e0/direct/version?key={quote(ADMIN)}"
    await rig.client.get(path, headers=bearer(key) | {"x-api-key": ADMIN})
    received = rig.engines[0].received[-1]
    assert (received.target, received.headers.get("Authorization")) == ("/version", seen)


@in_both_modes
async def test_every_key_follows_the_file(rig, file):
    def write(suffix):
        names = ("api_key", "admin_key", "metrics_key", "engine_api_key")
        file.write_text(json.dumps({name: name + suffix for name in names}))

    async def opens(path, key):
        return (await rig.client.get(path, headers=bearer(key))).status == 200

    write("-1")
    await rig.start(1, config=file, metrics_key=None)
    for suffix, other in (("-1", "-2"), ("-2", "-1")):
        write(suffix)
        await until_status(rig, "api_key" + suffix, 200)
        assert rig.engines[0].received[-1].headers["Authorization"].endswith(suffix)
        assert await status(rig, "api_key" + other) == 401
        for path, name in (("/admin/engines", "admin_key"), ("/status.json", "metrics_key")):
            assert await opens(path, name + suffix)
            assert not await opens(path, name + other)
    assert await causes(rig, "metrics_key-2") == ("serving", [])


async def test_keys_can_be_added_and_removed_but_no_edit_opens_the_router(rig, file):
    async def admin_answers(expected):
        return (await rig.client.get("/admin/engines", headers=bearer(ADMIN))).status == expected

    file.write_text("engines: []")
    await rig.start(1, config=file)
    file.write_text(f"engines: []\nadmin_key: {ADMIN}")
    await until(lambda: admin_answers(200))
    password = {"Authorization": basic(f"trainer:{ADMIN}")}
    assert (await rig.post(b"", "/reset_prefix_cache", headers=password)).status == 200
    assert "Authorization" not in rig.engines[0].received[-1].headers
    file.write_text("engines: []")
    await until(lambda: admin_answers(404))
    await rig.post(chat(), headers=bearer(ADMIN))  # which another router may still accept
    assert "Authorization" not in rig.engines[0].received[-1].headers

    file.write_text("engines: []\napi_key: [one, two]")
    await until_status(rig, "", 401)
    assert await status(rig, "two") == 200
    file.write_text("engines: []")
    await until_status(rig, "two", 401)
    assert await status(rig, "") == 401
    assert "To ask for no key, restart" in str(await causes(rig))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("api_key: hunter2\nadmin_key: hunter2", "line 2: --admin-key must differ"),
        ("admin_key: [hunter2]", "line 2: admin_key: "),
        ("api_key: [a, 'hunter 2']", "line 2: api_key: a key must be printable"),
        ("admin_key: hunter2\nclients: [{name: a, api_key: hunter2}]", "line 3: clients: a: its"),
    ],
)
async def test_a_key_that_cannot_be_used_is_refused_with_its_line(file, keys, cause):
    file.write_text(f"engines: []\n{keys}")
    with pytest.raises(SettingsError, match=cause) as refusal:
        await Router(RouterSettings(config=file, port=0)).__aenter__()
    assert "hunter" not in str(refusal.value)


async def test_an_edit_that_is_not_in_force_is_in_the_verdict_until_it_is_undone(rig, file):
    first = "api_key: ignored\nengines: []\n"
    file.write_text(first)
    await rig.start(1, config=file, api_key=["given"])
    await until_causes(rig)
    for edit, cause in {
        first + "queue_timeout: 1": "queue_timeout is not in force, since it needs a restart",
        first + "policy: hunter2": "policy is not in force, since its value is not valid",
        "api_key: hunter2\nengines: []": "api_key is not in force, since RouterSettings.api_key "
        "overrides the file",
        "engines: [{url: '127.0.0.1:1', name: e0}]": "the engine e0 is not in force, since "
        "--engine overrides the file",
    }.items():
        file.write_text(edit)
        await until_causes(rig, f"The edit of {cause}.")
    assert (await status(rig, "given"), await status(rig, "hunter2")) == (200, 401)
    file.write_text("api_key: given\nengines: []\nqueue_timeout: 300.0")  # all as it runs
    await until_causes(rig)
