"""The real `limpet up`, in front of stand-ins for `vllm serve`."""

import json
import os
import signal
import ssl
import subprocess

import openai
import pytest

from tests.bodies import image_part, user
from tests.cli.process import Server, eventually, get, is_running, run

pytestmark = pytest.mark.usefixtures("stand_in_vllm")

MODEL = "Qwen/Qwen2.5-VL-7B-Instruct"


def records(up, folder):
    return [json.loads((folder / f"{pid}.json").read_text()) for pid in up.engine_pids()]


def ask(client, image):
    reply = client.chat.completions.create(model=MODEL, messages=[user(image_part(image), "What?")])
    return reply.choices[0].message.content


def test_eight_engines_serve_restart_and_stop(tmp_path):
    line = (
        f"up --backend vllm --model {MODEL} -dp 8 -tp 1 --max_model_len 32768 "
        "--limit-mm-per-prompt image=1,video=1"
    )
    with (
        Server(*line.split(), LIMPET_HEALTH_INTERVAL="0.2", LIMPET_TIMER_SPEED="10") as up,
        openai.OpenAI(base_url=f"{up.url}/v1", api_key="none", max_retries=0) as client,
    ):
        up.wait_for(lambda: "Limpet is ready" in up.output)
        assert f'"model": "{MODEL}"' in up.output
        assert "YOUR_KEY" not in up.output
        started = records(up, tmp_path)
        assert len({record["arguments"].pop() for record in started}) == 8
        for record in started:
            assert record["arguments"] == [
                *("serve", MODEL, "-tp", "1", "--max_model_len", "32768"),
                *("--limit-mm-per-prompt", '{"image": 1, "video": 1}'),
                *("--host", "127.0.0.1", "--port"),
            ]
            assert not {"VLLM_SERVER_DEV_MODE", "VLLM_API_KEY"} & record["environment"].keys()

        images = [bytes([n]) * 100 for n in range(80)]
        homes = [ask(client, image) for image in images]
        assert set(homes) == {f"GPU {n}" for n in range(8)}
        assert [ask(client, image) for image in images[:16]] == homes[:16]

        os.kill(up.engine_pids("engine-3")[0], signal.SIGKILL)
        image = images[homes.index("GPU 3")]
        assert ask(client, image).startswith("GPU")
        up.wait_for(lambda: len(up.engine_pids("engine-3")) == 2)
        up.wait_for(lambda: "GPU 3" in {ask(client, os.urandom(100)) for _ in range(8)}, 30)

        processes = up.engine_pids() + [record["worker"] for record in records(up, tmp_path)]
        assert up.stop() == 0
        eventually(lambda: not any(map(is_running, processes)))


def test_an_engine_that_closes_its_port_but_never_exits_is_restarted(tmp_path):
    line = f"up --backend vllm --model {MODEL} -dp 1"
    with (
        Server(*line.split(), LIMPET_HEALTH_INTERVAL="0.2", LIMPET_TIMER_SPEED="10") as up,
        openai.OpenAI(base_url=f"{up.url}/v1", api_key="none", max_retries=0) as client,
    ):
        up.wait_for(lambda: "Limpet is ready" in up.output)
        stuck = [*up.engine_pids(), records(up, tmp_path)[0]["worker"]]
        last_request = {"seconds": 1, "then_linger": True}
        client.chat.completions.create(model=MODEL, messages=[user("Hi")], extra_body=last_request)

        up.wait_for(lambda: len(up.engine_pids()) == 2, 30)
        assert "engine-0 closed its port but did not exit" in up.output
        eventually(lambda: not any(map(is_running, stuck)))
        assert ask(client, b"image") == "GPU 0"


def test_an_engine_that_is_slow_to_open_its_port_is_left_to_start(tmp_path):
    line = f"up --backend vllm --model {MODEL} -dp 2 --loads-until {tmp_path}/loaded"
    (tmp_path / "loaded-0").touch()
    with Server(*line.split(), LIMPET_HEALTH_INTERVAL="0.2", LIMPET_TIMER_SPEED="10") as up:
        up.wait_for(lambda: "engine-0 is up" in up.output)
        # The other engine's restart shows that the time allowed for a closed port has passed.
        last_request = {"seconds": 1, "then_linger": True}
        with openai.OpenAI(base_url=f"{up.engine_url('engine-0')}/v1", api_key="none") as client:
            client.chat.completions.create(model=MODEL, messages=[], extra_body=last_request)
        up.wait_for(lambda: len(up.engine_pids("engine-0")) == 2, 30)

        (tmp_path / "loaded-1").touch()
        up.wait_until_ready()
        assert len(up.engine_pids("engine-1")) == 1


def test_keys_tls_and_a_config_file_are_the_routers(tmp_path):
    certificate, private = tmp_path / "certificate.pem", tmp_path / "private.pem"
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-out", certificate, "-keyout", private], check=True)
    config = tmp_path / "limpet.yaml"
    config.write_text(
        "backend: vllm\nengines: 2\nadmin_key: hunter-admin\n"
        "health_interval: 0.2\ntimer_speed: 10\n"
    )
    flags = ["--config", config, "--ssl-certfile", certificate, "--ssl_keyfile", private]
    flags += ["--api-key", "-hunter1", "hunter2", "--hf-token", "hub-secret"]
    with Server("up", MODEL, *flags, OPENAI_API_KEY="hunter2", VLLM_API_KEY="hunter2") as up:
        url = f"https://127.0.0.1:{up.port}/v1"
        up.wait_for(lambda: f"curl {url}/chat/completions" in up.output)
        assert "Bearer YOUR_KEY" in up.output
        tls = ssl.create_default_context(cafile=certificate)
        assert get(f"{url}/models", tls=tls)[0] == 401
        assert MODEL in get(f"{url}/models", key="-hunter1", tls=tls)[1]
        assert get(f"{up.engine_url('engine-0')}/v1/models", key="hunter2")[0] == 401

        first, second = records(up, tmp_path)
        assert first["arguments"][:-1] == ["serve", MODEL, "--host", "127.0.0.1", "--port"]
        assert first["environment"]["HF_TOKEN"] == "hub-secret"
        assert "hunter" not in json.dumps([first, second]) + up.output
        assert "hub-secret" not in up.output
        assert first["environment"]["VLLM_API_KEY"] not in up.output


def test_a_flag_that_vllm_rejects_ends_the_command_with_its_words_and_torch_is_never_loaded():
    flags = ["--backend", "vllm", "-dp", 1, "--port", 0, "--limit-mm-per-prompt", "{oops"]
    result = run("up", MODEL, *flags, PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 1
    assert "engine-0 exited with status 2 while starting: vllm: error: argument" in result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "limpet.tools.up.vllm.backend" in imported
    assert not {"torch", "transformers", "PIL", "numpy"} & imported
