"""Attention that reads the store in place gives what the textbook formula does."""

import os
import subprocess
import sys
from importlib.util import find_spec
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch

from limpet.engine.model.kernel import load_kernel
from limpet.engine.model.span_attention import SpanAttention

from .pictures import user
from .test_batching import steps_of

SLOTS = 4000
ORDER = np.random.default_rng(0).permutation(SLOTS)
LAYOUTS = [
    np.array([7]),
    np.arange(300),
    np.r_[900:1100, 5, 3, 4, 200:400, 1200:1210],
    ORDER[:1100],
]
# Query heads, KV heads and width: SmolVLM's, Qwen2.5-VL-7B's, and odd ones.
SHAPES = [(9, 3, 64), (28, 4, 128), (2, 2, 24)]


def check(attend, shape, window, device="cpu", dtype=torch.float32, tolerance=1e-4):
    heads, kv_heads, width = shape
    torch.manual_seed(0)
    used = torch.from_numpy(np.concatenate(LAYOUTS))
    stored = torch.full((SLOTS, 2, kv_heads, width), torch.nan, dtype=dtype)
    stored[used] = torch.randn(SLOTS, 2, kv_heads, width, dtype=dtype)[used]
    query = torch.randn(heads, len(LAYOUTS), width, dtype=dtype).transpose(0, 1)

    expected = []
    for own, slots in zip(query.float(), LAYOUTS, strict=True):
        seen = stored[slots[-(window or SLOTS) :]].float()
        keys, values = seen.repeat_interleave(heads // kv_heads, dim=2).unbind(1)
        weights = (torch.einsum("hw,thw->ht", own, keys) * 0.2).softmax(dim=1)
        expected.append(torch.einsum("ht,thw->hw", weights, values))
    found = attend(query.to(device), stored.to(device), window, 0.2)
    assert found.dtype == dtype
    torch.testing.assert_close(found.float().cpu(), torch.stack(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("window", [None, 250])
def test_spans(shape, window):
    def attend(query, *rest):
        pairs = zip(LAYOUTS, query.split(1), strict=True)
        return torch.cat([SpanAttention(slots).attend(own, *rest) for slots, own in pairs])

    check(attend, shape, window)


def check_kernel(shape, window, device="cpu", **options):
    from limpet.engine.model.paged_attention import PagedAttention

    check(PagedAttention(LAYOUTS, torch.device(device)).attend, shape, window, device, **options)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_the_gpus_kernel_in_tritons_interpreter():
    """Triton chooses its interpreter when it is imported, so this takes a process of its own."""
    script = (
        f"from {__name__} import *; check_kernel((3, 1, 24), None); check_kernel((4, 2, 16), 70)"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
async def test_a_kernel_that_fails_or_errs_is_done_without(engine, caplog, monkeypatch):
    def attend(_, query, stored, window, scale):
        return factor * SpanAttention(np.arange(len(stored))).attend(query, stored, window, scale)

    assert load_kernel(engine.model) is None, "it cannot run on a CPU"
    assert "without the attention kernel" in caplog.text
    monkeypatch.setattr("limpet.engine.model.paged_attention.PagedAttention.attend", attend)
    factor = 1
    assert load_kernel(engine.model)
    factor = 0
    assert load_kernel(engine.model) is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("shape", [*SHAPES, (8, 4, 256)])
@pytest.mark.parametrize("window", [None, 250])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
def test_the_gpus_kernel(shape, window, dtype, tolerance):
    check_kernel(shape, window, "cuda", dtype=dtype, tolerance=tolerance)


async def test_answers_that_grow_side_by_side_each_keep_their_slots_together(engine):
    longest = []
    with steps_of(engine, also=lambda pieces: longest.append(pieces[0].slots)):
        await engine.together(*(engine.say(user(text), max_tokens=400) for text in "ABC"))
    assert len(longest[-1]) > 400
    assert np.count_nonzero(np.diff(longest[-1]) != 1) <= 2


@pytest.mark.parametrize(("dtype", "is_in_place"), [("float32", True), ("bfloat16", False)])
async def test_a_cpu_reads_in_place_where_that_is_quicker(start, monkeypatch, dtype, is_in_place):
    spy = create_autospec(SpanAttention.attend, side_effect=SpanAttention.attend)
    monkeypatch.setattr(SpanAttention, "attend", spy)
    engine = await start(dtype=dtype)
    await engine.say(user("A"), max_tokens=300)
    assert spy.called == is_in_place
