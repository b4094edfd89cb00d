"""`${NAME}` in the config file, and keys that are only the name of a variable."""

import json
import random
import string

import pytest

from limpet.router.config.errors import SettingsError
from limpet.router.config.file import parse_config
from limpet.router.config.settings import RouterSettings
from limpet.router.server import Router
from tests.bodies import chat
from tests.router.rig import ADMIN_KEY
from tests.waiting import until

PLACEHOLDERS = [
    *("$HUNTER", "$hunter_key", "$hunterKey", "$$HUNTER", "${HUNTER}", "${hunter}", '"${hunter}"'),
    *("${HUNTER:-a}", "${HUNTER-a}", "${hunter:?unset}", "${env:HUNTER}", "${oc.env:HUNTER}"),
    *("$(HUNTER)", "$(cat hunter)", "%HUNTER%", "%(hunter)s", "$env:Hunter", "%env(HUNTER)%"),
    *("{{ hunter }}", "{{hunter}}", "{{ .Values.hunter }}", "${{ secrets.HUNTER }}"),
    *("os.environ/HUNTER", "os.environ['HUNTER']", "process.env.HUNTER", "env:HUNTER"),
    *("env://HUNTER", "env(HUNTER)", "{env:HUNTER}", "{$HUNTER}", "<%= ENV['HUNTER'] %>"),
    *("<HUNTER>", "@HUNTER@", "__HUNTER__", "!ENV HUNTER"),
    *("sk-${HUNTER}", "sk-$(HUNTER)", "sk-$HUNTER_KEY"),
]
ODD_KEYS = ["pa$$word", "$ecret", "$2b$12$aB", "a${b", "a${9!}b", "%aB3%", "envoy", "env-1", "k$"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "limpet.yaml"


async def refusal_of(file, text):
    file.write_text(text)
    with pytest.raises(SettingsError) as refusal:
        await Router(RouterSettings(config=file, port=0)).__aenter__()
    return str(refusal.value)


async def status(rig, key):
    return (await rig.post(chat(), headers={"x-api-key": key})).status


async def test_the_variable_is_the_key_and_its_name_is_not(rig, file, monkeypatch, caplog):
    engine = await rig.new_engine("a", key="for-engine")
    for name, value in {"TEAM": "sesame\n", "ENGINE": "engine", "PORT": str(engine.port)}.items():
        monkeypatch.setenv(name, value)
    engines = "engines:\n- url: 127.0.0.1:${PORT}\n  api_key: for-${ENGINE}\n"
    file.write_text(engines + "clients: [{name: a, api_key: ${TEAM}}]")
    await rig.new_router(healthy=1, config=file)
    assert (await status(rig, "sesame"), await status(rig, "${TEAM}")) == (200, 401)

    monkeypatch.delenv("LATE", raising=False)
    file.write_text(engines + "clients: [{name: a, api_key: ${LATE}}]")
    await until(lambda: "line 4: the variable LATE is empty or not set" in caplog.text)
    assert await status(rig, "${LATE}") == 401


@pytest.mark.parametrize(
    "value", ["a, b: [c}] #d", "*a", "null", "0123", "'\"\\1", "a\nb: c", "${B}"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_a_variable_holds_stays_text(file, monkeypatch, value, encoding):
    monkeypatch.setenv("A", value)
    text = (
        "# é ${UNSET}\na: ${A}\nb: [${A}, '${A}', \"${A}\", {c: ${A}}]\nd: >-\n  ${A}\ne: x${A}${A}"
    )
    assert parse_config(file, text.encode(encoding)).values == {
        "a": value,
        "b": [value, value, value, {"c": value}],
        "d": value,
        "e": f"x{value}{value}",
    }


def test_a_setting_that_takes_json_gets_a_number_unless_it_is_quoted(file, monkeypatch):
    for name, value in {"N": "64", "ON": "true", "TEXT": "[1]"}.items():
        monkeypatch.setenv(name, value)
    text = b"options: {a: ${N}, b: '${N}', c: [${ON}], d: ${TEXT}, e: 1e3}"
    options = json.loads(parse_config(file, text).values["options"])
    assert options == {"a": 64, "b": "64", "c": [True], "d": "[1]", "e": "1e3"}


def test_a_second_dollar_gives_the_text_itself_and_other_text_stays(file):
    values = parse_config(file, b"a: [$${A}, $A, $$, ${A:-b}]\nb: !other c\n${A}: d").values
    assert values == {"a": ["${A}", "$A", "$$", "${A:-b}"], "b": "c", "${A}": "d"}
    assert parse_config(file, b"a: [{b: 'c${d'}]").values == {"a": [{"b": "c${d"}]}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "the variable TEAM_KEY is empty or not set"),
        (" \n", "the variable TEAM_KEY is empty or not set"),
        ("hunter\udcff", "a variable is not UTF-8 text"),
        ("$HUNTER", "clients: api_key: a key must not be a variable's name"),
    ],
    ids=range(4),
)
async def test_an_unfit_variable_is_named_with_its_line(file, monkeypatch, value, cause):
    monkeypatch.delenv("TEAM_KEY", raising=False)
    if value:
        monkeypatch.setenv("TEAM_KEY", value)
    refusal = await refusal_of(file, "clients:\n- {name: a, api_key: ${TEAM_KEY}}")
    assert f"line 2: {cause}" in refusal
    assert "hunter" not in refusal.lower()


@pytest.mark.parametrize(
    "entry",
    [
        "clients: [{name: a, api_key: ${hunter2}}]",
        "clients: [{name: a, api_key: ${HUNTER:-a}}]",
        "clients: [{name: a, api_key: {{ hunter }}}]",
        "clients: [{name: a, api_key: !ENV HUNTER}]",
        "clients: [{name: a, api_key_file: key}]",
        "api_key: !ENV [HUNTER, a]",
        "api_key: [a, !secret hunter]",
        "admin_key: !!python/object/apply:os.getenv [HUNTER]",
        "engines: ['a,api_key=$HUNTER']",
        "engines: ['http://me:$HUNTER@a']",
    ],
)
async def test_a_placeholder_is_refused_wherever_a_key_goes(file, entry):
    file.with_name("key").write_text("${HUNTER}\n")
    refusal = await refusal_of(file, f"port: 0\n{entry}")
    cause = refusal.partition(", line 2: ")[2]
    assert "variable" in cause
    assert "hunter" not in cause.lower()


async def test_the_admin_api_refuses_each_form(rig):
    await rig.start(1, admin_key=ADMIN_KEY)
    for key in PLACEHOLDERS:
        engine = {"url": f"127.0.0.1:{rig.engines[0].port}", "name": "new", "api_key": key}
        code, document = await rig.admin("POST", "engines", json=engine)
        assert code == 400, key
        assert "must not be a variable's name" in document["error"]["message"], key
        assert "hunter" not in str(document).lower()


def test_odd_and_random_keys_are_still_keys(file):
    rng, signs = random.Random(0), string.ascii_letters + string.digits + string.punctuation
    keys = [*ODD_KEYS, *("".join(rng.choices(signs, k=24)) for _ in range(2000))]
    values = parse_config(file, f"api_key: {json.dumps(keys)}".encode()).values
    assert [key.get_secret_value() for key in RouterSettings(**values).api_key] == keys
