"""Greedy answers are those of transformers' own `generate`, cold and warm."""

import asyncio

import pytest
import torch
from PIL import Image, ImageDraw

from limpet.engine.settings import DEFAULT_MODEL

from .pictures import noise, user
from .tiny_model import save_tiny_model

CONVERSATIONS = [
    [("user", ["Hello"])],
    [("user", [noise(1), "What is this?"])],
    [("user", [noise(2), "What is this?"])],
    [("user", ["Compare", noise(3, (90, 20)), "with", noise(1), noise(1)])],
    [
        ("system", ["Be brief."]),
        ("user", [noise(4), "And this?"]),
        ("assistant", ["Noise."]),
        ("user", [noise(5, (20, 70)), "Now?"]),
    ],
]


def generate(model, conversation, max_tokens, **processor_kwargs):
    def content(part):
        kind = "text" if isinstance(part, str) else "image"
        return {"type": kind, kind: part}

    inputs = model.processor.apply_chat_template(
        [{"role": role, "content": list(map(content, parts))} for role, parts in conversation],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=processor_kwargs,
    ).to(model.device)
    prompt_tokens = inputs["input_ids"].shape[1]
    output = model.network.generate(
        **inputs, do_sample=False, max_new_tokens=max_tokens, use_cache=True
    )
    answer = output[0, prompt_tokens:]
    return model.processor.decode(answer, skip_special_tokens=True), prompt_tokens, len(answer)


async def ask(engine, conversation, max_tokens):
    messages = [user(*parts) | {"role": role} for role, parts in conversation]
    reply = await engine.chat(*messages, max_tokens=max_tokens)
    usage = reply.usage
    return reply.choices[0].message.content, usage.prompt_tokens, usage.completion_tokens


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("tiling", [False, True])
@pytest.mark.parametrize("family", ["SmolVLM", "Idefics3"])
async def test_tiny_models_cold_warm_and_all_at_once(start, tmp_path, family, tiling, device):
    options = {"do_image_splitting": tiling}
    folder = str(save_tiny_model(tmp_path, family))
    engine = await start(model=folder, device=device, dtype="float32", mm_processor_kwargs=options)
    expected = [generate(engine.model, each, 24, **options) for each in CONVERSATIONS]
    assert len({text for text, *_ in expected}) == len(expected), "the input must matter"

    assert [await ask(engine, each, 24) for each in CONVERSATIONS] == expected
    with engine.encoder() as encoder:
        warm = await asyncio.gather(*(ask(engine, each, 24) for each in CONVERSATIONS * 2))
    assert warm == expected * 2
    assert encoder.calls == 0


async def test_the_default_model_cold_and_warm(start):
    engine = await start(model=DEFAULT_MODEL)
    circle = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(circle).ellipse((70, 30, 250, 210), fill="red")
    conversation = [("user", [circle, "What color is the circle?"])]
    expected = generate(engine.model, conversation, 24, do_image_splitting=False)
    assert "red" in expected[0].lower()
    assert expected[2] < 24, "the answer must end by itself"

    assert await ask(engine, conversation, 24) == expected
    assert await ask(engine, conversation, 24) == expected
    assert await engine.metric("mm_cache_hits_total") == 1
