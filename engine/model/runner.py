"""The two things that the network does: encode an item, and take a batch one step on."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import StartupError, one_line
from ..records import EncodedMedia, PreparedMedia
from .attention import PACKED_ATTENTION, Batch, Piece
from .kernel import load_kernel
from .loading import LoadedModel
from .tensors import to_device


class ModelRunner:
    """Owns the KV cache's tensor and runs the network: on one thread, under inference mode."""

    def __init__(self, model: LoadedModel) -> None:
        self._network = network = model.network
        self._family = model.family
        self._device = model.device
        self._decoder = network.get_decoder()
        self._decoder.set_attn_implementation(PACKED_ATTENTION)
        self._embed, self._head = network.get_input_embeddings(), network.get_output_embeddings()
        encoder = network.get_encoder("image").modules()
        self._encoder_layers = [m for m in encoder if isinstance(m, GradientCheckpointingLayer)]
        self._store = _allocate_store(model)
        self._kernel = load_kernel(model) if model.device.type == "cuda" else None

    def encode(self, media: PreparedMedia, between_layers: Callable[[], None]) -> EncodedMedia:
        """`between_layers` may call `forward`, or raise to give the item up."""
        with ExitStack() as hooks:
            for layer in self._encoder_layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: between_layers()))
            outputs = self._family.encode(self._network, media.inputs)
        # A view would keep alive a larger tensor, which the cache's budget does not count.
        tensors = {name: tensor.clone() for name, tensor in outputs.items()}
        return EncodedMedia(media.key, media.kind, media.expansion, tensors)

    def forward(self, pieces: Sequence[Piece], asking: Sequence[Piece]) -> Tensor:
        """Stores the pieces' keys and values. Returns the next token's logits for `asking`."""
        batch = Batch(pieces, self._store, self._kernel)
        ends = accumulate(len(piece.token_ids) for piece in batch.pieces)
        last_tokens = {id(piece): end - 1 for piece, end in zip(batch.pieces, ends, strict=True)}
        rows = np.array([last_tokens[id(piece)] for piece in asking], dtype=np.int64)
        positions = [piece.layout.positions(piece.start, piece.end) for piece in batch.pieces]
        states = self._decoder(
            **self._inputs(batch.pieces),
            position_ids=to_device(np.concatenate(positions, axis=-1), self._device),
            use_cache=False,
            batch=batch,
        ).last_hidden_state[0]
        logits: Tensor = self._head(states.index_select(0, to_device(rows, self._device)))
        return logits

    def _inputs(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        token_ids: list[int] = []
        places, found = [], []
        for piece in pieces:
            for indices, rows in piece.layout.features(piece.start, piece.end):
                places.append(indices - piece.start + len(token_ids))
                found.append(rows)
            token_ids += piece.token_ids
        ids = to_device(np.array([token_ids]), self._device)
        if not found:
            return {"inputs_embeds": self._embed(ids)}

        where = to_device(np.concatenate(places), self._device)
        rows = {name: torch.cat([item[name] for item in found]) for name in found[0]}
        embeddings = self._embed(ids.index_fill(1, where, 0))  # a placeholder may have no embedding
        embeddings[0].index_copy_(0, where, rows["features"].to(embeddings.dtype))
        is_media = torch.zeros_like(ids, dtype=torch.bool).index_fill_(1, where, True)
        return {"inputs_embeds": embeddings, **self._family.decoder_arguments(is_media, rows)}


def _allocate_store(model: LoadedModel) -> Tensor:
    layers, heads, width = model.memory.token_shape
    slots = model.memory.running_tokens + model.memory.prefix_tokens
    try:
        shape = (layers, slots, 2, heads, width)
        return torch.empty(shape, dtype=model.network.dtype, device=model.device)
    except RuntimeError as error:
        cause = one_line(error)
        raise StartupError(f"--kv-cache-gb and --prefix-cache-gb do not fit: {cause}") from error
