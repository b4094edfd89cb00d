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
    settings = (
        "backend: vllm\nengines: 1\nmodel: m\nhealth_interval: 0.1\ntimer_speed: 20\n" + CLIENTS
    )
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
        assert "not in force" not in up.output


def causes(server, key):
    status, text = get(f"{server.url}/status.json", key)
    return json.loads(text)["causes"] if status == 200 else None


def test_route_replaces_the_files_keys_and_names_the_variable_that_beats_one(tmp_path):
    settings = "engines: []\ntimer_speed: 40\napi_key: {0}\nadmin_key: admin-{0}"
    (config := tmp_path / "limpet.yaml").write_text(settings.format("old"))
    with Server("route", "--config", config, LIMPET_ADMIN_KEY="admin") as router:
        router.wait_for(lambda: causes(router, "old"), 60)
        config.write_text(settings.format("new"))
        cause = "The edit of admin_key is not in force, since LIMPET_ADMIN_KEY overrides the file."
        assert cause in router.wait_for(lambda: causes(router, "new"), 60)
        assert [bool(causes(router, key)) for key in ("old", "admin-new", "admin")] == [0, 0, 1]


def test_up_gives_its_engines_a_new_key_and_reports_what_it_cannot_apply(tmp_path, stand_in_vllm):
    def edit(**more):
        config.write_text(json.dumps(settings | more))

    def engine_accepts(key):
        return get(f"{up.engine_url('engine-0')}/v1/models", key)[0] == 200

    config = tmp_path / "limpet.yaml"
    settings = {
        "backend": "vllm",
        "engines": 1,
        "model": "m",
        "health_interval": 0.05,
        "timer_speed": 40,
    }
    edit(dtype="half")
    with Server("up", "--config", config, "--dtype", "float", "--seed", "1") as up:
        up.wait_until_ready()
        edit(dtype="auto", vllm_args="--seed 2", port=1, queue_timeout=1, api_key="first")
        up.wait_for(lambda: causes(up, "wrong") is None, 60)
        parts = [cause.partition(" is not in force, since ")[::2] for cause in causes(up, "first")]
        assert set(parts) > {
            ("The edit of port", "--port overrides the file."),
            ("The edit of queue_timeout", "it needs a restart."),
            ("The edit of --seed in vllm_args", "the command line overrides the file."),
            ("The edit of dtype", "--dtype overrides the file."),
        }
        assert "Set engine_api_key" in str(causes(up, "first"))

        edit(dtype="float", api_key="second", engine_api_key="hunter2")
        up.wait_for(lambda: engine_accepts("hunter2") and not engine_accepts("other"), 60)
        up.wait_for(lambda: causes(up, "second") == [], 60)
        assert get(f"{up.url}/v1/models", "second")[0] == 200
        assert causes(up, "first") is None

        edit(api_key="second", admin_key="hunter2", engine_api_key="hunter2")
        up.wait_for(lambda: "--engine-api-key must differ" in str(causes(up, "second")), 60)
        assert "hunter" not in up.output
