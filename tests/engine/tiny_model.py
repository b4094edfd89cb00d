"""Models with random weights and real classes, small enough to answer in milliseconds."""

import torch
import transformers

from .tiny_families import CONTEXT_LENGTH, RECIPES
from .tiny_text import BYTES, byte_tokenizer

__all__ = ["CONTEXT_LENGTH", "FAMILIES", "VIDEO_FAMILIES", "byte_tokenizer", "save_tiny_model"]

FAMILIES = ("SmolVLM", "Idefics3", "Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Llava", "Gemma3")
VIDEO_FAMILIES = ("SmolVLM", "Qwen2VL", "Qwen2_5_VL", "Qwen3VL")


def save_tiny_model(folder, family="SmolVLM"):
    processor, config = RECIPES[family]()
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False  # Tests of tiling turn it on.
    processor.save_pretrained(folder)

    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config)
    if family == "Gemma3":
        _wake_gemma(network)
    if family == "Qwen3VL":
        _sharpen_qwen3(network)
    # Special tokens never win, so a greedy answer never ends. Where the output weights are also
    # the embeddings, they must still differ from each other.
    network.lm_head.weight.data[BYTES:] *= 0.05 if config.tie_word_embeddings else 0
    network.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    network.save_pretrained(folder)
    return folder


def _wake_gemma(network):
    """As initialised, it sees no image (a projector of zeros) and repeats its last token."""
    network.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.3)
    network.model.language_model.norm.weight.data.normal_(mean=-1)


def _sharpen_qwen3(network):
    """Its norms flatten attention, so that positions and deep features would hardly count."""
    for layer in network.model.language_model.layers:
        layer.self_attn.q_norm.weight.data *= 3
    for merger in network.model.visual.deepstack_merger_list:
        merger.linear_fc2.weight.data *= 3
