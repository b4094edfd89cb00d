"""Which of a flag, a variable and the config file gives a setting, and how each is read."""

import pytest

from limpet.cli.route import route
from limpet.router.config.errors import SettingsError
from limpet.router.config.settings import RouterSettings
from limpet.tools.sources import Given


@pytest.fixture
def given(tmp_path, monkeypatch):
    def given(arguments="", file=None, **variables):
        if file:
            (path := tmp_path / "limpet.yaml").write_text(file)
            variables["LIMPET_CONFIG"] = str(path)
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return Given(route.make_context("route", arguments.split()).params)

    return given


@pytest.mark.parametrize(
    ("arguments", "variables", "file", "port", "source"),
    [
        ("--port 1", {"LIMPET_PORT": "2"}, "port: 3", 1, "--port"),
        ("", {"LIMPET_PORT": " 2\n"}, "port: 3", 2, "LIMPET_PORT"),
        ("", {"LIMPET_PORT": " "}, "port: 3", 3, "port in the config file"),
        ("", {"LIMPET_PORT": ""}, "port: ~", 8000, None),
        ("", {"limpet_port": "1", "LIMPET_port": "2", "PORT": "3", "port": "4"}, None, 8000, None),
    ],
)
def test_the_strongest_source_wins_and_is_named(given, arguments, variables, file, port, source):
    result = given(arguments, file, **variables)
    assert (result.parse(RouterSettings).port, result.source("port")) == (port, source)


@pytest.mark.parametrize(
    ("name", "text", "items"),
    [
        ("engine", "[::1]:1,[::1]:2,weight=2, b", ["[::1]:1", "[::1]:2,weight=2", "b"]),
        ("engine", '["a", {"url": "b"}]', ["a", {"url": "b"}]),
        ("api_key", "a,b c", ["a,b", "c"]),
        ("api_key", "[]", []),
        ("api_key", "[" * 5000, ["[" * 5000]),
    ],
    ids=range(5),
)
def test_a_variable_holds_a_list(given, name, text, items):
    result = given(file="api_key: loses", **{f"LIMPET_{name.upper()}": text})
    assert result.values_for(RouterSettings)[name] == items


def test_an_error_names_the_line_that_a_merge_took_the_value_from(given):
    with pytest.raises(SettingsError, match=r"limpet.yaml, line 3: port: "):
        given(file="host: a\n<<:\n  port: http").parse(RouterSettings)


def test_a_path_that_cannot_be_checked_is_named(given):
    with pytest.raises(SettingsError, match=r"cannot read a+: File name too long"):
        given(file="ssl_certfile: " + "a" * 300).parse(RouterSettings)


def test_settings_that_a_program_builds_read_no_variable(monkeypatch):
    monkeypatch.setenv("LIMPET_PORT", "1")
    assert RouterSettings().port == 8000
