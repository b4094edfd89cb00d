"""Everything that differs between model families. A model with no entry here is refused."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..records import EncodedMedia


class Family:
    """A model whose image features stand in for placeholder tokens, one row for each."""

    # Processor options that make the model usable on a CPU. The operator's own take precedence.
    cpu_processor_kwargs: ClassVar[Mapping[str, object]] = {}
    # The processor's outputs that `get_image_features` takes.
    encoder_inputs: ClassVar[Sequence[str]] = ("pixel_values",)

    def encode(self, model: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run the vision encoder on one image, and return all that is to be cached of it."""
        (features,) = model.get_image_features(**inputs, return_dict=True).pooler_output
        return {"features": features}

    def media_arguments(self, token_ids: Tensor, media: Sequence[EncodedMedia]) -> dict[str, Any]:
        """The arguments of `forward` that put cached images into a prompt."""
        features: Any = [item.tensors["features"] for item in media]
        return {"mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=features)}}

    def positions(self, token_ids: Tensor, media: Sequence[EncodedMedia]) -> Tensor:
        """A prompt's `position_ids`. The answer's tokens count on from the last of them."""
        return torch.arange(token_ids.shape[-1], device=token_ids.device).unsqueeze(0)


class Idefics3(Family):
    # Tiling turns a page into as many as 17 images, and seconds into a minute.
    cpu_processor_kwargs: ClassVar = {"do_image_splitting": False}
    encoder_inputs = ("pixel_values", "pixel_attention_mask")


# By the `model_type` in config.json.
FAMILIES: Mapping[str, Family] = {"idefics3": Idefics3(), "smolvlm": Idefics3()}
