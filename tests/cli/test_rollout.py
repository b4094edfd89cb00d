"""Edits of `limpet up`'s config file, under load, in front of stand-ins for `vllm serve`."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.bodies import chat, image
from tests.cli.process import Server, get, is_running

pytestmark = pytest.mark.usefixtures("stand_in_vllm")


class Up(Server):
    def __init__(self, folder, *flags, **settings):
        self.folder, self.config = folder, folder / "limpet.yaml"
        self.settings = {
            "backend": "vllm",
            "health_interval": 0.05,
            "speed": 40,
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

    def ask(self, seed, model, seconds=0):
        body = json.dumps(chat(image(seed), model=model) | {"seconds": seconds}).encode()
        headers = {"Authorization": "Bearer k"}
        request = urllib.request.Request(f"{self.url}/v1/chat/completions", body, headers)
        with urllib.request.urlopen(request, timeout=30) as reply:
            return json.load(reply) | {"engine": reply.headers["x-limpet-engine"]}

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
