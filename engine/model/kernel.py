"""Builds the GPU's attention kernel at start, and checks it against plain torch."""

import logging

import numpy as np
import torch

from ..errors import one_line
from .attention import Kernel
from .loading import LoadedModel
from .span_attention import SpanAttention

logger = logging.getLogger(__name__)

_TRIAL_TOKENS = 1500  # enough for each of the kernel's parts to read several blocks


def load_kernel(model: LoadedModel) -> Kernel | None:
    """None, with a warning, without Triton, a C compiler, or a card that Triton knows."""
    try:
        from .paged_attention import PagedAttention

        _try_out(PagedAttention, model)
    except Exception as error:  # Triton's and the compiler's errors share no type.
        cause = one_line(error)
        logger.warning("Large batches will be slower, without the attention kernel: %s", cause)
        return None
    return PagedAttention


def _try_out(kernel: Kernel, model: LoadedModel) -> None:
    text, (_, heads, width) = model.network.config.get_text_config(), model.memory.token_shape
    stored = torch.randn(_TRIAL_TOKENS, 2, heads, width).to(model.network.dtype)
    query = torch.randn(1, text.num_attention_heads, width).to(stored.dtype)
    slots, device, scale = np.arange(_TRIAL_TOKENS), model.device, 4 / width**0.5
    for window in {None, getattr(text, "sliding_window", None)}:
        found = kernel([slots], device).attend(query.to(device), stored.to(device), window, scale)
        expected = SpanAttention(slots).attend(query.float(), stored.float(), window, scale)
        torch.testing.assert_close(found.float().cpu(), expected, atol=0.05, rtol=0.02)
