"""Named clients in the config file: their keys, their mistakes, and edits while the router runs."""

import pytest

from limpet.router.config.errors import SettingsError
from limpet.router.config.settings import RouterSettings
from limpet.router.server import Router
from tests.bodies import chat
from tests.waiting import until

BROKEN = {
    "{name: a, api_key: hunter2}": "a: this name is given twice",
    "{name: b, api_key: hunter1}": "b: its key is also that of a",
    "{name: b, api_key_env: SAME}": "b: its key is also that of a",
    "{name: b, api_key: hunter-plain}": "must differ from --api-key",
    "{name: b, api_key: hunter-admin}": "must differ from --api-key, --admin-key",
    "{name: b, api_key: hunter-metrics}": "and --metrics-key",
    "{name: Anonymous, api_key: hunter2}": "name: anonymous stands for",
    "{name: 'b hunter2', api_key: k}": "name: expected up to 64",
    f"{{name: {'b' * 65}, api_key: k}}": "name: expected up to 64",
    "{api_key: hunter2}": "name: Field required",
    "hunter2": "clients: Input should be",
    "{name: b}": "exactly one of",
    "{name: b, api_key: hunter2, api_key_env: SAME}": "exactly one of",
    "{name: b, api_key: }": "api_key is empty",
    "{name: b, api_key_file: ''}": "api_key_file: ",
    "{name: b, api_key_file: hunter2}": "cannot read its api_key_file: No such file",
    "{name: b, api_key_file: blank}": "its api_key_file is empty",
    "{name: b, api_key_file: two}": "printable ASCII with no spaces",
    "{name: b, api_key_file: wide}": "not UTF-8",
    "{name: b, api_key_file: huge}": "too long",
    "{name: b, api_key_env: hunter2}": "empty or not set",
    "{name: b, api_key: k, priority: urgent}": "'high', 'normal' or 'low'",
    "{name: b, api_key: k, weight: 0}": "weight: ",
    "{name: b, api_key: k, models: }": "models: none is listed",
    "{name: b, api_key: k, models: []}": "models: none is listed",
    "{name: b, api_key: k, models: 'm, n'}": "as a list",
    "{name: b, api_key: k, max_concurrent: 0}": "max_concurrent: ",
    "{name: b, api_key: k, tokens_per_minute: 10k}": "tokens_per_minute: ",
    "{name: b, api_key: k, tokens_per_minute: 10,000}": "(a name)",
}
KEY_FILES = {"blank": b"\r\n", "two": b"hunter2\nhunter3", "wide": "k".encode("utf-16")}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "limpet.yaml"


def listing(*clients):
    return "clients:\n" + "".join(f"  - {client}\n" for client in clients)


async def status(rig, key):
    return (await rig.post(chat(), headers={"x-api-key": key})).status


async def until_status(rig, key, expected):
    async def has_it():
        return await status(rig, key) == expected

    await until(has_it)


@pytest.mark.parametrize(("entry", "cause"), BROKEN.items(), ids=range(len(BROKEN)))
async def test_a_broken_client_is_refused_with_its_line(file, monkeypatch, entry, cause):
    monkeypatch.setenv("SAME", "hunter1")
    for name, content in (KEY_FILES | {"huge": b"k" * 10_000}).items():
        file.with_name(name).write_bytes(content)
    file.write_text(listing("{name: a, api_key: hunter1}", entry))
    keys = {
        "api_key": ["hunter-plain"],
        "admin_key": "hunter-admin",
        "metrics_key": "hunter-metrics",
    }
    with pytest.raises(SettingsError) as refusal:
        await Router(RouterSettings(config=file, port=0, **keys)).__aenter__()
    assert ", line 3: " in str(refusal.value)
    assert cause in str(refusal.value)
    assert "hunter" not in str(refusal.value)


async def test_keys_come_from_files_and_variables_and_files_rotate(rig, file, monkeypatch):
    monkeypatch.setenv("B_SECRET", "from-variable\n")
    (beside := file.with_name("a.key")).write_bytes(b"\xef\xbb\xbffirst\r\n")
    file.write_text(listing("{name: a, api-key-file: a.key}", "{name: b, api_key_env: B_SECRET}"))
    await rig.start(1, config=file, clients=[{"name": "c", "api_key": "from-python"}])
    for key in ("first", "from-variable", "from-python"):
        assert await status(rig, key) == 200
    beside.write_text("second\n")
    await until_status(rig, "second", 200)
    assert (await status(rig, "first"), await status(rig, "from-python")) == (401, 200)


async def test_a_key_file_rotates_without_a_config_file(rig, tmp_path, caplog):
    (key := tmp_path / "key").write_text("first")
    await rig.start(1, clients=[{"name": "a", "api_key_file": key}])
    key.write_text("")
    await until(lambda: "its api_key_file is empty" in caplog.text)
    assert (await status(rig, "first"), await status(rig, "")) == (200, 401)
    key.write_text("second")
    await until_status(rig, "second", 200)


@pytest.mark.parametrize(
    "edit",
    [
        "engines: []\n" + listing("{name: b, api_key: b}", "{name: c}"),
        "engines: [{name: e}]\n" + listing("{name: b, api_key: b}"),
    ],
)
async def test_a_broken_edit_changes_nothing_and_keys_still_rotate(rig, file, caplog, edit):
    engine = await rig.new_engine("e")
    (key := file.with_name("key")).write_text("a")
    file.write_text(
        f"engines: [127.0.0.1:{engine.port}]\n" + listing("{name: a, api_key_file: key}")
    )
    await rig.new_router(healthy=1, config=file)
    file.write_text(edit)
    await until(lambda: "Keeping the running engines and clients" in caplog.text)
    assert (await status(rig, "a"), await status(rig, "b")) == (200, 401)
    key.write_text("rotated")
    await until_status(rig, "rotated", 200)


async def test_the_first_client_closes_the_router_once_its_key_file_is_there(rig, file, caplog):
    file.write_text("engines: []")
    await rig.start(1, config=file)
    file.write_text("engines: []\n" + listing("{name: a, api_key_file: late}"))
    await until(lambda: "cannot read its api_key_file" in caplog.text)
    file.with_name("late").write_text("a")
    await until_status(rig, "", 401)
    assert await status(rig, "a") == 200


@pytest.mark.parametrize("edit", ["clients: []", "clients:", "port: 0"])
async def test_removing_the_last_client_lets_nobody_in(rig, file, caplog, edit):
    file.write_text(listing("{name: a, api_key: a}"))
    await rig.start(1, config=file)
    file.write_text(edit)
    await until_status(rig, "a", 401)
    assert await status(rig, "") == 401
    assert "all are refused" in caplog.text


async def test_an_unfilled_list_of_clients_lets_nobody_in(rig, file):
    file.write_text("clients:\n")
    await rig.start(1, config=file)
    assert await status(rig, "") == 401


async def test_quotas_outlast_a_reload_and_a_new_key(rig, file):
    def clients(suffix, limit):
        return listing(
            f"{{name: a, api_key: a{suffix}, tokens_per_minute: 10}}",
            f"{{name: b, api_key: b{suffix}{limit}}}",
        )

    file.write_text(clients(1, ""))
    await rig.start(1, config=file)
    assert (await rig.post(chat(text="x" * 4000), headers={"x-api-key": "a1"})).status == 200
    release = rig.engines[0].hold()
    held = rig.post_soon(chat(), headers={"x-api-key": "b1"})
    await until(lambda: rig.engines[0].open_requests)
    file.write_text(clients(2, ", max_concurrent: 1"))
    await until_status(rig, "a2", 429)
    assert await status(rig, "b2") == 429
    release.set()
    assert (await held).status == await status(rig, "b2") == 200
