"""A field of a message or a part is honoured, has no bearing on the answer, or is refused."""

import openai
import pytest

from limpet.engine.errors import RequestError
from limpet.engine.model import loading

from .clips import clip, video
from .pictures import noise, user
from .prompt_maker import making

pytestmark = pytest.mark.filterwarnings("ignore:Passing `min_pixels`")

PAGE = user(noise(1, (90, 60)))["content"][0]
WIDE = user(noise(1, (900, 300)))["content"][0]
CLIP = video(clip(16))
TEXT = {"type": "text", "text": "What?"}
TILING = {"do_image_splitting": True}
NO_TILING = {"do_image_splitting": False}


def inside(part, **fields):
    return part | {part["type"]: part[part["type"]] | fields}


async def seen(maker, part, **request):
    """The item's cache key, and the text that stands for it, which shows its size."""
    [item] = (await maker.make(user(part), **request)).media
    return item.key, item.expansion


@pytest.mark.parametrize(
    ("family", "part", "fields", "meaning"),
    [
        ("Qwen2VL", PAGE, {"max_pixels": 1024}, None),
        ("Qwen3VL", PAGE, {"min_pixels": 8192, "max_pixels": 16384}, None),
        ("Qwen2_5_VL", CLIP, {"max_pixels": 256, "fps": 1.0}, None),
        ("Qwen2VL", CLIP, {"nframes": 2}, {"num_frames": 2}),
        ("Qwen3VL", CLIP, {"max_frames": 4}, None),
        ("SmolVLM", CLIP, {"fps": 0.5}, None),
        ("SmolVLM", PAGE, {"detail": "high"}, TILING),
        ("Idefics3", PAGE, {"detail": "original"}, TILING),
        ("Gemma3", WIDE, {"detail": "high"}, {"do_pan_and_scan": True}),
    ],
)
async def test_a_parts_option_does_what_the_requests_does(
    tiny_folders, family, part, fields, meaning
):
    async with making(tiny_folders(family)) as maker:
        usual, changed = await seen(maker, part), await seen(maker, part, **meaning or fields)
        assert usual[1] != changed[1]
        assert await seen(maker, part | fields) == changed
        assert await seen(maker, inside(part, **fields)) == changed


async def test_one_file_can_be_seen_in_two_ways_in_one_request(engine):
    async def tokens(*parts):
        return (await engine.chat(user(*parts), max_tokens=1)).usage.prompt_tokens

    high = inside(PAGE, detail="high")
    both = await tokens(PAGE, high)
    assert await engine.metric("mm_cache_items") == 2
    assert await tokens(PAGE, PAGE) < both < await tokens(high, high)


async def test_a_part_is_laid_over_the_request(tiny_folders):
    async with making(tiny_folders("Qwen2VL")) as maker:
        part = PAGE | {"size": {"longest_edge": 1024}}
        expected = await seen(maker, PAGE, min_pixels=512, max_pixels=1024)
        assert await seen(maker, part, min_pixels=512, max_pixels=2048) == expected


@pytest.mark.parametrize(
    ("flag", "asked", "fields", "is_tiled"),
    [
        (NO_TILING, {}, {"detail": "high"}, False),
        ({"images_kwargs": NO_TILING}, {}, {"detail": "high"}, False),
        (TILING, {}, {"detail": "auto"}, True),
        (TILING, {}, {"detail": "low"}, False),
        ({}, TILING, {"detail": "low"}, False),
        ({}, NO_TILING, {"detail": "high"}, True),
        ({}, {}, {"detail": "high"} | NO_TILING, False),
    ],
)
async def test_who_decides_on_tiling(tiny_folder, flag, asked, fields, is_tiled):
    async with making(tiny_folder, mm_processor_kwargs=flag) as maker:
        _, text = await seen(maker, inside(PAGE, **fields), **asked)
    assert ("<row_1_col_1>" in text) == is_tiled


async def test_the_default_of_a_cpu_is_not_the_operators_flag(start, tiny_folder, monkeypatch):
    monkeypatch.setattr(loading, "DEFAULT_MODEL", str(tiny_folder))
    engine = await start()
    assert engine.model.processor_kwargs == NO_TILING
    usual, high = [await engine.chat(user(inside(PAGE, detail=each))) for each in ("auto", "high")]
    assert usual.usage.prompt_tokens < high.usage.prompt_tokens


@pytest.mark.parametrize(("most", "low"), [(2**20, 512 * 512), (2048, 2048)])
async def test_low_detail_caps_the_pixels_of_a_model_with_no_tiles(tiny_folders, most, low):
    flag = {"images_kwargs": {"max_pixels": most, "patch_size": 16}}
    async with making(tiny_folders("Qwen2VL"), mm_processor_kwargs=flag) as maker:
        expected = await seen(maker, WIDE, max_pixels=low)
        assert await seen(maker, inside(WIDE, detail="low")) == expected


@pytest.mark.parametrize(
    ("family", "part", "detail"),
    [
        ("Llava", PAGE, "low"),
        ("Llava", PAGE, "high"),
        ("Gemma3", PAGE, "low"),
        ("Qwen2VL", PAGE, "high"),
        ("SmolVLM", CLIP, "high"),
    ],
)
async def test_a_detail_that_changes_nothing_shares_the_cache(tiny_folders, family, part, detail):
    async with making(tiny_folders(family)) as maker:
        assert await seen(maker, inside(part, detail=detail)) == await seen(maker, part)


@pytest.mark.parametrize(
    ("family", "flag", "part", "field", "cause"),
    [
        ("Qwen2VL", {}, PAGE | {"resized_height": 56}, "resized_height", "take only .*max_pixels"),
        ("Qwen2VL", {}, CLIP | {"video_start": 1}, "video_start", "take only"),
        ("Qwen2VL", {}, PAGE | {"fps": 1}, "fps", "take only"),
        ("Qwen2VL", {}, PAGE | {"patch_size": 1}, "patch_size", "take only"),
        ("Qwen2VL", {}, PAGE | {"modalities": "video"}, "modalities", "take only"),
        ("Qwen3VL", {}, CLIP | {"max_pixels": 256}, "max_pixels", "take only"),
        ("SmolVLM", {}, PAGE | {"max_pixels": 256}, "max_pixels", "take only"),
        ("Llava", {}, inside(PAGE, max_dynamic_patch=4), "image_url.max_dynamic_patch", "only"),
        ("SmolVLM", {}, inside(PAGE, detail=["high"]), "image_url.detail", "must be auto"),
        ("SmolVLM", {}, inside(CLIP, detail="low"), "video_url.detail", "no low detail"),
        ("SmolVLM", {}, inside(CLIP, fps=1) | {"fps": 2}, "video_url.fps", "twice"),
        ("SmolVLM", {}, CLIP | {"nframes": "2"}, "nframes", "integer"),
        ("SmolVLM", NO_TILING, PAGE | TILING, "do_image_splitting", "is off"),
        ("Qwen2VL", {}, PAGE | {"min_pixels": 10**8}, "min_pixels", "at most"),
        ("Qwen2VL", {"max_pixels": 2048}, PAGE | {"max_pixels": 2049}, "max_pixels", "most 2048"),
        ("Qwen2VL", {"num_frames": 4}, CLIP | {"nframes": 6}, "nframes", "at most 4"),
        ("SmolVLM", {}, PAGE | {"text": "What?"}, "text", "separate parts"),
        ("SmolVLM", {}, PAGE | TEXT, "image_url", "separate parts"),
        ("SmolVLM", {}, PAGE | CLIP, "image_url", "separate parts"),
        ("SmolVLM", {}, TEXT | {"fps": 1}, "fps", "does not support"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(
    tiny_folders, family, flag, part, field, cause
):
    async with making(tiny_folders(family), mm_processor_kwargs=flag) as maker:
        with pytest.raises(RequestError, match=cause) as refused:
            await maker.make(user("Hi", part))
    assert refused.value.param == f"messages[0].content[1].{field}"


async def test_a_messages_own_fields_are_refused_by_name(engine):
    for name, value in {"prefix": True, "images": ["abc"], "audio": {"id": "a"}}.items():
        with pytest.raises(openai.BadRequestError) as refused:
            await engine.chat(user("Hi"), {"role": "assistant", "content": "A", name: value})
        assert refused.value.param == f"messages[1].{name}"
        assert refused.value.code == "unsupported_parameter"


async def test_fields_with_no_bearing_change_nothing(engine):
    first = await engine.chat(user(PAGE, TEXT))
    reply = first.choices[0].message
    expected = await engine.say(user(PAGE, TEXT), {"role": "assistant", "content": reply.content})

    hint = {"cache_control": {"type": "ephemeral"}, "prompt_cache_breakpoint": {"mode": "explicit"}}
    image = inside(PAGE, format="image/png", detail="", max_dynamic_patch=None)
    image |= hint | {"uuid": "a", "text": "", "modalities": "image"}
    asking = user(image, TEXT | hint | {"image_url": {"url": ""}}) | {"name": "ann"}
    echoed = reply.model_dump() | {"reasoning_content": "Hm.", "prefix": False, "tools": []}
    assert await engine.say(asking, echoed) == expected
    assert await engine.metric("mm_cache_items") == 1
