"""Which device is taken, what is said when a GPU is not, and how its memory is shared out."""

from types import SimpleNamespace

import pytest
import torch

from limpet.engine.errors import StartupError
from limpet.engine.model.device import choose_device
from limpet.engine.model.memory import GIB, plan_memory
from limpet.engine.settings import EngineSettings

OLD_DRIVER = "The NVIDIA driver on your system is too old"


@pytest.fixture
def unusable_gpu(monkeypatch, tmp_path):
    def fail(*_, **__):
        raise RuntimeError(f"{OLD_DRIVER}\n(found version 11040).")

    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail)


@pytest.mark.usefixtures("unusable_gpu")
class TestAGpuThatCannotBeUsed:
    def test_auto_warns_with_the_cause(self, caplog):
        assert choose_device("auto").type == "cpu"
        [record] = caplog.records
        assert (record.levelname, OLD_DRIVER in record.message) == ("WARNING", True)

    def test_cuda_fails_with_the_cause(self):
        with pytest.raises(StartupError, match=f"cannot use device: cuda .{OLD_DRIVER} .found"):
            choose_device("cuda")

    def test_nothing_is_said_if_it_was_not_wanted(self, caplog, monkeypatch):
        assert choose_device("cpu").type == "cpu"
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert choose_device("auto").type == "cpu"
        assert not caplog.records


@pytest.mark.skipif(torch.cuda.device_count(), reason="needs a machine without a GPU")
def test_nothing_is_said_on_a_machine_without_a_gpu(caplog, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert choose_device("auto").type == "cpu"
    assert not caplog.records


def test_a_gpu_does_without_cudnns_attention(monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert choose_device("auto") == torch.device("cuda", 0)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("free", "options", "running", "prefix"),
    [
        (62, {}, 21, 21),
        (62, {"max_model_len": 4096}, 16, 26),  # 64 answers can use no more
        (18, {}, 8, 3.2),  # one whole context comes first
        (7, {}, 3.06, 0.44),
        (7, {"max_model_len": 54_000}, 3.3, 0.2),
        (62, {"kv_cache_gb": 10}, 10, 2),
        (62, {"prefix_cache_gb": 10}, 35, 10),
    ],
)
def test_a_gpus_budgets_follow_its_free_memory(monkeypatch, free, options, running, prefix):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIB, 80 * GIB))
    text = SimpleNamespace(
        num_hidden_layers=32, num_key_value_heads=4, head_dim=128, max_position_embeddings=2**17
    )
    network = SimpleNamespace(
        config=SimpleNamespace(get_text_config=lambda: text),
        dtype=torch.bfloat16,
        device=torch.device("cuda", 0),
    )
    plan = plan_memory(network, EngineSettings(**options))
    sizes = [
        tokens * plan.token_bytes / GIB for tokens in (plan.running_tokens, plan.prefix_tokens)
    ]
    assert sizes == pytest.approx([running, prefix], abs=0.01)
    assert plan.context_length <= plan.running_tokens
