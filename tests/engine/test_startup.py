"""Settings, downloads, and the one line that says why an engine cannot start."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from limpet.engine.errors import StartupError
from limpet.engine.model.loading import load_model
from limpet.engine.server import serve
from limpet.engine.settings import EngineSettings

from .harness import gib_for
from .pictures import noise, user


def refusal(**options):
    with pytest.raises(StartupError) as error:
        serve(EngineSettings(**{"port": 0, "device": "cpu"} | options))
    assert "\n" not in str(error.value)
    return str(error.value)


def test_settings_arrive_as_strings():
    settings = EngineSettings(port="81", mm_cache_gb="0.5", mm_processor_kwargs='{"a": true}')
    assert (settings.port, settings.mm_cache_gb) == (81, 0.5)
    assert settings.mm_processor_kwargs == {"a": True}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "gpu"),
        ("dtype", "int4"),
        ("mm_cache_gb", "-1"),
        ("mm_cache_gb", "inf"),
        ("mm_processor_kwargs", "{"),
        ("mm_processor_kwargs", "[]"),
        ("port", "70000"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValidationError, match=name):
        EngineSettings(**{name: value})


def test_a_taken_port_is_found_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal(port=port, model="./absent")
    assert message == f"cannot listen on 127.0.0.1:{port}: Address already in use"


def test_a_missing_device_is_named(tiny_folder):
    assert "no such device: cuda:99" in refusal(model=str(tiny_folder), device="cuda:99")


def test_a_folder_that_is_no_servable_model(tiny_folder, tmp_path):
    assert "no such folder" in refusal(model=str(tmp_path / "absent"))
    assert "no config.json" in refusal(model=str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert "its type is gpt2; supported: gemma3, idefics3" in refusal(model=str(tmp_path))

    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    weights = load_file(tiny_folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "such as lm_head.weight" in refusal(model=str(folder))
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert refusal(model=str(folder)).startswith(f"cannot load model {folder}: ")


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("text_config", {"model_type": "gemma2"}, "its decoder is gemma2"),
        ("vision_config", {"model_type": "pixtral"}, "its encoder is pixtral"),
        (
            "text_config",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "its dynamic RoPE",
        ),
    ],
)
def test_a_model_that_would_be_served_wrongly(tiny_folders, tmp_path, part, change, reason):
    config = json.loads((tiny_folders("Llava") / "config.json").read_text())
    config[part] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert reason in refusal(model=str(tmp_path))


def test_a_context_that_cannot_be_had(tiny_folder):
    model = str(tiny_folder)
    assert "at most 512 tokens" in refusal(model=model, max_model_len=513)
    assert "only 100 tokens" in refusal(model=model, max_model_len=101, kv_cache_gb=gib_for(100))


@pytest.mark.parametrize("option", [{"max_model_len": 100}, {"kv_cache_gb": gib_for(100)}])
async def test_the_context_is_what_was_asked_for_or_what_fits(start, option):
    engine = await start(**option)
    assert (await engine.sdk.models.list()).data[0].max_model_len == 100
    assert (await engine.chat(user("Hi"), max_tokens=None)).usage.total_tokens == 100


@pytest.mark.parametrize("options", [{"do_image_spliting": True}, {"size": "large"}])
def test_a_bad_processor_option_is_found_at_start(tiny_folder, options):
    message = refusal(model=str(tiny_folder), mm_processor_kwargs=options)
    assert message.startswith("--mm-processor-kwargs: ")
    assert next(iter(options)) in message


def test_on_a_cpu_tiling_is_off_for_the_default_model_alone(tiny_folder, caplog, monkeypatch):
    caplog.set_level("INFO")
    options = {"model": str(tiny_folder), "device": "cpu"}
    assert load_model(EngineSettings(**options)).processor_kwargs == {}

    monkeypatch.setattr("limpet.engine.model.loading.DEFAULT_MODEL", str(tiny_folder))
    asked = load_model(EngineSettings(**options, mm_processor_kwargs={"do_image_splitting": True}))
    assert asked.processor_kwargs == {"do_image_splitting": True}
    assert "tiling is off" not in caplog.text

    default = load_model(EngineSettings(**options))
    assert default.processor_kwargs == {"do_image_splitting": False}
    assert default.network.dtype == torch.float32
    assert "tiling is off" in caplog.text


async def test_bfloat16_serves(start):
    engine = await start(dtype="bfloat16")
    assert engine.model.network.dtype == torch.bfloat16
    assert await engine.say(user(noise(1)), temperature=1, seed=0)


def test_download_needs_no_torch_and_no_network_for_what_is_cached(tiny_folder, tmp_path):
    cached, commit = tmp_path / "models--some--model", "0" * 40
    shutil.copytree(tiny_folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    script = (
        "import sys, limpet.engine.settings\n"
        "from limpet.engine.download import download\n"
        "download(sys.argv[1]); download('some/model')\n"
        "print({'torch', 'transformers'} & set(sys.modules))\n"
        "download('some/other')"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tiny_folder],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.stdout == "set()\n"
    assert "StartupError: cannot load model some/other: it is not in the local" in result.stderr
