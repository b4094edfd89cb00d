"""Everything that differs between model families. A model with no entry here is refused."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..records import EncodedMedia, Kind

Tensors = Mapping[str, Tensor]

_SAMPLING = ("do_sample_frames", "fps", "num_frames")


class Family:
    """A model whose features stand in for placeholder tokens, one row for each."""

    kinds: ClassVar[tuple[Kind, ...]] = ("image",)
    # Processor options that make the default model quick on a CPU, unless the operator sets them.
    cpu_processor_kwargs: ClassVar[Mapping[str, object]] = {}
    # Processor options that a request may change. Most others must match the weights.
    request_options: ClassVar[tuple[str, ...]] = ()
    # The option that adds enlarged pieces of an image to it, if the model has one.
    tiling: ClassVar[str | None] = None
    # The most pixels under `"detail": "low"`, if the model's `size` counts pixels.
    low_detail_pixels: ClassVar[int | None] = None
    # Whether an image's tokens also attend to those of its tokens that come later.
    sees_images_whole: ClassVar[bool] = False

    def encode(self, network: Any, inputs: Tensors) -> dict[str, Tensor]:
        """Runs the vision encoder on one item, and returns all that is to be cached of it."""
        pixels = inputs["pixel_values"].to(network.device, network.dtype)
        (features,) = network.model.get_image_features(pixels, return_dict=True).pooler_output
        return {"features": features}

    def positions(self, network: Any, token_ids: Tensor, media: Sequence[EncodedMedia]) -> Tensor:
        """The `position_ids` of a batch of one prompt. An answer counts on from the last."""
        return torch.arange(token_ids.shape[-1]).unsqueeze(0)

    def decoder_arguments(self, is_media: Tensor, rows: Mapping[str, Tensor]) -> dict[str, Any]:
        """What the decoder needs beside embeddings, given the cached rows for a step's tokens."""
        return {}


class Idefics3(Family):
    """Cuts an image into tiles, each of which is encoded alone."""

    # Tiling turns a page into as many as 17 images, and seconds into a minute.
    cpu_processor_kwargs: ClassVar = {"do_image_splitting": False}
    request_options: ClassVar[tuple[str, ...]] = ("do_image_splitting", "size")
    tiling = "do_image_splitting"

    def encode(self, network: Any, inputs: Tensors) -> dict[str, Tensor]:
        """Tiles and frames do not see each other, so a few at a time bounds a step's cost."""
        at_once = 1 if network.device.type == "cpu" else 16
        names = [name for name in ("pixel_values", "pixel_attention_mask") if name in inputs]
        features: list[Tensor] = []
        for tiles in zip(*(torch.split(inputs[name], at_once, 1) for name in names), strict=True):
            on_device = (tensor.to(network.device) for tensor in tiles)
            features += network.model.get_image_features(*on_device, return_dict=True).pooler_output
        return {"features": torch.cat(features)}


class SmolVLM(Idefics3):
    """Idefics3 that also takes video, with each frame as one tile."""

    kinds = ("image", "video")
    request_options = (*Idefics3.request_options, *_SAMPLING)


class Gemma3(Family):
    """Attends both ways within an image, so an image's tokens must be prefilled in one step."""

    sees_images_whole = True
    request_options = ("do_pan_and_scan",)
    tiling = "do_pan_and_scan"

    def encode(self, network: Any, inputs: Tensors) -> dict[str, Tensor]:
        """Gemma's pan-and-scan option adds crops to an image, whose features are joined here."""
        pixels = inputs["pixel_values"].to(network.device, network.dtype)
        crops = network.model.get_image_features(pixels, return_dict=True).pooler_output
        return {"features": crops.flatten(0, 1)}


class Qwen2VL(Family):
    """Uses M-RoPE, in which a token's position has three parts: its time, row and column."""

    kinds = ("image", "video")
    request_options = ("size", "min_frames", "max_frames", *_SAMPLING)
    low_detail_pixels = 512 * 512  # as at OpenAI
    _PLACING = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")

    def encode(self, network: Any, inputs: Tensors) -> dict[str, Tensor]:
        if "video_grid_thw" in inputs:
            run, names = network.model.get_video_features, ("pixel_values_videos", "video_grid_thw")
        else:
            run, names = network.model.get_image_features, ("pixel_values", "image_grid_thw")
        output = run(*(inputs[name].to(network.device) for name in names), return_dict=True)
        return self._rows(output) | {name: inputs[name] for name in self._PLACING if name in inputs}

    def positions(self, network: Any, token_ids: Tensor, media: Sequence[EncodedMedia]) -> Tensor:
        config = network.config
        types = (token_ids == config.image_token_id) + 2 * (token_ids == config.video_token_id)
        placing = {
            name: torch.cat(found)
            for name in self._PLACING
            if (found := [item.tensors[name] for item in media if name in item.tensors])
        }
        positions: Tensor = network.model.get_rope_index(token_ids, types, **placing)[0]
        return positions

    def _rows(self, output: Any) -> dict[str, Tensor]:
        return {"features": output.pooler_output[0]}


class Qwen3VL(Qwen2VL):
    """Its encoder also gives features that are added after each of the decoder's first layers."""

    def decoder_arguments(self, is_media: Tensor, rows: Mapping[str, Tensor]) -> dict[str, Any]:
        by_layer = rows["features_by_layer"].unbind(1)
        return {"visual_pos_masks": is_media, "deepstack_visual_embeds": by_layer}

    def _rows(self, output: Any) -> dict[str, Tensor]:
        by_layer = torch.stack([features for (features,) in output.deepstack_features], dim=1)
        return super()._rows(output) | {"features_by_layer": by_layer}


# By the `model_type` in config.json.
FAMILIES: Mapping[str, Family] = {
    "gemma3": Gemma3(),
    "idefics3": Idefics3(),
    "llava": Family(),
    "qwen2_vl": Qwen2VL(),
    "qwen2_5_vl": Qwen2VL(),
    "qwen3_vl": Qwen3VL(),
    "smolvlm": SmolVLM(),
}

# Some families take any decoder or encoder. These are the ones whose attention the engine knows.
_DECODERS = ("llama", "mistral", "qwen2", "gemma3_text")
_LLAVA_ENCODERS = ("clip_vision_model", "siglip_vision_model")


def family_of(config: Any) -> Family:
    """Raises ValueError, with the reason, for a model that would be served wrongly."""
    kind, text = config.model_type, config.get_text_config()
    if kind not in FAMILIES:
        raise ValueError(f"its type is {kind}; supported: {', '.join(FAMILIES)}")
    if text.model_type not in (*_DECODERS, f"{kind}_text"):
        raise ValueError(f"its decoder is {text.model_type}; supported: {', '.join(_DECODERS)}")
    if kind == "llava" and (encoder := config.vision_config.model_type) not in _LLAVA_ENCODERS:
        raise ValueError(f"its encoder is {encoder}; supported: {', '.join(_LLAVA_ENCODERS)}")
    if getattr(text, "use_bidirectional_attention", False):
        raise ValueError("its decoder is not causal")
    rope = text.rope_parameters
    for options in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (scaling := options.get("rope_type")) in ("dynamic", "longrope"):
            raise ValueError(f"its {scaling} RoPE would let one request's length change another")
    return FAMILIES[kind]
