"""Attention for one new token on a CPU, which reads keys and values where they lie."""

import numpy as np
import torch
from torch import Tensor

from .layout import Indices

# Copying fewer tokens than this costs less than two more matrix products.
SHORTEST_SPAN = 128


class SpanAttention:
    """Reads each span of neighbouring slots in place, and gathers only the slots in between.

    A key already holds its position, so the order in which they are read does not matter.
    """

    tokens = 1

    def __init__(self, slots: Indices) -> None:
        self._slots = slots
        self._plans: dict[int | None, tuple[list[slice], Tensor]] = {}

    def attend(self, query: Tensor, stored: Tensor, window: int | None, scale: float) -> Tensor:
        if window not in self._plans:
            self._plans[window] = _spans_and_rest(self._slots[-window:] if window else self._slots)
        spans, rest = self._plans[window]
        parts = [stored[span] for span in spans]
        if len(rest):
            parts.append(stored.index_select(0, rest))

        _, _, heads, width = stored.shape
        by_kv_head = query.reshape(heads, -1, width) * scale
        scores = torch.cat([by_kv_head @ part[:, 0].permute(1, 2, 0) for part in parts], dim=2)
        weights = torch.split(scores.softmax(dim=2), [len(part) for part in parts], dim=2)
        pairs = zip(weights, parts, strict=True)
        sums = torch.stack([own @ part[:, 1].transpose(0, 1) for own, part in pairs])
        return sums.sum(dim=0).view(query.shape)


def _spans_and_rest(slots: Indices) -> tuple[list[slice], Tensor]:
    starts = np.flatnonzero(np.diff(slots, prepend=-2) != 1)
    lengths = np.diff(starts, append=len(slots))
    is_long = lengths >= SHORTEST_SPAN
    firsts = slots[starts[is_long]]
    spans = list(map(slice, firsts.tolist(), (firsts + lengths[is_long]).tolist()))
    return spans, torch.from_numpy(slots[np.repeat(~is_long, lengths)])
