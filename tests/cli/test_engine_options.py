"""vLLM's spellings of the engine's options."""

import shlex

import pytest
from click.testing import CliRunner
from pydantic import SecretStr

from limpet.cli.main import limpet
from limpet.engine.settings import EngineSettings
from limpet.tools.sources import Given


@pytest.fixture
def run(monkeypatch):
    """Gives the settings that `limpet engine` would serve with, or else its error."""

    def run(arguments="", **variables):
        served = []
        monkeypatch.setattr("limpet.engine.server.serve", served.append)
        result = CliRunner().invoke(limpet, ["engine", *shlex.split(arguments)], env=variables)
        return served[0] if served else result.output

    return run


@pytest.mark.parametrize(
    ("field", "text", "expected"),
    [
        ("max_model_len", "8192", 8192),
        ("max_model_len", "32k", 32_000),
        ("max_model_len", "32K", 32_768),
        ("max_model_len", "25.6k", 25_600),
        ("max_model_len", "auto", None),
        ("max_model_len", "-1", None),
        ("served_model_name", "a org/b", ["a", "org/b"]),
        ("limit_mm_per_prompt", "image=1,video=0", {"image": 1, "video": 0}),
        ("limit_mm_per_prompt", '{"image":2,"audio":0}', {"image": 2}),
        ("limit_mm_per_prompt", '{"video":{"count":1,"width":512}}', {"video": 1}),
        ("mm_processor_kwargs", '{"max_pixels":99}', {"max_pixels": 99}),
        ("api_key", "one two,2==", ["one", "two,2=="]),
    ],
)
def test_a_value_reads_alike_in_every_spelling(run, field, text, expected):
    words = shlex.join(text.split())
    assert (
        run(f"--{field.replace('_', '-')} {words} --port 1")
        == run(f"--{field}={words} --port 1")
        == run("--port 1", **{f"LIMPET_{field.upper()}": text})
        == EngineSettings(port=1).model_copy(update={field: parsed(field, expected)})
    )


def parsed(field, value):
    return list(map(SecretStr, value)) if field == "api_key" else value


def test_dotted_flags_fill_an_object(run):
    settings = run(
        "--limit-mm-per-prompt.image 3 --limit_mm_per_prompt.video=0 --served-model-name a b "
        "--mm-processor-kwargs.size.longest_edge 512 --mm-processor-kwargs.do_resize false"
    )
    assert settings.limit_mm_per_prompt == {"image": 3, "video": 0}
    assert settings.mm_processor_kwargs == {"size": {"longest_edge": 512}, "do_resize": False}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--max-model-len 1.5K", "--max-model-len: must be a number of tokens"),
        ("--max-model-len 0", "greater than or equal to 2"),
        ("--limit-mm-per-prompt 3", "image=1,video=1"),
        ("--limit-mm-per-prompt image=-1", "image: Input should be greater"),
        ("--limit-mm-per-prompt audio=1", "audio: Input should be 'image' or 'video'"),
        ("--limit-mm-per-prompt.image", "needs a value"),
        ("--mm-processor-kwargs [1]", "must be a JSON object"),
        ("--api-key ''", "not empty"),
        ("--api-key 'hunter2 '", "no spaces"),
    ],
)
def test_a_mistake_is_named(run, arguments, cause):
    output = run(arguments)
    assert cause in output
    assert "hunter2" not in output


def test_a_child_gets_the_settings_of_its_parent(run):
    given = Given(
        {
            "served_model_name": ("my model, v2", "[b]"),
            "api_key": ('a,"b"', "c"),
            "allow_media_host": ("[::1]",),
            "limit_mm_per_prompt": "image=1,video=1",
            "max_model_len": "4K",
        }
    )
    assert run(**given.as_variables(EngineSettings.model_fields)) == given.parse(EngineSettings)
