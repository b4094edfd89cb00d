import os
import sys
from pathlib import Path

import pytest


@pytest.fixture
def stand_in_vllm(tmp_path, monkeypatch):
    """Puts a `vllm` command on PATH, on a machine that claims eight GPUs."""
    command = tmp_path / "vllm"
    source = Path(__file__).with_name("stand_in_vllm.py").read_text()
    command.write_text(f"#!{sys.executable}\n{source}")
    command.chmod(0o755)
    for name in [name for name in os.environ if name.startswith(("LIMPET_", "VLLM_", "HF_TOKEN"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("RECORDS", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    return command
