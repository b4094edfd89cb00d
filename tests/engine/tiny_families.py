"""For each family, a real processor and a config whose every feature shapes the answer."""

from functools import partial

import transformers

from . import tiny_text

CONTEXT_LENGTH = 512
# Large weights, so that the answer depends on every part of the input.
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}


def _text_config(tokenizer, **changes):
    return {
        **LAYERS,
        "num_key_value_heads": 1,
        "vocab_size": len(tokenizer),
        "max_position_embeddings": CONTEXT_LENGTH,
        "pad_token_id": tokenizer.pad_token_id,
        **changes,
    }


def _grouped_text_config(tokenizer, **changes):
    """Two groups of two heads: pairing a query with the wrong key changes the answer."""
    return _text_config(
        tokenizer,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        max_position_embeddings=4 * CONTEXT_LENGTH,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **changes,
    )


def _smol(family):
    """A tile or a frame is 4 tokens. A video is sampled once a second, to at most 4 frames."""
    tokenizer = tiny_text.byte_tokenizer()
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    parts = [getattr(transformers, f"{family}ImageProcessor")(**sizes), tokenizer]
    if family == "SmolVLM":
        sampling = {"do_sample_frames": True, "fps": 1, "num_frames": 4}
        parts.append(transformers.SmolVLMVideoProcessor(**sizes, **sampling))
    processor = getattr(transformers, f"{family}Processor")(
        *parts, image_seq_len=4, chat_template=tiny_text.SMOL_TEMPLATE
    )
    return processor, getattr(transformers, f"{family}Config")(
        vision_config={**LAYERS, "image_size": 32, "patch_size": 8},
        text_config=_text_config(tokenizer, model_type="llama"),
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )


def _qwen(family, vision, text=None, rope=None):
    """A token is 8x8 pixels, an image 4 to 36. A video is sampled twice a second, to 8 frames."""
    tokenizer = tiny_text.qwen_tokenizer()
    # Qwen3-VL's limit on pixels is for a whole video, and the others' is for one frame.
    video_class, video_tokens = (
        (transformers.Qwen3VLVideoProcessor, 8 * 12)
        if family == "Qwen3VL"
        else (transformers.Qwen2VLVideoProcessor, 12)
    )

    def sizes(tokens):
        return {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": tokens * 64}}

    processor = getattr(transformers, f"{family}Processor")(
        transformers.Qwen2VLImageProcessor(**sizes(36)),
        tokenizer,
        video_class(**sizes(video_tokens), do_sample_frames=True, fps=2, max_frames=8),
        chat_template=tiny_text.QWEN_TEMPLATE,
    )
    # A small base, so that even the slowest section turns visibly over a few positions.
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 3, 3], **(rope or {})}
    token_id = tokenizer.convert_tokens_to_ids
    return processor, getattr(transformers, f"{family}Config")(
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.15}
        | vision,
        text_config=_grouped_text_config(tokenizer, rope_parameters=rope, **(text or {})),
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )


def _llava():
    """An image is 16 tokens, taken from the last layer but one, without the class token."""
    tokenizer = tiny_text.llava_tokenizer()
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tiny_text.LLAVA_TEMPLATE,
    )
    vision = {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
    return processor, transformers.LlavaConfig(
        vision_config=LAYERS | vision,
        text_config=_grouped_text_config(tokenizer, model_type="llama"),
        image_token_index=processor.image_token_id,
        image_seq_length=16,
    )


def _gemma():
    """An image is 16 tokens. Two of the three layers see only the last 24."""
    tokenizer = tiny_text.gemma_tokenizer()
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
        tokenizer,
        image_seq_length=16,
        chat_template=tiny_text.GEMMA_TEMPLATE,
    )
    return processor, transformers.Gemma3Config(
        vision_config=LAYERS | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
        text_config=_grouped_text_config(
            tokenizer,
            num_hidden_layers=3,
            layer_types=["sliding_attention", "full_attention", "sliding_attention"],
            sliding_window=24,
            # As in the real ones, neither follows from the hidden size.
            head_dim=24,
            query_pre_attn_scalar=4,
        ),
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )


_QWEN_VISION = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
RECIPES = {
    "SmolVLM": partial(_smol, "SmolVLM"),
    "Idefics3": partial(_smol, "Idefics3"),
    "Qwen2VL": partial(_qwen, "Qwen2VL", {"embed_dim": 32, "hidden_size": 64}),
    "Qwen2_5_VL": partial(
        _qwen, "Qwen2_5_VL", _QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [1]}
    ),
    "Qwen3VL": partial(
        _qwen,
        "Qwen3VL",
        _QWEN_VISION
        | {"depth": 3, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        text={"num_hidden_layers": 3, "head_dim": 16},
        rope={"mrope_section": [4, 2, 2], "mrope_interleaved": True},
    ),
    "Llava": _llava,
    "Gemma3": _gemma,
}
