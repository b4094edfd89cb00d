"""Video gives the frames that a plain decoding would, however it is stored, or a clear refusal."""

import random
import wave
from io import BytesIO

import av
import numpy as np
import pytest
import transformers

from limpet.engine.errors import MediaError, RequestError
from limpet.engine.media import videos
from limpet.engine.media.videos import Video
from limpet.engine.settings import DEFAULT_MODEL

from .clips import clip, plain_clip, video
from .pictures import user
from .prompt_maker import making

OPEN_GOP = {"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
STORAGE = {
    "mp4": {"g": "8"},
    "mp4 with open groups": OPEN_GOP,
    "mp4 with a sweeping refresh": {"x264-params": "keyint=8:intra-refresh=1"},
    "mp4 in fragments": {"g": "8", "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc": {"codec": "libx265", "x265-params": "keyint=8:log-level=none", "container": "mov"},
    "webm": {"container": "webm", "codec": "libvpx-vp9", "g": "8"},
    "mkv": {"container": "matroska", **OPEN_GOP},
    "ts": {"container": "mpegts", **OPEN_GOP},
    "avi": {"container": "avi", "codec": "mpeg4", "bf": "2"},
    "gif": {"container": "gif", "codec": "gif"},
}


def every_frame(data):
    with av.open(BytesIO(data)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    return np.stack(frames).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("storage", STORAGE)
def test_any_sample_equals_those_frames_of_a_full_decoding(storage):
    data = clip(40, rate=10, size=(128, 64), **STORAGE[storage])
    frames, opened = every_frame(data), Video(data)
    assert (opened.frame_count, opened.fps) == (40, 10)
    choices = random.Random(0)
    samples = [sorted(choices.choices(range(40), k=count)) for count in (1, 1, 2, 3, 5, 8, 30)]
    for indices in [[0], [39], [7, 23], *samples]:
        assert np.array_equal(opened.decode(indices), frames[indices]), indices


def test_frames_that_no_sample_needs_are_not_decoded():
    data = clip(24, **{"x264-params": "keyint=8:scenecut=0"})
    with av.open(BytesIO(data)) as file:
        middle = [packet for packet in file.demux() if packet.size][8]
        damaged = data.replace(bytes(middle), b"\xff" * middle.size)
    assert np.array_equal(Video(damaged).decode([3, 20]), every_frame(data)[[3, 20]])
    with pytest.raises(MediaError, match="damaged"):
        Video(damaged).decode([8])


def test_frames_that_an_editor_trimmed_away_do_not_count():
    data = clip(20, ticks=range(-5, 15), g="8")
    opened = Video(data)
    assert opened.frame_count == 15
    assert np.array_equal(opened.decode([0, 9, 14]), every_frame(data)[[0, 9, 14]])


def test_a_recording_with_a_false_rate_is_timed_by_its_frames():
    ticks = [0, 90, 210, 300, 400]
    data = clip(5, rate=1000, ticks=ticks, container="webm", codec="libvpx-vp9")
    assert Video(data).fps == 10


def test_a_phones_video_is_turned_upright():
    stored = every_frame(clip())
    for turns in (1, 2, -1):
        upright = Video(clip(rotation=90 * turns)).decode(range(12))
        assert np.array_equal(upright, np.rot90(stored, turns, axes=(2, 3)))


async def test_a_video_is_cached_like_an_image(engine, monkeypatch):
    part = video(clip())
    first = await engine.say(user(part, "What happens?"))
    assert first != await engine.say(user(video(clip(13)), "What happens?"))
    monkeypatch.delattr("av.open")
    assert await engine.say(user({"video_url": part["video_url"]["url"]}, "What happens?")) == first
    assert await engine.metric("mm_cache_hits_total") == 1


async def test_a_processor_with_no_rate_takes_two_frames_a_second(tiny_folders):
    folder = tiny_folders("Qwen2_5_VL")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.video_processor.fps, processor.video_processor.do_sample_frames = None, False
    for options, frames in [({}, 6), ({"fps": 3}, 8), ({"do_sample_frames": False}, 12)]:
        async with making(folder, processor=processor, mm_processor_kwargs=options) as maker:
            [item] = (await maker.make(user(video(clip(12, rate=4))))).media
        assert item.tensors["video_grid_thw"][0, 0] == frames / 2


def sound():
    buffer = BytesIO()
    with wave.open(buffer, "w") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    return buffer.getvalue()


async def test_a_bad_video_is_refused_with_its_cause(tiny_folders, tmp_path, subtests):
    (tmp_path / "private.ts").write_bytes(clip(container="mpegts"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{tmp_path}/private.ts\n"
    fragments = clip(muxing={"movflags": "frag_keyframe+empty_moov+skip_trailer"})
    cases = [
        (b"", "not a whole video"),
        (b"%PDF-1.7", "not a whole video"),
        (sound(), "not a whole video"),
        (f"{playlist}#EXT-X-ENDLIST\n".encode(), "not a whole video"),
        (clip()[:1000], "not a whole video"),
        (fragments[:-5], "truncated"),
        (clip(1), "cannot take this 1-frame video"),
        (clip(4, size=(600, 2)), "aspect ratio"),
    ]
    async with making(tiny_folders("Qwen2VL")) as maker:
        for data, cause in cases:
            with subtests.test(cause):
                with pytest.raises(RequestError, match=cause) as refusal:
                    await maker.make(user("Look", video(data)))
                assert refusal.value.code == "invalid_video"
                assert refusal.value.param == "messages[0].content[1]"


@pytest.mark.parametrize("storage", ["mp4 in fragments", "webm", "ts", "avi", "gif"])
def test_a_mangled_file_gives_frames_or_a_refusal(storage):
    data, choices, refusals = clip(**STORAGE[storage]), random.Random(0), 0
    for _ in range(40):
        mangled = bytearray(data[: choices.choice([None, choices.randrange(20, len(data))])])
        for _ in range(8):
            mangled[choices.randrange(len(mangled))] = choices.randrange(256)
        try:
            opened = Video(bytes(mangled))
            indices = [0, opened.frame_count - 1]
            assert len(opened.decode(indices)) == 2
        except MediaError:
            refusals += 1
    assert refusals


@pytest.mark.parametrize(
    ("limit", "size"),
    [
        ("MAX_FRAMES", 12),
        ("MAX_FRAME_PIXELS", 48 * 32),
        ("MAX_SAMPLED_PIXELS", 3 * 48 * 32),
        ("MAX_DECODED_PIXELS", 12 * 48 * 32),
    ],
)
async def test_each_limit_refuses_before_decoding(tiny_folder, monkeypatch, limit, size):
    message = user(video(clip(bf="0")))
    monkeypatch.setattr(videos, limit, size)
    async with making(tiny_folder, mm_cache_gb=0) as maker:
        await maker.make(message)
        monkeypatch.setattr(videos, limit, size - 1)
        monkeypatch.delattr(Video, "decode")
        with pytest.raises(RequestError, match=f"more than {size - 1:,} "):
            await maker.make(message)


async def test_the_default_model_sees_a_clip(start):
    engine = await start(model=DEFAULT_MODEL)
    message = user(video(plain_clip(*["red"] * 8, rate=4)), "What color is this video?")
    reply = await engine.chat(message, max_tokens=10)
    assert "red" in reply.choices[0].message.content.lower()
    assert 2 * 64 < reply.usage.prompt_tokens < 3 * 64 + 40, "two seconds make two frames"
