"""Video gives the frames that a plain decoding would, however it is stored, or a clear refusal."""

import random
import struct
import wave
from io import BytesIO

import av
import numpy as np
import pytest
import transformers
from av.stream import Disposition
from PIL import Image

from limpet.engine.errors import MediaError, RequestError
from limpet.engine.media.frames import limits
from limpet.engine.media.videos import Video
from limpet.engine.settings import DEFAULT_MODEL

from .clips import animation, clip, every_frame, greys, plain_clip, video, with_box
from .pictures import noise, user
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
    "apng": {"container": "apng", "codec": "apng"},
    "avi with h264": {"container": "avi", **OPEN_GOP},
    "ogv": {"container": "ogg", "codec": "libvpx", "g": "8"},
    "vob": {"container": "vob", "codec": "mpeg2video", "bf": "2"},
    "mpg with h264": {"container": "mpeg", **OPEN_GOP},
    "flv": {"container": "flv"},
    "flv with spark": {"container": "flv", "codec": "flv"},
    "wmv": {"container": "asf", "codec": "wmv2"},
    "3gp": {"container": "3gp", "codec": "mpeg4"},
    "mxf": {"container": "mxf", "codec": "mpeg2video", "bf": "2", "rate": 25},
    "rm": {"container": "rm", "codec": "rv20"},
    "ivf": {"container": "ivf", "codec": "libvpx"},
    "y4m": {"container": "yuv4mpegpipe", "codec": "rawvideo"},
    "bare h264": {"container": "h264", **OPEN_GOP},
    "bare hevc": {"container": "hevc", "codec": "libx265", "x265-params": "log-level=none"},
    "bare mpeg-2": {"container": "mpeg2video", "codec": "mpeg2video", "bf": "2"},
}


@pytest.mark.parametrize("storage", STORAGE)
def test_any_sample_equals_those_frames_of_a_full_decoding(storage):
    settings = {"rate": 10, "size": (128, 64)} | STORAGE[storage]
    data = clip(40, **settings)
    frames, opened = every_frame(data), Video(data)
    assert (opened.frame_count, opened.fps) == (40, settings["rate"])
    choices = random.Random(0)
    samples = [sorted(choices.choices(range(40), k=count)) for count in (1, 1, 2, 3, 5, 8, 30)]
    for indices in [[0], [39], [7, 23], *samples]:
        assert np.array_equal(opened.decode(indices), frames[indices]), indices


@pytest.mark.parametrize(("container", "tag"), [("mp4", b"VideoHandler"), ("matroska", b"Lavf")])
def test_a_tag_that_is_not_utf_8_does_no_harm(container, tag):
    data = clip(container=container)
    assert tag in data
    in_latin_1 = data.replace(tag, b"\xe9" + tag[1:])
    assert np.array_equal(Video(in_latin_1).decode([0, 5]), every_frame(data)[[0, 5]])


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


def test_an_edit_list_may_reorder_and_repeat_parts():
    whole = clip(24, g="8", muxing={"movie_timescale": "1000"})
    # Each part has its length in milliseconds, and its start in the track, which lags two frames.
    parts = [(1000, 18), (1000, 5), (500, 6)]
    entries = b"".join(struct.pack(">III", ms, (at + 2) * 4096, 1 << 16) for ms, at in parts)
    edits = struct.pack(">I4sII", 16 + len(entries), b"elst", 0, len(parts)) + entries
    opened = Video(with_box(whole.replace(b"elst", b"free"), "moov trak edts", edits))
    expected = every_frame(whole)[[18, 19, 20, 21, 5, 6, 7, 8, 6, 7]]
    assert (opened.frame_count, opened.fps) == (10, 4)
    for indices in ([1], [5], [9], range(10)):
        assert np.array_equal(opened.decode(indices), expected[indices])


@pytest.mark.parametrize("storage", ["ts", "vob"])
@pytest.mark.parametrize("second_start", [0, 36_000])
def test_joined_recordings_play_one_after_the_other(storage, second_start):
    settings = {"rate": 10, "size": (128, 64), "g": "8", **STORAGE[storage]}
    first = clip(20, **settings)
    second = clip(30, ticks=range(second_start, second_start + 30), **settings)
    opened = Video(first + second)
    assert opened.frame_count / opened.fps == pytest.approx(5, abs=0.3)
    ends = opened.decode([0, opened.frame_count - 1])
    assert np.array_equal(ends, [every_frame(first)[0], every_frame(second)[-1]])


def test_a_new_setup_for_the_decoder_is_not_skipped():
    first = clip(16, container="flv", g="8", bf="0")
    second = clip(24, container="flv", g="8", bf="0", coder="vlc", ticks=range(16, 40))
    flv_header = 13
    [frame] = Video(first + second[flv_header:]).decode([39])
    assert np.array_equal(frame, every_frame(second)[-1])


def test_a_capture_that_starts_between_keyframes_starts_at_its_first_picture():
    whole = clip(40, rate=10, size=(128, 64), **STORAGE["ts"])
    with av.open(BytesIO(whole)) as file:
        cut = [packet.pos for packet in file.demux() if packet.size][3]
    opened = Video(whole[cut:])
    assert opened.frame_count == 32
    assert np.array_equal(opened.decode([0, 1, 31]), every_frame(whole)[[8, 9, 39]])


def test_a_packet_with_no_picture_leaves_the_last_one_on_screen():
    data = bytearray(clip(6, container="ivf", codec="libvpx"))
    frames = every_frame(data)
    with av.open(BytesIO(data)) as file:
        data[data.index(bytes(list(file.demux())[3]))] &= ~0x10  # VP8's `show_frame`
    assert np.array_equal(Video(bytes(data)).decode(range(6)), frames[[0, 1, 2, 2, 4, 5]])


@pytest.mark.parametrize(
    ("kind", "options"), [("WEBP", {"lossless": True}), ("PNG", {}), ("GIF", {})]
)
def test_an_animations_frames_are_drawn_over_each_other(kind, options):
    pictures = [Image.new("RGB", (48, 32), "blue")]
    for step in range(7):
        pictures.append(pictures[-1].copy())
        pictures[-1].paste("red", (6 * step, 4, 6 * step + 4, 8))
    opened = Video(animation(pictures, kind, 250, **options))
    assert (opened.frame_count, opened.fps) == (8, 4)
    expected = np.stack(pictures).transpose(0, 3, 1, 2)
    assert np.array_equal(opened.decode([2, 7]), expected[[2, 7]])


def test_an_animated_avif_is_not_taken_for_its_still():
    opened = Video(animation(greys([0, 100, 200]), "AVIF", 500))
    assert opened.decode(range(3)).mean(axis=(1, 2, 3)) == pytest.approx([0, 100, 200], abs=3)


def with_cover(frames):
    """An MP4 with sound, a large cover, and a small video of that many frames."""
    buffer = BytesIO()
    with av.open(buffer, "w", format="mp4") as file:
        cover = file.add_stream("png", width=320, height=320, pix_fmt="rgb24")
        cover.disposition = Disposition.attached_pic
        sound = file.add_stream("aac", rate=8000, layout="mono")
        track = file.add_stream("mpeg4", rate=4, width=48, height=32) if frames else None
        file.mux(cover.encode(av.VideoFrame.from_image(noise(1, (320, 320)))) + cover.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        file.mux(sound.encode(silence) + sound.encode())
        for tick, level in frames.items():
            frame = av.VideoFrame.from_image(*greys([level]))
            frame.pts = tick
            file.mux(track.encode(frame))
    return buffer.getvalue()


def test_cover_art_is_not_the_video():
    opened = Video(with_cover({0: 90}))
    assert (opened.width, opened.height, opened.frame_count) == (48, 32, 1)
    with pytest.raises(MediaError, match="no video track"):
        Video(with_cover({}))


def test_a_picture_that_starts_after_the_sound_keeps_its_time():
    opened = Video(with_cover({12: 50, 16: 200}))
    frames = opened.decode([round(second * opened.fps) for second in (0, 3.9, 4)])
    assert frames.mean(axis=(1, 2, 3)) == pytest.approx([50, 50, 200], abs=3)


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
        (b"ffconcat version 1.0\nfile private.ts\n", "not a whole video"),
        (animation(greys([0, 99]), "WEBP", 100)[:-5], "truncated"),
        (clip(2, container="matroska", ticks=[0, 10**9]), "timestamps are damaged"),
        (clip(4, size=(600, 2)), "aspect ratio"),
    ]
    async with making(tiny_folders("Qwen2VL")) as maker:
        for data, cause in cases:
            with subtests.test(cause):
                with pytest.raises(RequestError, match=cause) as refusal:
                    await maker.make(user("Look", video(data)))
                assert refusal.value.code == "invalid_video"
                assert refusal.value.param == "messages[0].content[1]"


@pytest.mark.parametrize(
    "storage",
    ["mp4 in fragments", "webm", "ts", "avi", "gif", "apng", "ogv", "vob", "flv", "wmv", "webp"],
)
def test_a_mangled_file_gives_frames_or_a_refusal(storage):
    webp = animation([noise(seed) for seed in range(4)], "WEBP", 100)
    data = webp if storage == "webp" else clip(**STORAGE[storage])
    choices, refusals = random.Random(0), 0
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
    monkeypatch.setattr(limits, limit, size)
    async with making(tiny_folder, mm_cache_gb=0) as maker:
        await maker.make(message)
        monkeypatch.setattr(limits, limit, size - 1)
        monkeypatch.delattr(Video, "decode")
        with pytest.raises(RequestError, match=f"more than {size - 1:,} "):
            await maker.make(message)


@pytest.mark.parametrize(
    ("limit", "size"),
    [("MAX_FRAMES", 3), ("MAX_FRAME_PIXELS", 48 * 32), ("MAX_DECODED_PIXELS", 3 * 48 * 32)],
)
def test_a_webp_is_held_to_the_limits_by_its_headers(monkeypatch, limit, size):
    data = animation(greys([0, 99, 200]), "WEBP", 100)
    monkeypatch.delattr(Image, "open")
    monkeypatch.setattr(limits, limit, size)
    Video(data).check_sample([2])
    monkeypatch.setattr(limits, limit, size - 1)
    with pytest.raises(MediaError, match=f"more than {size - 1:,} "):
        Video(data).check_sample([2])


def test_frames_that_no_header_announces_are_held_to_the_limit():
    data = clip(3, size=(304, 304), **STORAGE["flv with spark"])
    start = data.index(b"\0\0\x84")  # The first picture. Its size is 33 bits in.
    bits = f"{int.from_bytes(data[start : start + 9]):072b}"
    header = int(bits[:33] + f"{16_000:016b}" * 2 + bits[65:], 2).to_bytes(9)
    with pytest.raises(MediaError, match="more than 35,389,440 pixels"):
        Video(data[:start] + header + data[start + 9 :])


async def test_the_default_model_sees_a_clip(start):
    engine = await start(model=DEFAULT_MODEL)
    message = user(video(plain_clip(*["red"] * 8, rate=4)), "What color is this video?")
    reply = await engine.chat(message, max_tokens=10)
    assert "red" in reply.choices[0].message.content.lower()
    assert 2 * 64 < reply.usage.prompt_tokens < 3 * 64 + 40, "two seconds make two frames"
