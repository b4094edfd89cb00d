"""The YAML file: read at start, and followed for its engines."""

import asyncio
import json

import pytest

from limpet.router.config.errors import SettingsError
from limpet.router.config.file import parse_config
from limpet.router.config.settings import RouterSettings
from limpet.router.server import Router
from tests.bodies import chat
from tests.cli.process import Server, get, run
from tests.router.rig import ADMIN_KEY
from tests.waiting import until

BROKEN = {
    "engines:\n  - url: [a\n": "line 3: expected ',' or ']'",
    "port:\xa01\nengines: [a]\n": "line 1: this is a no-break space",
    "engines:\n\t- a\n": "line 2: found character",
    "engines:\n  - a\n  - url: b\n    weight: heavy\n": "line 4: engines: weight: ",
    "engines:\n  - url: a\n    wieght: 2\n": "line 3: engines: wieght: ",
    "engines:\n  - a\n  - ftp://user:hunter2@b\n": "line 3: engines: an engine's URL",
    "engines:\n  - http://user:1/hunter2@b\n": "line 2: engines: expected a URL",
    "engines:\n  - name: a\n": "line 2: engines: url: ",
    "engines: [a, a]\n": "line 1: engines: a:80 is given 2 times",
    "engines: [a]\nengines: [b]\n": "line 2: engines is given twice",
    "engines: [a]\nprot: 1\n": "line 2: prot is not a setting; did you mean port?",
    "engines: [{url: a, api_key: x,hunter2}]": "line 1: engines: (a name)",
    "engines: [{url: a, api_key: *hunter2}]": "line 1: found undefined alias",
    "engines: &a [*a]": "refers to itself",
    "engines: [a]\napi_key:\n": "line 2: api_key is empty",
    "engines: [a]\n<<: {prot: 1}": "line 2: prot is not a setting",
    "engines: [a]\n<<: defaults": "line 2: << takes a mapping",
    "engines:\n- url: a\n  <<: [{name: b}, [c]]": "line 3: << takes a mapping",
    "engines:\n- url: a\n  <<:\n  - weight: heavy": "line 4: engines: weight: ",
    "<<: {port: 1}\n<<: {host: a}": "line 2: << is given twice",
    "engines: [a]\n<<: [{api_key: ''}]": "line 2: api_key is empty",
    "&a {<<: *a}": "refers to itself",
    "<<: [&m0 {}"
    + "".join(f", &m{n + 1} {{<<: [*m{n}, *m{n}]}}" for n in range(40))
    + "]": "over 100,000 values",
    "engines: [a]\nhost: {{ hunter2 }}": "line 2: expected a name",
    "engines: [a]\nhost:\n  a: 2024-13-45": "line 3: this is not a valid number, date or tag",
    **{
        f"engines: [a]\nhost: {{a: {tag} hunter2}}": "line 2: this is not a valid"
        for tag in ("!!int", "!!float", "!!bool", "!!timestamp", "!!map", "!other")
    },
    "engines: [a]\nhost: {a: 0x" + "f" * 5000 + "}": "line 2: this is not a valid",
    'engines: [a]\nhost: "\\UFFFFFFFF"': "line 2: an escape",
    'engines: [a]\nhost: "\\U00110000"': "line 2: an escape",
    'engines: [a]\naccess_log: "a\\0"': "line 2: an escape",
    'engines:\n- "a/\\ud800"': "line 2: an escape",
    "": "line 1: expected settings",
    "- a\n": "line 1: expected settings",
    "engines: [a]\n\0": "line 2: this is not UTF-8 text",
    "#" * 2**20 + "\n": "over the limit",
}


def listing(*engines, **fields):
    more = "".join(f", {name}: {value}" for name, value in fields.items())
    lines = (f"  - {{url: '127.0.0.1:{each.port}', name: {each.name}{more}}}\n" for each in engines)
    return "engines:\n" + "".join(lines)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "limpet.yaml"


@pytest.mark.parametrize(("text", "cause"), BROKEN.items(), ids=range(len(BROKEN)))
async def test_a_broken_file_is_refused_with_its_line(file, text, cause):
    file.write_text(text)
    with pytest.raises(SettingsError) as refusal:
        await Router(RouterSettings(config=file, port=0)).__aenter__()
    assert cause in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


async def test_values_stay_text_and_anchors_work(rig, file):
    engine = await rig.new_engine("no", key="0123")
    file.write_text(
        f"engines:\n  - &first {{url: '127.0.0.1:{engine.port}', name: no, api-key: 0123}}\n"
        "  - {<<: *first, name: 1.10, weight: 2}\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    router = await rig.new_router(healthy=2, config=file)
    assert [(each.name, each.weight) for each in router.fleet.engines] == [("no", 1), ("1.10", 2)]


@pytest.mark.parametrize(
    ("merging", "plain"),
    [
        ("<<: {port: 1, api-key: k}\nport: 2", "api_key: k\nport: 2"),
        ("port: 2\n<<: {port: 1, engines: [{url: a}]}", "port: 2\nengines: [{url: a}]"),
        ("<<: [{port: 1}, {port: 2, <<: {host: no}}]", "port: 1\nhost: no"),
        ("<<: {options: {a: 1}}", "options: {a: 1}"),
        (
            "engines: [&a {url: a, weight: 2}, &b {url: b, api_key: k}, {<<: [*a, *b], name: c}]",
            "engines: [{url: a, weight: 2}, {url: b, api_key: k},"
            " {url: a, weight: 2, api_key: k, name: c}]",
        ),
    ],
)
def test_a_merge_reads_as_if_it_were_written_out(file, merging, plain):
    assert parse_config(file, merging.encode()).values == parse_config(file, plain.encode()).values


def test_a_setting_that_takes_json_keeps_its_types_names_and_merges(file):
    text = b"options: {size: &s {max-edge: 9, fit: yes}, <<: [*s, {fit: 0, 2024-01-02: ~}], b: '1'}"
    size = {"max-edge": 9, "fit": True}
    options = json.loads(parse_config(file, text).values["options"])
    assert options == {"size": size, **size, "2024-01-02": None, "b": "1"}


async def test_engines_reload_under_load(rig, file):
    first, second = [await rig.new_engine(name) for name in "ab"]
    file.write_text(listing(first))
    router = await rig.new_router(healthy=1, config=file)
    async with rig.under_load() as answers:
        file.write_text(listing(first, second))
        await until(lambda: answers["b"])
        kept = router.fleet.engines[1]
        (new := file.with_name("new")).write_text(listing(second, weight=3, api_key="k"))
        new.replace(file)
        await until(lambda: router.fleet.engines == [kept])
    assert kept.weight == 3
    await rig.post(chat())
    assert second.received[-1].headers["Authorization"] == "Bearer k"


@pytest.mark.parametrize(
    "edit",
    [
        "engines:\n  - url: [a\n",
        "",
        "engines:\n",
        None,
        "engines: {a: 2024-13-45}",
        'a: "\\UFFFFFFFF"',
    ],
)
async def test_a_broken_edit_keeps_the_running_engines(rig, file, caplog, edit):
    engine = await rig.new_engine("a")
    file.write_text(listing(engine))
    await rig.new_router(healthy=1, config=file)
    file.unlink() if edit is None else file.write_text(edit)
    await until(lambda: "Keeping the running engines" in caplog.text)
    assert ("cannot read" if edit is None else ", line ") in caplog.text
    assert (await rig.post(chat())).status == 200
    file.write_text("engines: []\nport: 1\n")
    await rig.until_healthy(0)
    assert caplog.text.count("Keeping") == 1
    assert "The edit of port is not in force" in caplog.text


async def test_reloading_outlives_an_unforeseen_error(rig, file, caplog, monkeypatch):
    file.write_text(first := listing(await rig.new_engine("a")))
    await rig.new_router(healthy=1, config=file)
    with monkeypatch.context() as patch:
        patch.setattr("limpet.router.admin.reloading.parse_config", lambda *_: 1 / 0)
        file.write_text("engines: []")
        await until(lambda: "ZeroDivisionError" in caplog.text)
    file.write_text(first + "port: 1")
    await until(lambda: "The edit of port is not in force" in caplog.text)


async def test_a_reload_keeps_what_the_admin_api_did(rig, file):
    a, b, c, d = [await rig.new_engine(name) for name in "abcd"]
    file.write_text(listing(a, b))
    router = await rig.new_router(healthy=2, config=file, admin_key=ADMIN_KEY)
    await rig.admin("DELETE", "engines/a")
    await rig.admin("POST", "engines", json=f"127.0.0.1:{c.port},name=c")
    file.write_text(listing(a, b, d))
    await until(lambda: sorted(router.fleet.servers) == ["b", "c", "d"])


async def test_the_command_reads_settings_and_a_flag_beats_them(rig, file):
    engine = await rig.new_engine("a")
    file.write_text("port: 1\napi-key: sesame\nmax_in_flight: ~\n" + listing(engine))
    with Server("route", "--config", file) as router:
        await asyncio.to_thread(router.wait_until_ready)
        assert get(f"{router.url}/v1/models")[0] == 401

    file.write_text("engines: []\nport: http\n")
    result = run("route", LIMPET_CONFIG=str(file))
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"{file}, line 2: port: " in result.stderr
