"""Named clients, as `limpet route` and `limpet up` read them."""

import json

from tests.cli.process import Server, get, run

CLIENTS = "clients:\n  - {name: a, api_key_env: TEAM_SECRET}\n"


def test_route_names_the_line_of_a_broken_client(tmp_path):
    (config := tmp_path / "limpet.yaml").write_text(CLIENTS)
    result = run("route", "--config", config)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"{config}, line 2: clients: a: the variable" in result.stderr


def test_up_follows_its_clients_and_keeps_their_keys_from_engines(tmp_path, stand_in_vllm):
    settings = "backend: vllm\nengines: 1\nmodel: m\nhealth_interval: 0.1\nspeed: 20\n" + CLIENTS
    (config := tmp_path / "limpet.yaml").write_text(settings)
    with Server("up", "--config", config, TEAM_SECRET="hunter2") as up:
        up.wait_for(lambda: "Bearer YOUR_KEY" in up.output)
        models = f"{up.url}/v1/models"
        assert (get(models)[0], get(models, key="hunter2")[0]) == (401, 200)
        assert get(f"{up.engine_url('engine-0')}/v1/models")[0] == 401
        record = json.loads((tmp_path / f"{up.engine_pids()[0]}.json").read_text())
        assert "hunter2" not in str(record)

        config.write_text(settings + "  - {name: b, api_key: hunter3}\n")
        up.wait_for(lambda: get(models, key="hunter3")[0] == 200)
        assert "hunter" not in up.output
        assert "next start" not in up.output
