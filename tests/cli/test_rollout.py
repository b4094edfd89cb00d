"""Edits of `limpet up`'s config file, under load, in front of stand-ins for `vllm serve`."""

import json
import shlex
import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from tests.bodies import chat, image
from tests.cli.process import Server, get, is_running, run

pytestmark = pytest.mark.usefixtures("stand_in_vllm")

ADMIN_KEY = "the-admin-key"


def post(url, body, key="k"):
    headers = {"Authorization": f"Bearer {key}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=30) as reply:
        return json.load(reply) | {"engine": reply.headers["x-limpet-engine"]}


class Up(Server):
    def __init__(self, folder, *flags, **settings):
        self.folder, self.config = folder, folder / "limpet.yaml"
        self.settings = {
            "backend": "vllm",
            "health_interval": 0.05,
            "timer_speed": 40,
            "queue_timeout": 0,
        }
        self.edit(**settings)
        super().__init__("up", "--config", self.config, *flags)
        self.wait_until_ready()

    def edit(self, **settings):
        self.settings |= settings
        self.config.write_text(json.dumps(self.settings))

    @property
    def status(self):
        return json.loads(get(f"{self.url}/status.json", "k")[1])

    def running(self):
        """The arguments and GPUs of each engine that is alive."""
        files = (self.folder / f"{pid}.json" for pid in self.engine_pids() if is_running(pid))
        records = (json.loads(file.read_text()) for file in files if file.exists())
        return {r["environment"]["CUDA_VISIBLE_DEVICES"]: r["arguments"][1:-4] for r in records}

    def until_running(self, wanted, change=None):
        def has_settled():
            return self.running() == wanted and (self.status["change"] or {}).get("state") == change

        self.wait_for(has_settled, 30)

    def until_change(self, state):
        self.wait_for(lambda: (self.status["change"] or {}).get("state") == state, 30)
        return self.status

    def ask(self, seed, model, seconds=0):
        body = chat(image(seed), model=model) | {"seconds": seconds}
        return post(f"{self.url}/v1/chat/completions", body)

    def train(self):
        post(f"{self.url}/update_weights", {"update_info": "trained"}, ADMIN_KEY)

    def confirm(self):
        self.until_change("waiting")
        post(f"{self.url}/admin/confirm-edit", {}, ADMIN_KEY)

    @contextmanager
    def under_load(self, model):
        """Yields the replies so far. Every request must succeed."""
        replies, is_over = [], False

        def client():
            while not is_over:
                replies.append(self.ask(len(replies), model, seconds=0.03))

        with ThreadPoolExecutor(4) as threads:
            clients = [threads.submit(client) for _ in range(4)]
            try:
                self.wait_for(lambda: replies or clients[0].done())
                yield replies
                seen = len(replies)
                self.wait_for(lambda: len(replies) > seen + 8 or clients[0].done())
            finally:
                is_over = True
            for each in clients:
                each.result()


def test_flags_and_counts_roll_with_no_failure_and_a_bad_edit_is_undone(tmp_path):
    with Up(tmp_path, model="m", engines=3, workers=1) as up:
        homes = [up.ask(f"page {n}", "m")["engine"] for n in range(12) for _ in range(2)][1::2]
        with up.under_load("m"):
            up.edit(max_model_len=64, vllm_args=["--seed 7"])
            flags = ["m", "--max-model-len", "64", "--seed", "7"]
            up.until_running(dict.fromkeys("012", flags))

            untouched = up.engine_pids("engine-[12]")
            up.edit(max_model_len="long")
            up.until_running(dict.fromkeys("012", flags), change="undone")
            assert up.engine_pids("engine-[12]") == untouched
            assert up.status["verdict"] == "degraded"
            assert "engine-0 exited with status 2" in up.status["causes"][0]
            assert "invalid int value: 'long'" in up.status["causes"][0]

            started = up.engine_pids()
            up.edit(max_model_len=64, engines=4)
            up.until_running(dict.fromkeys("0123", flags))
            up.edit(engines=3)
            up.until_running(dict.fromkeys("012", flags))
            assert up.engine_pids()[:-1] == started
        assert [up.ask(f"page {n}", "m")["engine"] for n in range(12)] == homes
        assert [each["name"] for each in up.status["engines"]] == [f"engine-{n}" for n in range(3)]


@pytest.mark.parametrize(("engines", "workers"), [(1, 2), (3, 1)])
def test_clients_of_an_alias_notice_nothing_of_a_new_model(tmp_path, engines, workers):
    gpus, clients = "012"[:engines], [{"name": "app", "api_key": "k", "models": ["default"]}]
    settings = {"engines": engines, "workers": workers, "clients": clients}
    with (
        Up(tmp_path, model="v1", aliases={"default": "v1"}, **settings) as up,
        up.under_load("default") as replies,
    ):
        up.edit(model="v2")
        up.wait_for(lambda: "default would stand for a model that no engine serves" in up.output)

        up.edit(aliases={"default": "v2"}, max_model_len="long")
        up.until_running({gpu: ["v1"] for gpu in gpus}, change="undone")
        assert {reply["model"] for reply in replies} == {"v1"}

        up.edit(max_model_len=None)
        up.until_running({gpu: ["v2"] for gpu in gpus})
        assert up.ask(0, "default")["model"] == "v2"


def test_an_edit_that_would_lose_trained_weights_waits_for_the_operator(tmp_path):
    with Up(tmp_path, "--admin-key", ADMIN_KEY, model="m", engines=3, workers=1) as up:
        up.train()
        up.edit(engines=2)  # the others keep the weights
        up.until_running({gpu: ["m"] for gpu in "01"})

        started = up.engine_pids()
        for edit in ({"model": "other"}, {"model": "m", "max_model_len": 64}):
            up.edit(model="m")
            up.until_change(None)
            up.edit(**edit)
            status = up.until_change("waiting")
        command = status["change"]["command"]
        assert status["verdict"] == "degraded"
        assert command in status["causes"][0]
        assert (up.ask(0, "m")["weights"], up.engine_pids()) == ("trained", started)

        assert run(*shlex.split(command)[1:], LIMPET_ADMIN_KEY=ADMIN_KEY).returncode == 0
        up.until_running({gpu: ["m", "--max-model-len", "64"] for gpu in "01"})
        assert (up.status["verdict"], up.ask(0, "m")["weights"]) == ("serving", "checkpoint")
        with pytest.raises(urllib.error.HTTPError, match="409"):
            post(f"{up.url}/admin/confirm-edit", {}, ADMIN_KEY)

        up.train()
        up.edit(max_model_len=32)
        up.until_change("waiting")  # the confirmation was for one edit


def test_weights_that_come_while_an_engine_drains_stop_the_edit_too(tmp_path):
    settings = {"model": "m", "engines": 1, "workers": 1}
    with Up(tmp_path, "--admin-key", ADMIN_KEY, **settings) as up, ThreadPoolExecutor() as threads:
        threads.submit(up.ask, 0, "m", seconds=60)
        up.wait_for(lambda: up.status["engines"][0]["in_flight"])
        up.edit(max_model_len=64)
        up.wait_for(lambda: up.status["engines"][0]["drained"])
        up.train()
        up.until_change("waiting")
        assert up.ask(1, "m")["weights"] == "trained"
        up.process.kill()


@pytest.mark.parametrize(("engines", "states"), [(3, ["stale", "stale", "up"]), (2, ["stale"] * 2)])
def test_an_edit_that_is_undone_forgets_no_trained_weights(tmp_path, engines, states):
    with Up(tmp_path, "--admin-key", ADMIN_KEY, model="m", engines=engines, workers=1) as up:
        up.train()
        up.edit(model="copy-of-m", served_model_name="m", vllm_args="--broken-gpu 1")
        up.confirm()
        status = up.until_change("undone")
        assert [each["state"] for each in status["engines"]] == states
        if "up" in states:
            assert {up.ask(seed, "m")["weights"] for seed in range(12)} == {"trained"}

        up.edit(vllm_args=None)
        up.confirm()
        up.until_change(None)
        assert up.status["verdict"] == "serving"


def test_with_no_admin_key_a_trainers_own_update_is_kept_until_a_signal(tmp_path):
    with Up(tmp_path, model="m", engines=1, workers=1) as up:
        engine = up.engine_url("engine-0")
        post(f"{engine}/update_weights", {"update_info": "trained"})
        post(f"{engine}/update_weight_version", {"new_version": "step-7"})
        up.edit(max_model_len=64)
        command = up.until_change("waiting")["change"]["command"]
        assert command == f"kill -USR1 {up.process.pid}"
        subprocess.run(command, shell=True, check=True)
        up.until_running({"0": ["m", "--max-model-len", "64"]})
        assert up.ask(0, "m")["weights"] == "checkpoint"


def test_an_edit_whose_engine_cannot_answer_stops_there_and_fails_no_client(tmp_path):
    with Up(tmp_path, model="m", engines=2, workers=1) as up, up.under_load("m"):
        untouched = up.engine_pids("engine-1")
        for flags, cause in {
            "--crashes-on messages": "exited with status 1 soon after it started: RuntimeError",
            "--fails-with 500": "failed its first request: /v1/chat/completions gave 500",
            "--crashes-on image_url": "exited with status 1 soon after it started",
        }.items():
            restarts = len(up.engine_pids("engine-0")) + 2
            up.edit(vllm_args=flags)
            up.wait_for(lambda: len(up.engine_pids("engine-0")) == restarts, 30)  # noqa: B023
            assert f"engine-0 {cause}" in up.until_change("undone")["causes"][0]
            assert up.running() == {gpu: ["m"] for gpu in "01"}
        assert up.engine_pids("engine-1") == untouched


def test_an_engine_that_a_client_crashes_later_in_the_rollout_undoes_it(tmp_path):
    with Up(tmp_path, model="m", engines=2, workers=1) as up:
        (tmp_path / "loaded-0").touch()
        up.edit(vllm_args=f"--crashes-on seconds --loads-until {tmp_path / 'loaded'}")
        up.wait_for(lambda: len(up.engine_pids("engine-1")) == 2, 30)
        with suppress(urllib.error.HTTPError):  # it may fail, or wait for the undoing
            up.ask(0, "m")
        up.until_running({gpu: ["m"] for gpu in "01"}, change="undone")


def test_an_edit_whose_engine_hangs_is_undone(tmp_path):
    with Up(tmp_path, model="m", engines=1, workers=1, timer_speed=500) as up:
        up.edit(vllm_args="--hangs")
        up.until_running({"0": ["m"]}, change="undone")
        assert "engine-0 did not answer a request" in up.status["causes"][0]


def test_a_model_that_refuses_every_plain_request_still_rolls(tmp_path):
    with Up(tmp_path, model="m", engines=1, workers=1) as up:
        up.edit(vllm_args="--fails-with 400")
        up.until_running({"0": ["m", "--fails-with", "400"]})


@pytest.mark.parametrize("model", ["v1", "v2"])
def test_ctrl_c_gives_waiting_requests_to_the_engine_that_was_to_be_replaced(tmp_path, model):
    settings = {"model": "v1", "aliases": {"default": "v1"}, "engines": 1, "workers": 1}
    with Up(tmp_path, **settings) as up, ThreadPoolExecutor() as threads:
        threads.submit(up.ask, 0, "default", seconds=60)
        up.wait_for(lambda: up.status["engines"][0]["in_flight"])
        up.edit(model=model, aliases={"default": model}, max_model_len=64)
        up.until_change("rolling")
        waiting = threads.submit(up.ask, 1, "default")
        up.wait_for(lambda: up.status["queued_requests"])
        up.process.send_signal(signal.SIGINT)
        assert waiting.result()["model"] == "v1"
        assert (up.stop(signal.SIGINT), len(up.engine_pids())) == (0, 1)


@pytest.mark.parametrize("flags", ["", "--crashes-on messages"])
def test_ctrl_c_lets_an_engine_start_for_the_requests_that_wait(tmp_path, flags):
    with Up(tmp_path, model="m", engines=1, workers=1) as up, ThreadPoolExecutor() as threads:
        up.edit(vllm_args=f"--loads-until {tmp_path / 'loaded'} {flags}")
        up.wait_for(lambda: len(up.engine_pids()) == 2, 30)
        waiting = threads.submit(up.ask, 0, "m")
        up.wait_for(lambda: up.status["queued_requests"])
        up.process.send_signal(signal.SIGINT)
        up.wait_for(lambda: up.status["verdict"] == "stopping")
        (tmp_path / "loaded-0").touch()
        assert waiting.result()["model"] == "m"
        assert up.process.wait(30) == 0
        assert not any(map(is_running, up.engine_pids()))


def test_no_engine_starts_on_a_gpu_that_another_still_has(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    with Up(tmp_path, model="m") as up:
        up.edit(vllm_args="-tp 2")
        up.until_running({gpus: ["m", "-tp", "2"] for gpus in ("0,1", "2,3")})
        events = up.output.partition("Limpet is ready")[2]
        order = ["engine-2 is leaving", "engine-3 is leaving", "on GPU 2,3", "on GPU 0,1"]
        assert sorted(order, key=events.index) == order


@pytest.mark.parametrize(
    ("written", "passed"),
    [
        ("--seed 7 --enforce-eager", ["--seed", "7", "--enforce-eager"]),
        ("[--seed, 7]", ["--seed", "7"]),
        ("\n  - --seed 7\n  - --enforce-eager", ["--seed", "7", "--enforce-eager"]),
        ("|\n  --seed 7 \\\n  --enforce-eager", ["--seed", "7", "--enforce-eager"]),
        ("['--hf-overrides {\"a\": 1}']", ["--hf-overrides", '{"a": 1}']),
    ],
)
def test_vllms_own_flags_can_be_written_in_the_file(up, tmp_path, written, passed):
    (config := tmp_path / "limpet.yaml").write_text(f"vllm_args: {written}\n")
    assert up(f"m --backend vllm --config {config}").engines[0].command[3:-4] == passed
    assert "--backend vllm" in up(f"m --config {config}")


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("--port 1", "--port is a setting of this file"),
        ("--served-model-name x", "a line of its own"),
        ("{seed: 7}", "expected flags"),
        ("[--hf-overrides, {a: 1}]", "put JSON in quotes"),
        ("--seed '7", "No closing quotation"),
    ],
)
def test_others_are_refused_with_their_line(up, tmp_path, written, cause):
    (config := tmp_path / "limpet.yaml").write_text(f"port: 1\nvllm_args: {written}\n")
    error = up(f"m --backend vllm --config {config}")
    assert "line 2: vllm_args" in error
    assert cause in error
