"""The three things that the network does: encode an image, read a prompt, take one more token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..records import EncodedMedia, PreparedMedia, Prompt
from .loading import LoadedModel


@dataclass
class Context:
    """What the network remembers of one sequence."""

    keys_and_values: Any
    last_position: Tensor


class ModelRunner:
    """For the model's thread alone."""

    def __init__(self, model: LoadedModel) -> None:
        self._network = model.network
        self._family = model.family
        self._device = model.device

    @torch.inference_mode()
    def encode(self, media: PreparedMedia) -> EncodedMedia:
        inputs = {name: tensor.to(self._device) for name, tensor in media.inputs.items()}
        outputs = self._family.encode(self._network, inputs)
        # A view would keep alive a larger tensor, which the cache's budget does not count.
        tensors = {name: tensor.clone() for name, tensor in outputs.items()}
        return EncodedMedia(media.key, media.kind, media.expansion, tensors)

    @torch.inference_mode()
    def prefill(self, prompt: Prompt) -> tuple[Tensor, Context]:
        """The logits of the answer's first token, and the context from which to go on."""
        token_ids = torch.tensor([prompt.token_ids], device=self._device)
        positions = self._family.positions(token_ids, prompt.media)
        images = self._family.media_arguments(token_ids, prompt.media) if prompt.media else {}
        output = self._network(
            input_ids=token_ids, position_ids=positions, use_cache=True, logits_to_keep=1, **images
        )
        return output.logits[0, -1], Context(output.cache, positions[..., -1:])

    @torch.inference_mode()
    def decode(self, context: Context, token_id: int) -> Tensor:
        """Add a token to `context`, and return the logits of the next."""
        context.last_position = context.last_position + 1
        logits: Tensor = self._network(
            input_ids=torch.tensor([[token_id]], device=self._device),
            position_ids=context.last_position,
            cache=context.keys_and_values,
            use_cache=True,
        ).logits
        return logits[0, -1]
