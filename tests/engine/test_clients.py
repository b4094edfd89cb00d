"""What real clients send, and what a model's own files ask for."""

import json
import shutil

import openai
import pytest

from limpet.engine.errors import RequestError

from .clips import clip, video
from .pictures import data_url, file_of, noise, user
from .prompt_maker import making
from .tiny_model import CONTEXT_LENGTH, FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore:Passing `min_pixels`")


@pytest.mark.parametrize("max_tokens", [CONTEXT_LENGTH, 10**12])
async def test_an_answer_may_ask_for_more_than_fits_and_ends_with_the_context(engine, max_tokens):
    reply = await engine.chat(user(noise(1), "x" * 450), max_tokens=max_tokens)
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.total_tokens == CONTEXT_LENGTH


@pytest.mark.parametrize("family", FAMILIES)
async def test_an_assistants_turn_may_be_empty(tiny_folders, family):
    async with making(tiny_folders(family)) as maker:
        prompts = [
            await maker.make(user("Hi"), {"role": "assistant"} | content, user("Well?"))
            for content in ({"content": ""}, {"content": None}, {"content": []}, {})
        ]
    assert len({prompt.token_ids for prompt in prompts}) == 1


@pytest.mark.parametrize("second", ["data:image/png;base64,", " DATA:image/jpeg;base64,"])
async def test_a_doubled_prefix_is_named(engine, second):
    url = data_url(file_of(noise(1))).replace(",", "," + second)
    with pytest.raises(openai.BadRequestError, match="prefix is doubled"):
        await engine.chat(user({"type": "image_url", "image_url": {"url": url}}))


@pytest.fixture
def with_generation_config(start, tiny_folder, tmp_path):
    def serve(**values):
        file = shutil.copytree(tiny_folder, tmp_path / "model") / "generation_config.json"
        file.write_text(json.dumps(values))
        return start(model=str(file.parent))

    return serve


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 0.2},
        {"top_k": 2},
        {"top_p": 0.05},
        {"min_p": 0.9},
        {"repetition_penalty": 9.0},
        {"frequency_penalty": -2.0},
        {"presence_penalty": -2.0},
    ],
    ids=min,
)
async def test_the_models_sampling_defaults_hold_unless_a_request_has_its_own(
    with_generation_config, engine, values
):
    async def say(engine, **options):
        body = {"temperature": None} | options
        return await engine.say(user("Hi"), seed=1, max_tokens=60, extra_body=body)

    tuned, plain = await with_generation_config(**values), await say(engine)
    assert await say(tuned) == await say(engine, **values) != plain
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert await say(tuned, **neutral, frequency_penalty=0, presence_penalty=0) == plain


async def test_the_models_length_is_a_default_and_no_limit(with_generation_config):
    engine = await with_generation_config(max_new_tokens=3)
    asked = [
        {"max_tokens": None},
        {"max_tokens": 5},
        {"max_tokens": None, "max_completion_tokens": 7},
    ]
    replies = [await engine.chat(user("Hi"), **each) for each in asked]
    assert [reply.usage.completion_tokens for reply in replies] == [3, 5, 7]


async def test_a_default_out_of_range_is_left_out(with_generation_config, caplog):
    engine = await with_generation_config(top_p=7.0)
    assert "Ignoring top_p" in caplog.text
    assert await engine.say(user("Hi"), temperature=1)


PAGE = noise(1, (90, 60))


async def test_lmms_evals_frame_count_is_honoured_and_is_part_of_a_videos_key(start, tiny_folders):
    async def tokens(part, **kinds):
        reply = await engine.chat(user(part, "What?"), extra_body={"media_io_kwargs": kinds})
        return reply.usage.prompt_tokens

    engine = await start(model=str(tiny_folders("Qwen2_5_VL")))
    film = video(clip(16))
    counts = [await tokens(film, video={"num_frames": count}) for count in (2, 10, 2)]
    assert counts[0] == counts[2] < counts[1]
    assert await engine.metric("mm_cache_hits_total") == 1
    assert await tokens(PAGE) == await tokens(PAGE, video={"num_frames": 2}, image={})
    assert await engine.metric("mm_cache_hits_total") == 2

    for kind, name, value in [
        ("video", "num_frames", "ten"),
        ("video", "fps", 1001),
        ("video", "video_backend", "molmo2"),
        ("image", "rgba_background_color", [0, 0, 0]),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            await tokens(film, **{kind: {name: value}})
        assert refusal.value.param == f"media_io_kwargs.{kind}.{name}"


CHANGES = [
    ("SmolVLM", PAGE, {"do_image_splitting": True}),
    ("Idefics3", PAGE, {"do_image_splitting": True, "size": {"longest_edge": 96}}),
    ("Gemma3", noise(1, (900, 300)), {"do_pan_and_scan": True}),
    ("Qwen2VL", PAGE, {"max_pixels": 1024}),
    ("Qwen3VL", PAGE, {"images_kwargs": {"min_pixels": 256, "max_pixels": 1024}}),
    ("Qwen2_5_VL", video(clip(16)), {"num_frames": 2}),
    ("SmolVLM", video(clip(16)), {"fps": 0.5}),
]


@pytest.mark.parametrize(("family", "part", "options"), CHANGES, ids=[c[0] for c in CHANGES])
async def test_a_requests_options_do_what_the_flag_does_for_it_alone(
    start, tiny_folders, family, part, options
):
    async def ask(engine, **options):
        reply = await engine.chat(user(part, "What?"), extra_body={"mm_processor_kwargs": options})
        return reply.usage.prompt_tokens, reply.choices[0].message.content

    model = str(tiny_folders(family))
    engine, flagged = (
        await start(model=model),
        await start(model=model, mm_processor_kwargs=options),
    )
    usual, changed = await ask(engine), await ask(flagged)
    assert usual[0] != changed[0]
    assert await ask(engine, **options) == changed
    assert await engine.metric("mm_cache_hits_total") == 0
    assert await ask(engine, **options) == changed
    assert await engine.metric("mm_cache_hits_total") == 1
    await engine.http.post("/reset_encoder_cache")
    assert await ask(engine) == usual


async def test_options_that_change_nothing_share_the_cache(tiny_folder):
    async with making(tiny_folder) as maker:
        own = maker.processor.image_processor
        await maker.make(user(PAGE))
        same = {"size": dict(own.size), "max_image_size": own.max_image_size, "fps": 2}
        await maker.make(user(PAGE), **same, do_image_splitting=False, do_resize=None)
    assert maker.encodings == 1


async def test_a_request_may_go_below_the_operators_size(tiny_folders):
    async with making(tiny_folders("Qwen2VL"), mm_processor_kwargs={"max_pixels": 2048}) as maker:
        asked = [{}, {"max_pixels": 1024}, {"size": {"longest_edge": 1024}}]
        usual, *lower = [len((await maker.make(user(PAGE), **each)).token_ids) for each in asked]
    assert usual > lower[0] == lower[1]


@pytest.mark.parametrize(
    ("family", "operators", "asked", "cause"),
    [
        ("SmolVLM", {}, {"do_image_spliting": True}, "unknown option"),
        ("SmolVLM", {}, {"return_tensors": "np"}, "unknown option"),
        ("SmolVLM", {}, {"do_image_splitting": "yes"}, "do_image_splitting: .* boolean"),
        ("SmolVLM", {}, {"size": 5}, "size: .* dictionary"),
        ("SmolVLM", {}, {"size": {"height": 9}}, "size has only longest_edge"),
        ("SmolVLM", {}, {"max_image_size": {"longest_edge": 9}}, "only the operator"),
        ("SmolVLM", {"do_image_splitting": False}, {"do_image_splitting": True}, "is off"),
        ("SmolVLM", {}, {"videos_kwargs": {"size": {"longest_edge": 4096}}}, "size of videos"),
        ("Qwen2VL", {}, {"min_pixels": 10**8}, "size of (images|videos) is at most"),
        ("Qwen2VL", {}, {"max_pixels": 0}, "max_pixels: .* 1"),
        ("Qwen2VL", {}, {"patch_size": 1}, "only the operator"),
        ("Qwen2VL", {}, {"fps": float("inf")}, "fps: .* finite"),
        ("Qwen2VL", {"max_pixels": 2048}, {"size": {"longest_edge": 2049}}, "at most 2048"),
        ("Qwen2VL", {"fps": 1}, {"fps": 2}, "fps is at most 1"),
        ("Qwen2VL", {"fps": 1}, {"do_sample_frames": False}, "fps is at most 1"),
    ],
)
async def test_options_past_the_engines_limits_are_refused(
    tiny_folders, family, operators, asked, cause
):
    async with making(tiny_folders(family), mm_processor_kwargs=operators) as maker:
        with pytest.raises(RequestError, match=f"^mm_processor_kwargs: .*{cause}"):
            await maker.make(user(PAGE, video(clip())), **asked)
    assert maker.encodings == 0
