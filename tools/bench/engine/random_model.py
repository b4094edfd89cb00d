"""Writes a Qwen2.5-VL with random weights, to benchmark without a download.

The model answers nonsense. At full size, a token or an image costs what it costs the real 7B model.
The thin variant is a scale model: on one CPU core it is about as quick as the 7B model on a GPU,
while its files take as long to decode as ever.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from limpet.tools.errors import CommandError

# From the config.json of Qwen/Qwen2.5-VL-7B-Instruct, where it differs from transformers' defaults.
DECODER: dict[str, Any] = {
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128_000,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
ENCODER: dict[str, Any] = {"hidden_size": 1280, "out_hidden_size": 3584, "tokens_per_second": 2}

# These weights are wider spread than usual, so that different files give different logprobs.
_THIN_LAYERS = {"hidden_size": 128, "initializer_range": 0.2}
_THIN_DECODER: dict[str, Any] = _THIN_LAYERS | {
    "vocab_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_parameters": DECODER["rope_parameters"] | {"mrope_section": [8, 12, 12]},
}
_THIN_ENCODER = _THIN_LAYERS | {
    "depth": 2,
    "intermediate_size": 384,
    "num_heads": 2,
    "out_hidden_size": 128,
    "fullatt_block_indexes": [],
}
_PIXELS_PER_TOKEN = 28 * 28

_START, _END = "<|im_start|>", "<|im_end|>"
_MEDIA_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_random_model(folder: Path, thin: bool = False) -> None:
    """Writes 17 GB to `folder`, or 3 MB if `thin`. The folder must be new or empty."""
    if any(folder.glob("*")):
        raise CommandError(f"{folder} is not empty")
    decoder = DECODER | _THIN_DECODER if thin else DECODER
    encoder = ENCODER | _THIN_ENCODER if thin else ENCODER
    image_size = _size(most_tokens=1280 if thin else 16_384)
    frame_pair_size = _size(most_tokens=128) if thin else None
    library: Any = transformers  # Few of its constructors have types.
    tokenizer = library.PreTrainedTokenizerFast(
        tokenizer_object=_tokenizer(decoder["vocab_size"]), eos_token=_END, pad_token=_END
    )
    library.Qwen2_5_VLProcessor(
        library.Qwen2VLImageProcessor(size=image_size),
        tokenizer,
        library.Qwen2VLVideoProcessor(size=frame_pair_size),
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)

    config = library.Qwen2_5_VLConfig(
        text_config=decoder | {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id},
        vision_config=encoder,
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _MEDIA_TOKENS.items()},
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        network = library.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(folder, max_shard_size="4GB")


def _size(most_tokens: int) -> dict[str, int]:
    """The processor's bounds on a picture. Despite their names, both are counts of pixels."""
    return {"shortest_edge": 4 * _PIXELS_PER_TOKEN, "longest_edge": most_tokens * _PIXELS_PER_TOKEN}


def _tokenizer(size: int) -> Tokenizer:
    """Reads a token for each byte. The other ids are words, so that a stream shows each at once."""
    special = [_START, _END, *_MEDIA_TOKENS.values()]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [f"word{number}" for number in range(size - len(letters) - len(special))]
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(letters + words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer
