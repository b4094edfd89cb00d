"""Settings, downloads, and the one line that says why an engine cannot start."""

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


@pytest.mark.parametrize("options", [{"do_image_spliting": True}, {"size": "large"}])
def test_a_bad_processor_option_is_found_at_start(tiny_folder, options):
    message = refusal(model=str(tiny_folder), mm_processor_kwargs=options)
    assert message.startswith("--mm-processor-kwargs: ")
    assert next(iter(options)) in message


def test_on_a_cpu_tiling_is_off_unless_asked_for(tiny_folder, caplog):
    caplog.set_level("INFO")
    options = {"model": str(tiny_folder), "device": "cpu"}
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
