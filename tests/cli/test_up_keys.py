"""Keys that come from variables, as the commands read them."""

import pytest
from click.testing import CliRunner

from limpet.cli.main import limpet
from tests.router.test_config_variables import PLACEHOLDERS

REFUSAL = "a key must not be a variable's name"


@pytest.mark.parametrize("backend", ["builtin", "vllm"])
def test_a_variable_that_gave_a_key_does_not_reach_the_engines(up, tmp_path, backend):
    (config := tmp_path / "limpet.yaml").write_text(
        "model: ${WEIGHTS}\napi_key: [sk-${ONE}]\nadmin_key: ${TWO}\nmetrics_key: ${THREE}\n"
        "engine_api_key: ${FOUR}\nclients: [{name: a, api_key: ${FIVE}}]"
    )
    keys = {name: f"hunter-{name}" for name in ("ONE", "TWO", "THREE", "FOUR", "FIVE")}
    keys["A_SECRET"] = keys["FIVE"]
    plan = up(f"--backend {backend} -dp 1 --config {config}", WEIGHTS="m", **keys)
    assert plan.model == plan.engines[0].environment["WEIGHTS"] == "m"
    assert not keys.keys() & plan.engines[0].environment.keys()


def test_a_placeholder_in_a_variable_is_refused_though_spaces_split_it(up):
    for key in PLACEHOLDERS:
        line = up("m", LIMPET_API_KEY=key)
        assert isinstance(line, str), key
        assert f"LIMPET_API_KEY: {REFUSAL}" in line, key
        assert "hunter" not in line.lower()


@pytest.mark.parametrize("flag", ["--api-key", "--admin-key", "--metrics-key", "--engine-api-key"])
def test_a_placeholder_in_a_flag_is_refused(up, flag):
    assert f"{flag}: {REFUSAL}" in up(f"m {flag} $(TEAM_KEY)")


def test_so_is_one_that_vllm_would_inherit(up):
    assert f"VLLM_API_KEY: {REFUSAL}" in up("m --backend vllm", VLLM_API_KEY="${TEAM_KEY}")


def test_so_is_one_for_an_engine_that_runs_alone(tmp_path):
    result = CliRunner().invoke(limpet, ["engine", f"--model={tmp_path}", "--api-key=%TEAM_KEY%"])
    assert f"--api-key: {REFUSAL}" in result.output
