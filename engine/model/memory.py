"""Shares out the device's memory, counted in tokens' keys and values."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import StartupError
from ..settings import EngineSettings

logger = logging.getLogger(__name__)

GIB = 2**30
# The system commits a page only once it is written, so a CPU's default budgets can be ample.
_CPU_KV_BYTES = 4 * GIB
_PREFIX_BYTES = 2 * GIB
_GPU_KV_FRACTION = 0.7  # Of the free memory. The rest is left for activations.
_MOST_PREFIX_TOKENS = 2_000_000  # By default. Their index then takes 500 MB of the host's memory.


@dataclass(frozen=True)
class MemoryPlan:
    """The KV cache's size in tokens. One sequence of `context_length` always fits in it."""

    token_shape: tuple[int, int, int]  # layers, heads, and the width of a head
    token_bytes: int
    running_tokens: int
    prefix_tokens: int
    context_length: int


def plan_memory(network: Any, settings: EngineSettings) -> MemoryPlan:
    text = network.config.get_text_config()
    layers, heads = text.num_hidden_layers, text.num_key_value_heads
    width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    token_bytes = 2 * layers * heads * width * network.dtype.itemsize
    trained, asked = text.max_position_embeddings, settings.max_model_len
    if network.device.type == "cuda" and settings.kv_cache_gb is settings.prefix_cache_gb is None:
        tokens = int(_spare_bytes(network.device, settings.mm_cache_gb) // token_bytes)
        room = _running_share(tokens, trained, settings)
        prefix_tokens = min(tokens - room, _MOST_PREFIX_TOKENS)
    else:
        # An operator who sets one budget may have engines that share a card: take no more.
        prefix_gb = settings.prefix_cache_gb
        prefix_bytes = _PREFIX_BYTES if prefix_gb is None else prefix_gb * GIB
        room = int(_running_bytes(network.device, settings, prefix_bytes) // token_bytes)
        prefix_tokens = int(prefix_bytes // token_bytes)
    context_length = _context_length(trained, room, asked)
    return MemoryPlan(
        token_shape=(layers, heads, width),
        token_bytes=token_bytes,
        running_tokens=min(room, settings.max_num_seqs * context_length),
        prefix_tokens=prefix_tokens,
        context_length=context_length,
    )


def _spare_bytes(device: torch.device, spoken_for_gb: float) -> float:
    free, _ = torch.cuda.mem_get_info(device)
    return _GPU_KV_FRACTION * (free - spoken_for_gb * GIB)


def _running_share(tokens: int, trained: int, settings: EngineSettings) -> int:
    """Half of `tokens`, but no more than a full batch can use, and more for one long context."""
    longest = settings.max_model_len or min(trained, tokens * 7 // 8)
    return min(max(tokens // 2, longest), settings.max_num_seqs * longest, tokens)


def _running_bytes(device: torch.device, settings: EngineSettings, prefix_bytes: float) -> float:
    if settings.kv_cache_gb is not None:
        return settings.kv_cache_gb * GIB
    if device.type == "cpu":
        return _CPU_KV_BYTES
    return _spare_bytes(device, settings.mm_cache_gb + prefix_bytes / GIB)


def _context_length(trained: int, room: int, asked: int | None) -> int:
    if asked and asked > trained:
        raise StartupError(f"--max-model-len: the model takes at most {trained:,} tokens")
    if room < (asked or 2):
        raise StartupError(
            f"there is memory for the keys and values of only {max(room, 0):,} tokens; raise "
            "--kv-cache-gb, or lower --max-model-len, --mm-cache-gb or --prefix-cache-gb"
        )
    if not asked and room < trained:
        logger.warning("Memory limits the context to %d of the model's %d tokens", room, trained)
    return asked or min(trained, room)
