"""Attention for many sequences packed into one row, with their keys and values in one store.

transformers calls `attend` in each layer of the decoder. All the rest of a layer treats each token
alone, so it needs no padding and no changes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from .layout import Indices, Layout
from .span_attention import SHORTEST_SPAN, SpanAttention
from .tensors import to_device

PACKED_ATTENTION = "limpet"
# Padding a sequence by this many tokens costs less than giving it an attention call of its own.
_FREE_PADDING = 64


@dataclass(frozen=True)
class Piece:
    """The next tokens of one sequence. `slots` places these, and all before them, in the store."""

    layout: Layout
    token_ids: list[int]
    slots: Indices

    @property
    def start(self) -> int:
        return len(self.slots) - len(self.token_ids)

    @property
    def end(self) -> int:
        return len(self.slots)


class Attention(Protocol):
    """Attends for the next `tokens` tokens of a batch, in each layer."""

    tokens: int

    def attend(self, query: Tensor, stored: Tensor, window: int | None, scale: float) -> Tensor:
        """`query` and the result are tokens by heads by width."""


# Makes the attention for one new token of each of several sequences, given their slots.
Kernel = Callable[[Sequence[Indices], torch.device], Attention]


class Group:
    """Pieces with equally many new tokens. They attend to a gathered copy of what they have seen.

    That suits a prompt's chunk, whose many tokens share the copy, and contexts that are short.
    """

    def __init__(self, pieces: Sequence[Piece], store: Tensor) -> None:
        self.tokens = sum(len(piece.token_ids) for piece in pieces)
        self._pieces = pieces
        self._device, self._dtype = store.device, store.dtype
        self._views: dict[int | None, tuple[Tensor, Tensor]] = {}

    def attend(self, query: Tensor, stored: Tensor, window: int | None, scale: float) -> Tensor:
        if window not in self._views:
            self._views[window] = self._view(window)
        slots, mask = self._views[window]
        count, (_, _, heads, width) = len(self._pieces), stored.shape
        seen = stored.index_select(0, slots).view(count, -1, 2, heads, width).permute(2, 0, 3, 1, 4)
        keys, values = seen
        if self.tokens == count:
            # With one token each, query heads that share a KV head can be laid out as that head's
            # tokens. That saves repeating the keys and values for every query head.
            packed = query.reshape(count, heads, -1, width)
            output = scaled_dot_product_attention(packed, keys, values, mask, scale=scale)
            return output.flatten(1, 2)
        return torch.cat([*map(partial(_attend_chunk, scale), query.chunk(count), *seen, mask)])

    def _view(self, window: int | None) -> tuple[Tensor, Tensor]:
        """The slots that the pieces attend to, padded to one length, and the mask over them."""
        pieces = self._pieces
        firsts = np.array([max(0, piece.start - window + 1) if window else 0 for piece in pieces])
        length = max(piece.end - first for piece, first in zip(pieces, firsts, strict=True))
        indices = firsts[:, None] + np.arange(length)
        # Padding repeats a real slot. An unused one may hold NaN, which no mask can hide.
        slots = [p.slots.take(row, mode="clip") for p, row in zip(pieces, indices, strict=True)]
        horizons = np.stack([piece.layout.horizons(piece.start, piece.end) for piece in pieces])

        seen = to_device(indices, self._device)[:, None, None, :]
        is_hidden = seen > to_device(horizons, self._device)[:, None, :, None]
        if window:
            own = np.stack([np.arange(piece.start, piece.end) for piece in pieces])
            is_hidden |= seen <= to_device(own - window, self._device)[:, None, :, None]
        mask = torch.zeros_like(is_hidden, dtype=self._dtype).masked_fill_(is_hidden, -torch.inf)
        return to_device(np.concatenate(slots), self._device), mask


class Batch:
    """One step's pieces, in the order in which their tokens are packed."""

    def __init__(
        self, pieces: Sequence[Piece], store: Tensor, kernel: Kernel | None = None
    ) -> None:
        self.pieces = sorted(pieces, key=lambda piece: (len(piece.token_ids), -piece.end))
        self._store = store
        self._groups = list(_groups(self.pieces, store, kernel))
        new = np.concatenate([piece.slots[piece.start :] for piece in self.pieces])
        self._new_slots = to_device(new, store.device)

    def attend(
        self, layer: int, query: Tensor, keys_and_values: Tensor, window: int | None, scale: float
    ) -> Tensor:
        stored = self._store[layer].index_copy_(0, self._new_slots, keys_and_values)
        if len(self._groups) == 1:
            return self._groups[0].attend(query, stored, window, scale)
        queries = torch.split(query, [group.tokens for group in self._groups])
        pairs = zip(self._groups, queries, strict=True)
        return torch.cat([group.attend(own, stored, window, scale) for group, own in pairs])


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    batch: Batch,
    scaling: float,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    by_token = torch.cat([key, value]).permute(2, 0, 1, 3)
    query = query[0].transpose(0, 1)
    return batch.attend(module.layer_idx, query, by_token, sliding_window, scaling)[None], None


def _attend_chunk(
    scale: float, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    """With KV heads as the batch, `expand` repeats them for their query heads without a copy."""
    heads, _, width = keys.shape
    query = query.reshape(len(query), heads, -1, width).permute(1, 2, 0, 3)
    keys, values = (each[:, None].expand(-1, query.shape[1], -1, -1) for each in (keys, values))
    output = scaled_dot_product_attention(query, keys, values, mask[None], scale=scale)
    return output.permute(2, 0, 1, 3).flatten(1, 2)


def _groups(pieces: Sequence[Piece], store: Tensor, kernel: Kernel | None) -> Iterator[Attention]:
    """`pieces` start with the single tokens, longest first. Those read in place if it pays."""
    single = [piece.slots for piece in pieces if len(piece.token_ids) == 1]
    in_place: list[Indices] = []
    if kernel and single:
        in_place = single
        yield kernel(in_place, store.device)
    elif store.is_cpu and store.dtype == torch.float32:
        # In half precision, torch's matrix product is several times slower on a span than a copy.
        in_place = [slots for slots in single if len(slots) >= 2 * SHORTEST_SPAN]
        yield from map(SpanAttention, in_place)
    if rest := pieces[len(in_place) :]:
        yield from (Group(alike, store) for alike in _alike(rest))


def _alike(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Runs of single tokens whose lengths are close enough to pad. Longer pieces stand alone."""
    run = [pieces[0]]
    for piece in pieces[1:]:
        if len(piece.token_ids) == 1 and run[0].end <= 1.5 * piece.end + _FREE_PADDING:
            run.append(piece)
        else:
            yield run
            run = [piece]
    yield run


AttentionInterface.register(PACKED_ATTENTION, attend)
