"""Which frames of a video reach the model, and what it is told of their times."""

import base64
import re
from contextlib import suppress

import numpy as np
import pytest
import transformers

from limpet.engine.errors import RequestError
from limpet.engine.media.frames import limits
from limpet.engine.media.videos import Video

from .clips import animation, clip, clip_of, frame_list, greys, video
from .pictures import file_of, user
from .prompt_maker import making
from .tiny_model import VIDEO_FAMILIES

QWENS = [family for family in VIDEO_FAMILIES if family != "SmolVLM"]
BEFORE, BURST, AFTER = 20, 120, 220


@pytest.fixture
def watch(tiny_folders):
    """Gives the grey level of each frame that reaches the encoder, and the whole item."""

    async def watch(family, part, flag=None, processor=None, **asked):
        settings = {"max_model_len": 8192, "mm_processor_kwargs": flag or {}}
        async with making(tiny_folders(family), processor=processor, **settings) as maker:
            [item] = (await maker.make(user(part), **asked)).media
        if family == "SmolVLM":
            reds = item.tensors["pixel_values"][0, :, 0, 0, 0]
        else:  # By pair of frames, patch, channel, frame of the pair, and pixel.
            pairs = item.tensors["video_grid_thw"][0, 0]
            reds = item.tensors["pixel_values_videos"].view(pairs, -1, 3, 2, 16)[:, 0, 0, :, 0]
        own = maker.processor.video_processor
        return (255 * (reds.flatten() * own.image_std[0] + own.image_mean[0])).numpy(), item

    return watch


def screen_recording(container="mp4", codec="libx264"):
    """Ten seconds of one picture, one second at 60 frames a second, and ten of another picture."""
    pictures = greys([BEFORE, *[BURST] * 60, AFTER])
    return clip_of(pictures, 60, container, codec, ticks=[0, *range(600, 661)], end=1260)


def on_screen(seconds):
    return np.select([np.less(seconds, 10), np.less(seconds, 11)], [BEFORE, BURST], AFTER)


RECORDINGS = {
    "mp4": screen_recording,
    "mkv": lambda: screen_recording("matroska"),
    "webm": lambda: screen_recording("webm", "libvpx"),
    **{
        kind: lambda kind=kind: animation(
            greys([BEFORE, BURST, AFTER]), kind, [10_000, 1000, 10_000]
        )
        for kind in ("GIF", "WEBP", "PNG")
    },
}


@pytest.mark.parametrize("storage", RECORDINGS)
async def test_frames_are_picked_by_time_and_captioned_with_it(watch, storage):
    levels, item = await watch("SmolVLM", video(RECORDINGS[storage]()), num_frames=64)
    assert "0:00:21" in item.expansion
    seconds = [int(second) for second in re.findall(r"from 00:(\d\d)", item.expansion)]
    assert seconds == list(range(21))
    assert levels == pytest.approx(on_screen(seconds), abs=4)


async def test_qwen_is_told_the_true_times(watch):
    levels, item = await watch("Qwen2_5_VL", video(screen_recording()), max_frames=99)
    assert levels == pytest.approx(on_screen(np.arange(42) / 2), abs=4)
    assert item.tensors["second_per_grid_ts"].item() == pytest.approx(1)

    levels, item = await watch("Qwen3VL", video(screen_recording()), max_frames=99)
    seconds = np.linspace(0, 21, 42)
    assert levels == pytest.approx(on_screen(seconds), abs=4)
    captions = [float(time) for time in re.findall(r"<([\d.]+) seconds>", item.expansion)]
    assert captions == pytest.approx(seconds.reshape(-1, 2).mean(axis=1), abs=0.07)


async def test_with_sampling_off_each_frame_is_seen_once_at_its_own_time(watch):
    levels, item = await watch("SmolVLM", video(RECORDINGS["GIF"]()), do_sample_frames=False)
    assert levels == pytest.approx([BEFORE, BURST, AFTER], abs=4)
    assert re.findall(r"from 00:(\d\d)", item.expansion) == ["00", "10", "11"]


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_long_last_frame_lasts(container):
    opened = Video(clip_of(greys([0] * 8 + [200]), 4, container, "libx264", end=40))
    assert opened.frame_count / opened.fps == pytest.approx(10)


@pytest.mark.parametrize("kind", ["GIF", "WEBP"])
def test_frames_with_no_delay_play_as_in_a_browser(kind):
    assert Video(animation(greys([0, 99, 200]), kind, 0)).fps == pytest.approx(10)


def ramp(count, rate=4):
    """Frame `n` has the level `6 * n`."""
    return video(clip_of(greys(range(0, 6 * count, 6)), rate, "mp4", "libx264", qp="0"))


def numbers(levels):
    return (levels / 6).round().astype(int).tolist()


@pytest.mark.parametrize("family", QWENS)
@pytest.mark.parametrize(("count", "asked"), [(18, 16), (40, 16), (17, 14)])
async def test_num_frames_alone_gives_that_many(watch, family, count, asked):
    for source in ({"flag": {"num_frames": asked}}, {"num_frames": asked}):
        levels, _ = await watch(family, ramp(count), **source)
        assert len(levels) == len(set(numbers(levels))) == asked
        assert numbers(levels) == pytest.approx(np.linspace(0, count - 1, asked), abs=2)


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
async def test_num_frames_caps_what_a_rate_gives(watch, family):
    for cap, expected in [(4, 4), (16, 6)]:
        levels, _ = await watch(family, ramp(8), flag={"fps": 3}, num_frames=cap)
        assert len(set(numbers(levels))) == expected
        assert numbers(levels)[-1] >= 6, "they are spread over the whole clip"


async def test_num_frames_alone_caps_smolvlms_own_rate(watch):
    for cap, expected in [(6, 6), (16, 10)]:
        levels, _ = await watch("SmolVLM", ramp(40), num_frames=cap)
        assert len(levels) == expected


@pytest.mark.parametrize("family", QWENS)
async def test_bounds_on_frames_hold(watch, family):
    for options, expected in [
        ({"max_frames": 2}, 2),
        ({"fps": 0.1, "min_frames": 6}, 6),
        ({"flag": {"max_frames": 4}, "num_frames": 16}, 4),
    ]:
        assert len((await watch(family, ramp(40), **options))[0]) == expected, options


async def test_a_rate_beats_a_count_that_is_only_the_processors_default(watch, tiny_folders):
    processor = transformers.AutoProcessor.from_pretrained(tiny_folders("Qwen2VL"))
    processor.video_processor.fps, processor.video_processor.num_frames = None, 10
    for options, expected in [({}, 10), ({"fps": 0.6}, 6)]:
        assert len((await watch("Qwen2VL", ramp(40), None, processor, **options))[0]) == expected


@pytest.mark.parametrize("family", QWENS)
async def test_a_clip_with_too_few_frames_gives_all_that_it_has(watch, family):
    for count, expected in [(1, [0, 0]), (3, [0, 1, 2, 2]), (6, [0, 1, 2, 3, 4, 5])]:
        assert numbers((await watch(family, ramp(count), num_frames=16))[0]) == expected
    assert numbers((await watch(family, ramp(1)))[0]) == [0, 0]


ODD_OPTIONS = [
    {"fps": 1000},
    {"fps": 1e-9},
    {"num_frames": 1},
    {"num_frames": 10**9},
    {"fps": 1000, "num_frames": 10**9},
]
ODD_BOUNDS = [
    {"min_frames": 10**9},
    {"max_frames": 1},
    {"fps": 1e-9, "min_frames": 1},
    {"min_frames": 10**9, "max_frames": 10**9},
]


@pytest.mark.parametrize("family", ["SmolVLM", "Qwen2_5_VL", "Qwen3VL"])
async def test_odd_options_are_served_or_refused_for_their_size(watch, family):
    short = ramp(5)
    days_long = video(clip_of(greys([0, 50, 99]), 1, "matroska", "libx264", ticks=[0, 1, 10**6]))
    for options in ODD_OPTIONS + (ODD_BOUNDS if family in QWENS else []):
        assert 1 <= len((await watch(family, short, **options))[0]) <= 6, options
        is_bounded = family in QWENS and "fps" in options  # by the processor's `max_frames`
        if options.get("num_frames", options.get("max_frames")) == 10**9 and not is_bounded:
            with pytest.raises(RequestError, match="maximum context length"):
                await watch(family, days_long, **options)
        else:
            assert 1 <= len((await watch(family, days_long, **options))[0]) <= 8, options


def jpegs(count, size=(48, 32)):
    return [file_of(picture, "JPEG") for picture in greys(range(0, 6 * count, 6), size)]


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
async def test_a_list_of_frames_is_seen_whole_unless_options_thin_it(watch, family):
    eleven = frame_list(*jpegs(11))
    assert sorted(set(numbers((await watch(family, eleven))[0]))) == list(range(11))
    assert set(numbers((await watch(family, frame_list(*jpegs(1))))[0])) == {0}
    for options in ({"num_frames": 2}, {"fps": 0.37}):
        levels, _ = await watch(family, eleven, **options)
        assert len(levels) == options.get("num_frames", 4)


async def test_listed_frames_are_a_second_apart(watch):
    _, item = await watch("SmolVLM", frame_list(*jpegs(3)))
    assert re.findall(r"from 00:(\d\d)", item.expansion) == ["00", "01", "02"]
    _, item = await watch("Qwen2_5_VL", frame_list(*jpegs(4)))
    assert item.tensors["second_per_grid_ts"].item() == 2


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
async def test_media_io_kwargs_spread_frames_over_a_file_within_the_operators_limits(watch, family):
    async def seen(flag=None, **video_io):
        return numbers((await watch(family, ramp(20), flag, video_io=video_io))[0])

    assert await seen(num_frames=10) == [0, 2, 4, 6, 8, 10, 12, 14, 16, 19]
    assert await seen(fps=0.8) == await seen(fps=0.8, num_frames=10) == [0, 6, 12, 19]
    assert await seen(fps=4, num_frames=2) == [0, 19]
    assert await seen(num_frames=10**9) == list(range(20))
    assert await seen(num_frames=-1, fps=-1, backend="pyav") == await seen()
    for flag in ({"num_frames": 4}, {"fps": 0.8}):
        assert await seen(flag, num_frames=10**9) == await seen(flag, fps=1000) == [0, 6, 12, 19]


async def test_media_io_kwargs_say_when_listed_frames_were_taken(watch):
    async def seen(**video_io):
        levels, item = await watch("SmolVLM", frame_list(*jpegs(3)), video_io=video_io)
        return numbers(levels), re.findall(r"from 00:(\d\d)", item.expansion)

    assert await seen(num_frames=2, fps=0.2) == ([0, 1], ["00", "05"])
    taken = {"fps": 30, "frames_indices": [30, 90, 600], "total_num_frames": 900}
    assert await seen(**taken) == ([0, 1, 2], ["01", "03", "20"])
    assert len((await seen(fps=3, do_sample_frames=True))[0]) == 1
    for wrong in ({"frames_indices": [0]}, {"total_num_frames": 2}, {"fps": 1e-300}):
        with pytest.raises(RequestError, match=r"^messages\[0\].content"):
            await seen(**wrong)


@pytest.mark.parametrize("family", QWENS)
async def test_odd_media_io_kwargs_are_served_or_refused(watch, family):
    for part in (ramp(5), frame_list(*jpegs(2))):
        for odd in (
            {"fps": 5e-324},
            {"fps": 1000, "do_sample_frames": True},
            {"num_frames": 1, "duration": 0},
            {"frames_indices": [10**9, 0], "fps": 1000},
            {"total_num_frames": 10**9, "duration": 1e9},
        ):
            with suppress(RequestError):
                assert 1 <= len((await watch(family, part, video_io=odd))[0]) <= 6, odd


async def test_a_list_is_cached_by_all_its_frames_and_apart_from_a_file(tiny_folder):
    a, b, c = jpegs(3)
    async with making(tiny_folder) as maker:
        for files in [(a, b), (a, c), (b, a), (a, b, c), (a + b,), (a, b)]:
            await maker.make(user(frame_list(*files)))
        assert maker.encodings == 5
        with pytest.raises(RequestError, match="not a whole video"):
            await maker.make(user(video(a + b)))
        await maker.make(user(video(clip())))
        await maker.make(user(frame_list(clip())))
        assert maker.encodings == 6, "a wrong media type does not make a file a list"


async def test_a_bad_list_is_refused_before_it_is_decoded(tiny_folder, monkeypatch, subtests):
    a, b = jpegs(2)
    start = frame_list(a)["video_url"]["url"]
    monkeypatch.setattr(limits, "MAX_FRAME_PIXELS", 48 * 32)
    monkeypatch.setattr(limits, "MAX_SAMPLED_PIXELS", 3 * 48 * 32)
    monkeypatch.delattr(Video, "decode")
    cases = [
        (frame_list(a, b"not a picture"), "frame 2 of the list: .* not an image"),
        (frame_list(a, b, *jpegs(1, (16, 16))), "frame 3 .* 16x16, but the first is 48x32"),
        (frame_list(*jpegs(2, (64, 64))), "more than 1,536 pixels"),
        (frame_list(a, b, a, b), "4 frames sampled"),
        ({"video_url": start + "," * 10_000}, "more than 10,000 frames"),
        ({"video_url": start + ",a*b!"}, "not valid base64"),
        (
            {"video_url": f"{start},data:image/jpeg;base64,{base64.b64encode(b).decode()}"},
            "doubled",
        ),
    ]
    async with making(tiny_folder) as maker:
        for part, cause in cases:
            with subtests.test(cause), pytest.raises(RequestError, match=cause):
                await maker.make(user(part))
