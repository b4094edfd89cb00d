"""Tokenizers with a token for each byte, and chat templates shaped like each family's own."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BYTES = 256


def byte_tokenizer():
    return _tokenizer(
        ["<image>", "<fake_token_around_image>", "<global-img>"],
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
        pad_token="<pad>",
    )


def qwen_tokenizer():
    return _tokenizer(
        ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
    )


def llava_tokenizer():
    return _tokenizer(
        ["<image>"], adds_bos=True, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )


def gemma_tokenizer():
    return _tokenizer(
        ["<start_of_turn>"],
        adds_bos=True,
        bos_token="<bos>",
        eos_token="<end_of_turn>",
        pad_token="<pad>",
        extra_special_tokens={
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
    )


def _tokenizer(special_tokens, adds_bos=False, **named_tokens):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    if adds_bos:
        bos = named_tokens["bos_token"]
        backend.add_special_tokens([bos])
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named_tokens)


def _content(image, video="", text_filter=""):
    """Writes a message's content, be it a string or a list of parts."""
    return (
        "{% if message.content is string %}{{ message.content" + text_filter + " }}"
        "{% else %}{% for part in message.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'video' %}" + video + ""
        "{% else %}{{ part.text" + text_filter + " }}{% endif %}"
        "{% endfor %}{% endif %}"
    )


SMOL_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role }}:"
    + _content("<image>", "<video>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)

# A conversation with no system message gets a default one.
QWEN_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nHelp.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    + _content(
        "<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>"
    )
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# A message's images move ahead of its text, and the tokenizer adds the first token.
LLAVA_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role != 'system' %}{{ message.role | upper }}: {% endif %}"
    "{% for part in message.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)

# Texts are trimmed, and both the template and the tokenizer would write the first token.
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    + _content("<start_of_image>", text_filter=" | trim")
    + "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
