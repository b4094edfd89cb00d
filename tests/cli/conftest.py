import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from limpet.cli.main import limpet


@pytest.fixture
def install_vllm(tmp_path, monkeypatch):
    """Lays out a vLLM package for the stand-in's Python to find. It must never be imported."""
    packages = tmp_path / "packages"
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)

    def install(version, files=None):
        for name, text in {
            "vllm/__init__.py": "raise ImportError",
            "vllm-0.dist-info/METADATA": f"Name: vllm\nVersion: {version}\n",
            **(files or {}),
        }.items():
            (packages / name).parent.mkdir(parents=True, exist_ok=True)
            (packages / name).write_text(text)

    return install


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
    return command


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
