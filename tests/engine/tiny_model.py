"""Models with random weights and real classes, small enough to answer in milliseconds."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTEXT_LENGTH = 512
TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message['role'] }}:"
    "{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<image>' }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tiny_model(folder, family="SmolVLM"):
    tokenizer = byte_tokenizer()
    image_processor = getattr(transformers, f"{family}ImageProcessor")(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    video = [transformers.SmolVLMVideoProcessor()] if family == "SmolVLM" else []
    getattr(transformers, f"{family}Processor")(
        image_processor, tokenizer, *video, image_seq_len=4, chat_template=TEMPLATE
    ).save_pretrained(folder)

    # Large weights, so that the answer depends on every part of the input.
    sizes = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.5}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vision_config={**sizes, "image_size": 32, "patch_size": 8},
        text_config={
            **sizes,
            "model_type": "llama",
            "num_key_value_heads": 1,
            "vocab_size": len(tokenizer),
            "max_position_embeddings": CONTEXT_LENGTH,
            "pad_token_id": tokenizer.pad_token_id,
        },
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config)
    # With no weights of their own, special tokens never win, so a greedy answer never ends.
    network.lm_head.weight.data[256:] = 0
    network.generation_config.eos_token_id = tokenizer.eos_token_id
    network.save_pretrained(folder)
    return folder


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
        pad_token="<pad>",
    )
