import os
import shlex
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from limpet.cli.main import limpet
from tests.cli.vllm_package import TAKES_CONNECTORS, write_vllm_package


@pytest.fixture
def install_vllm(tmp_path, monkeypatch):
    """Lays out a vLLM package for the stand-in's Python to find."""
    packages = tmp_path / "packages"
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    return partial(write_vllm_package, packages)


@pytest.fixture
def stand_in_vllm(tmp_path, monkeypatch, install_vllm):
    """Puts a `vllm` command on PATH, on a machine that claims eight GPUs."""
    command = tmp_path / "vllm"
    source = Path(__file__).with_name("stand_in_vllm.py").read_text()
    command.write_text(f"#!{sys.executable}\n{source}")
    command.chmod(0o755)
    ours = ("LIMPET_", "VLLM_", "HF_TOKEN", "OMP_", "HIP_", "ROCR_", "CPU_VISIBLE_")
    for name in [name for name in os.environ if name.startswith(ours)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("RECORDS", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    install_vllm("0.10.0")
    monkeypatch.setenv("VLLM_MEDIA_CONNECTOR", "http")  # as that version cannot load the guard
    return command


@pytest.fixture
def guarded_vllm(stand_in_vllm, install_vllm, monkeypatch):
    """Makes it a vLLM that takes the media guard. Gives the flag that loads that."""
    install_vllm("0.35.0", TAKES_CONNECTORS)
    monkeypatch.delenv("VLLM_MEDIA_CONNECTOR")
    return "--middleware=limpet_media.connector.Loader"


@pytest.fixture
def up(monkeypatch, stand_in_vllm):
    """Gives the router's settings and the engines, or else the error."""

    def up(arguments, **variables):
        plans = []

        async def serve(setup, *_):
            engines = list(setup.plan.children.values())
            plans.append(
                SimpleNamespace(**vars(setup), engines=engines, model=setup.plan.models[0])
            )

        monkeypatch.setattr("limpet.cli.up.serve", serve)
        monkeypatch.setattr("limpet.engine.download.download", lambda _: None)
        words = ["up", *shlex.split(arguments)]
        result = CliRunner().invoke(limpet, words, env=variables, catch_exceptions=False)
        return plans[0] if plans else result.output.splitlines()[-1]

    return up
