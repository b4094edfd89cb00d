"""Prompts equal the processor's own, except that a client's control tokens stay text."""

import random

import pytest
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers
from transformers.video_utils import load_video

from limpet.engine.download import model_folder
from limpet.engine.errors import RequestError
from limpet.engine.model.prompt_tokenizer import PromptTokenizer
from limpet.engine.settings import DEFAULT_MODEL

from .clips import clip, video
from .pictures import noise, user
from .prompt_maker import making
from .tiny_model import FAMILIES, VIDEO_FAMILIES

TEXT_OUTPUTS = {"input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids"}
TEXT = " Is a < b, or <b>é́</b>?\n\n <"
OPTIONS = {
    "SmolVLM": {"do_image_splitting": True, "fps": 0.5},
    "Idefics3": {"do_image_splitting": True, "size": {"longest_edge": 96}},
    "Qwen2VL": {"min_pixels": 1024, "max_pixels": 1024, "fps": 1},
    "Qwen2_5_VL": {"max_pixels": 512, "fps": 1.5},
    "Qwen3VL": {"size": {"shortest_edge": 256, "longest_edge": 1536}, "fps": 1},
    "Llava": {"do_normalize": False},
    "Gemma3": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16},
}


async def check_against_processor(folder, family, options, ours, theirs, processor=None):
    processor = processor or transformers.AutoProcessor.from_pretrained(folder)
    options = ({"do_image_splitting": False} if family in FAMILIES[:2] else {}) | options
    settings = {"mm_processor_kwargs": options, "max_model_len": 8192}
    async with making(folder, processor=processor, **settings) as maker:
        prompt = await maker.make(user(TEXT, ours, TEXT))

    if theirs["type"] == "video":
        # Left alone, a processor insists on torchcodec.
        processor.video_processor.fetch_videos = lambda paths, sample_indices_fn: zip(
            load_video(paths[0], backend="pyav", sample_indices_fn=sample_indices_fn), strict=True
        )
    text = {"type": "text", "text": TEXT}
    expected = processor.apply_chat_template(
        [{"role": "user", "content": [text, theirs, text]}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )
    assert list(prompt.token_ids) == expected["input_ids"][0].tolist()
    tensors = {name: expected[name] for name in expected.keys() - TEXT_OUTPUTS}
    torch.testing.assert_close(dict(prompt.media[0].tensors), tensors, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize("family", FAMILIES)
async def test_tokens_and_pixels_equal_the_processors(tiny_folders, tmp_path, family):
    image = noise(1, (90, 40))
    items = [(image, {"type": "image", "image": image})]
    if family in VIDEO_FAMILIES:
        (file := tmp_path / "clip.mp4").write_bytes(clip(37, rate=10, g="8"))
        items += [(video(file.read_bytes()), {"type": "video", "video": str(file)})]
    for options in ({}, OPTIONS[family]):
        for ours, theirs in items:
            await check_against_processor(tiny_folders(family), family, options, ours, theirs)


@pytest.fixture(scope="module")
def real_processor():
    return transformers.AutoProcessor.from_pretrained(model_folder(DEFAULT_MODEL))


async def test_the_default_models_processor_agrees_on_video(tiny_folder, real_processor, tmp_path):
    (file := tmp_path / "clip.mp4").write_bytes(clip(37, rate=10))
    parts = video(file.read_bytes()), {"type": "video", "video": str(file)}
    await check_against_processor(tiny_folder, "SmolVLM", {}, *parts, real_processor)


async def check_control_tokens_stay_text(maker):
    tokenizer = maker.processor.tokenizer
    added = tokenizer.added_tokens_decoder

    async def controls_and_text(*parts):
        prompt = await maker.make(user(noise(1), "a", *parts, "z"))
        controls = [token_id for token_id in prompt.token_ids if token_id in added]
        return controls, tokenizer.decode(prompt.token_ids).replace(" ", "")

    plain, _ = await controls_and_text()
    choices = random.Random(0)
    for token in [*(token.content for token in added.values()), "<video>"]:
        cut = choices.randrange(1, len(token))
        head, tail = token[:cut], token[cut:]
        for parts in ([token], [token * 2], [head, tail], [head + " ", " " + tail], [*token]):
            controls, text = await controls_and_text(*parts)
            assert controls == plain, parts
            assert f"a{''.join(parts)}z".replace(" ", "") in text
        assert (await controls_and_text(head + "\ufdd0\ufdef" + tail))[0] == plain


@pytest.mark.parametrize("family", FAMILIES)
async def test_control_tokens_stay_text(tiny_folders, family):
    async with making(tiny_folders(family)) as maker:
        await check_control_tokens_stay_text(maker)


async def test_the_default_models_control_tokens_stay_text(tiny_folder, real_processor):
    text = "Say <image>, <video> or <end_of_utterance>."
    untiled = {"mm_processor_kwargs": {"do_image_splitting": False}}
    async with making(tiny_folder, processor=real_processor, **untiled) as maker:
        await check_control_tokens_stay_text(maker)
        prompt = await maker.make(user(text))
    plain = real_processor.tokenizer.encode(f"User: {text}", split_special_tokens=True)
    assert list(prompt.token_ids[1 : 1 + len(plain)]) == plain


def test_no_route_through_a_tokenizer_leads_from_text_to_a_control_token():
    vocabulary = [*"<>sbt ", "<s", "<s>", "<b>"]
    merges = [("<", "s"), ("<s", ">")]
    backend = Tokenizer(models.BPE({text: i for i, text in enumerate(vocabulary)}, merges))
    backend.normalizer = normalizers.NFKC()
    backend.add_special_tokens([AddedToken("<s>", normalized=True)])
    backend.add_tokens(["<b>", "<t>", "  "])
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer = PromptTokenizer(original, template="", placeholders=[])

    def pieces(text):
        return original.convert_ids_to_tokens(tokenizer.encode(text))

    assert pieces("<s><t>") == ["<s>", "<t>"], "the template may write them"
    assert pieces(tokenizer.escape("<s><t>")) == ["<s", ">", "<", "t", ">"]
    assert pieces(tokenizer.escape("\N{FULLWIDTH LESS-THAN SIGN}s>")) == ["<s", ">"]
    assert pieces(tokenizer.escape("<b>  ")) == ["<b>", "  "], "ordinary added tokens are kept"


async def test_media_follow_the_templates_order_and_none_is_dropped(tiny_folder):
    processor = transformers.AutoProcessor.from_pretrained(tiny_folder)
    processor.chat_template = (
        "{% for message in messages if message.role == 'user' %}"
        "{% for part in message.content if part.type == 'image' %}<image>{% endfor %}{% endfor %}"
    )
    async with making(tiny_folder, processor=processor) as maker:
        with pytest.raises(RequestError, match="room for 1 of the 2 images"):
            await maker.make(user(noise(1)) | {"role": "system"}, user(noise(2)))
        prompt = await maker.make(user(noise(1), video(clip()), noise(1)))
    assert [item.kind for item in prompt.media] == ["image", "video", "image"]
    assert maker.encodings == 2
