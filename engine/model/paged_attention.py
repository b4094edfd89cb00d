"""Attention for one new token of many sequences on a GPU, which reads their slots where they lie.

Importing this needs Triton, which comes with torch's CUDA builds.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .layout import Indices
from .tensors import to_device

# Each sequence is read in this many parts at once, so that even one keeps the GPU's cores busy.
_PARTS = 16
_TILE_BYTES = 16 * 1024  # of keys, or of values, in a core's shared memory
_SMALLEST_TILE = 16  # in each dimension, for Triton's matrix product


class PagedAttention:
    """One kernel launch for a whole batch, whatever its lengths. Nothing is padded or copied."""

    def __init__(self, slots: Sequence[Indices], device: torch.device) -> None:
        self.tokens = len(slots)
        self._slots = to_device(np.concatenate(slots), device)
        self._bounds = to_device(np.cumsum([0, *map(len, slots)]), device)

    def attend(self, query: Tensor, stored: Tensor, window: int | None, scale: float) -> Tensor:
        (count, heads, width), kv_heads = query.shape, stored.shape[2]
        means = query.new_empty((count, heads, _PARTS, width), dtype=torch.float32)
        log_totals = query.new_empty((count, heads, 1, _PARTS), dtype=torch.float32)
        columns = _tile_side(width)
        with torch.cuda.device(query.get_device()):
            _attend_to_part[count, kv_heads, _PARTS](
                query.contiguous(),
                stored,
                self._slots,
                self._bounds,
                means,
                log_totals,
                scale,
                window=window or 2**30,
                group=heads // kv_heads,
                width=width,
                rows=_tile_side(heads // kv_heads),
                columns=columns,
                block=_tile_side(min(64, _TILE_BYTES // (columns * stored.itemsize))),
            )
        return (log_totals.softmax(dim=3) @ means).squeeze(2).to(query.dtype)


def _tile_side(size: int) -> int:
    return max(_SMALLEST_TILE, 1 << (size - 1).bit_length())


@triton.jit  # type: ignore[untyped-decorator]
def _attend_to_part(
    query: tl.tensor,
    stored: tl.tensor,
    slots: tl.tensor,
    bounds: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    window: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """For the query heads of one KV head, over one part of one sequence.

    It stores the weighted mean of the part's values, and the logarithm of the part's weight. The
    softmax is taken block by block, rescaling the sums whenever a higher score turns up.
    """
    sequence, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, parts = tl.num_programs(1), tl.num_programs(2)
    end = tl.load(bounds + sequence + 1)
    start = tl.maximum(tl.load(bounds + sequence), end - window)

    row, column = tl.arange(0, rows), tl.arange(0, columns)[None, :]
    head = (sequence * kv_heads + kv_head) * group + row
    is_real = (row < group)[:, None] & (column < width)
    queries = tl.load(query + head[:, None] * width + column, mask=is_real, other=0.0)

    highest = tl.full([rows], -float("inf"), tl.float32)
    total = tl.zeros([rows], tl.float32)
    sums = tl.zeros([rows, columns], tl.float32)
    for first in range(start + part * block, end, parts * block):
        token = first + tl.arange(0, block)
        slot = tl.load(slots + token, mask=token < end, other=0)
        place = stored + (slot[:, None] * 2 * kv_heads + kv_head) * width + column
        is_stored = (token < end)[:, None] & (column < width)
        keys = tl.load(place, mask=is_stored, other=0.0)
        values = tl.load(place + kv_heads * width, mask=is_stored, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where((token < end)[None, :], scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, axis=1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = total * rescale + tl.sum(weights, axis=1)
        added = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        sums = sums * rescale[:, None] + added
        highest = higher

    # A part with any token has a total of 1 or more. An empty one gets zeros, and no weight.
    total = tl.maximum(total, 1.0)
    result = head * parts + part
    tl.store(means + result[:, None] * width + column, sums / total[:, None], mask=is_real)
    tl.store(log_totals + result, highest + tl.log(total), mask=row < group)
