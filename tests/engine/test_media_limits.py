"""Input that is wrong or too large is refused with its cause, before it costs anything."""

import pytest
from PIL import Image

from limpet.engine.errors import RequestError, StartupError

from .clips import clip, video
from .pictures import file_of, noise, user
from .prompt_maker import making
from .tiny_model import CONTEXT_LENGTH, FAMILIES, VIDEO_FAMILIES


def at_url(url):
    return user({"type": "image_url", "image_url": {"url": url}})


PART = "messages[0].content[0]"
BAD_IMAGE = (PART, "invalid_image")
TOO_LONG = ("messages", "context_length_exceeded")
CASES = [
    (user(b"%PDF-1.7"), BAD_IMAGE, "not an image"),
    (user(b""), BAD_IMAGE, "not an image"),
    (user(file_of(noise(1))[:-900]), BAD_IMAGE, "truncated"),
    (user(file_of(noise(1), "JPEG")[:-300]), BAD_IMAGE, "truncated"),
    (user(file_of(Image.new("1", (9000, 9000)))), BAD_IMAGE, "80,000,000 pixels"),
    (at_url("data:image/png;base64,a*b!"), BAD_IMAGE, "not valid base64"),
    (at_url("data:image/png;base64,é"), BAD_IMAGE, "not valid base64"),
    (at_url("cat.png"), BAD_IMAGE, "or a data URL"),
    (user(video(b"%PDF-1.7")), (PART, "invalid_video"), "not a whole video"),
    (user({"type": "image_url", "uuid": "cat"}), (PART, None), "`uuid` is not enough"),
    (user({"image_url": None, "uuid": "cat"}), (PART, None), "`uuid` is not enough"),
    (user({"type": "video_url", "video_url": {}, "uuid": "a"}), (PART, None), "`uuid` is not"),
    (user({"type": "image_url"}), (PART, None), "needs `image_url.url`"),
    (user({"type": "input_audio", "input_audio": {}}), (PART, None), "input_audio"),
    (user({"type": "text"}), (PART, None), "needs `text`"),
    (user(noise(1), "x" * CONTEXT_LENGTH), TOO_LONG, "maximum context length is 512"),
    (user("x" * 2_000_000), TOO_LONG, "characters"),
    (user(*map(noise, range(80))), TOO_LONG, "maximum context length"),
    (user(*[b"a"] * 129), ("messages[0].content[128]", "too_many_items"), "at most 128"),
    (user(*[video(b"a")] * 5), ("messages[0].content[4]", "too_many_items"), "at most 4"),
    ({"role": "tool", "content": "4"}, ("messages[0]", None), "vLLM"),
    ({"role": "assistant", "tool_calls": [{"id": "a"}]}, ("messages[0]", None), "vLLM"),
]


async def test_each_mistake_is_named_and_none_reaches_the_encoder(engine, subtests):
    with engine.encoder() as encoder:
        for message, place_and_code, cause in CASES:
            body = {"messages": [message]}
            async with engine.http.post("/v1/chat/completions", json=body) as response:
                with subtests.test(cause):
                    assert response.status == 400
                    error = (await response.json())["error"]
                    assert (error["param"], error["code"]) == place_and_code
                    assert cause in error["message"]
    assert encoder.calls == 0
    assert await engine.say(user(noise(1)))


async def test_the_operator_sets_how_many_items_a_request_may_hold(tiny_folder):
    async with making(tiny_folder, limit_mm_per_prompt={"image": 2, "video": 0}) as maker:
        await maker.make(user(noise(1)), user(noise(2)))
        with pytest.raises(RequestError, match=r"messages\[1\].content\[1\].* at most 2 image"):
            await maker.make(user(noise(1)), user(noise(2), noise(1)))
        with pytest.raises(RequestError, match="at most 0 video"):
            await maker.make(user(video(clip())))


async def test_a_model_without_video_says_so(tiny_folders):
    async with making(tiny_folders("Llava"), limit_mm_per_prompt={"video": 1}) as maker:
        with pytest.raises(RequestError, match="does not take video"):
            await maker.make(user(video(clip())))


@pytest.mark.parametrize("family", FAMILIES)
async def test_one_token_too_many_is_refused_before_any_encoding(tiny_folders, family):
    options = {
        "Idefics3": {"do_image_splitting": True},
        "Gemma3": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8},
    }.get(family, {})
    cached = noise(0)
    parts = [noise(1, (90, 20)), "Look", cached, noise(2, (30, 70)), noise(1, (90, 20))]
    message = user(*parts, *([video(clip())] if family in VIDEO_FAMILIES else []))
    settings = {"mm_processor_kwargs": options, "max_model_len": 4096}
    async with making(tiny_folders(family), **settings) as maker:
        length = len((await maker.make(message)).token_ids)
    async with making(tiny_folders(family), **settings | {"max_model_len": length}) as maker:
        await maker.make(user(cached))
        with pytest.raises(RequestError, match="maximum context length"):
            await maker.make(message)
        assert maker.encodings == 1
    async with making(tiny_folders(family), **settings | {"max_model_len": length + 1}) as maker:
        await maker.make(message, max_tokens=4096)
        with pytest.raises(RequestError, match="maximum context length"):
            await maker.make(user(*message["content"], "x"))


async def test_media_far_past_the_context_is_refused_by_its_headers(tiny_folders, monkeypatch):
    messages = [user(*(noise(seed) for seed in range(20))), user(*[video(clip(16))] * 4)]
    monkeypatch.delattr("limpet.engine.model.preprocessing.Preprocessor.prepare")
    async with making(tiny_folders("Qwen2VL"), max_model_len=120) as maker:
        for message in messages:
            with pytest.raises(RequestError, match="maximum context length"):
                await maker.make(message)


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("SmolVLM", {"max_pixels": 9}, "unknown option 'max_pixels'.* do_image_splitting"),
        ("SmolVLM", {"size": "large"}, "size"),
        ("SmolVLM", {"return_tensors": "np"}, "unknown option"),
        ("Llava", {"fps": 1}, "unknown option 'fps'"),
        ("Qwen2VL", {"max_pixels": "many"}, "max_pixels"),
        ("Qwen2VL", {"fps": "fast"}, "fps"),
        ("Qwen2VL", {"images_kwargs": {"fps": 1}}, "unknown option 'fps'"),
        ("Qwen2VL", {"videos_kwargs": 1}, "JSON object"),
    ],
)
async def test_bad_processor_options_stop_the_start(tiny_folders, family, options, cause):
    with pytest.raises(StartupError, match=f"--mm-processor-kwargs: .*{cause}"):
        async with making(tiny_folders(family), mm_processor_kwargs=options):
            pass


async def test_options_can_be_for_one_kind_alone(tiny_folders):
    size = {"shortest_edge": 256, "longest_edge": 256}
    options = {"videos_kwargs": {"size": size, "num_frames": 2}}
    async with making(tiny_folders("Qwen2VL"), mm_processor_kwargs=options) as maker:
        prompt = await maker.make(user(noise(1), video(clip(size=(32, 32)))))
    assert [item.expansion.count("_pad") for item in prompt.media] == [30, 4]
