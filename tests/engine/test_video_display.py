"""A video's frames have the shape and the colours that a player gives them."""

import struct
from fractions import Fraction
from io import BytesIO

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from limpet.engine.errors import MediaError, RequestError
from limpet.engine.media.videos import Video

from .clips import animation, clip, clip_of, every_frame, greys, video, with_box
from .pictures import file_of, user
from .prompt_maker import making

BT709, UNSTATED, BT601, YCGCO, BT2020 = 1, 2, 6, 8, 9
PQ, HLG = 16, 18
LIMITED, FULL = 1, 2
LUMA_WEIGHTS = {BT709: (0.2126, 0.0722), BT601: (0.299, 0.114), BT2020: (0.2627, 0.0593)}
SAMPLE_ENTRY = "moov trak mdia minf stbl stsd avc1"


def first_frame(data):
    return Video(data).decode([0])[0].transpose(1, 2, 0).astype(int)


def turned(degrees, hflip=False, vflip=False, **track):
    return {"set_display_rotation": (degrees, hflip, vflip), **track}


def cropped(mp4, width, height, right=0, down=0):
    """The clean aperture has that size, and its centre is moved by that much."""
    aperture = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, right, 1, down, 1)
    return with_box(mp4, SAMPLE_ENTRY, aperture)


def as_matroska(data):
    buffer = BytesIO()
    with av.open(BytesIO(data)) as source, av.open(buffer, "w", format="matroska") as file:
        track = file.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in source.demux():
            if packet.size:
                packet.stream = track
                file.mux(packet)
    return buffer.getvalue()


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("turns", [0, 1, 2, -1])
def test_each_turn_and_flip_is_applied(container, turns):
    upright = np.rot90(every_frame(clip(3)), turns, axes=(2, 3))
    for flips, axes in [((False, False), ()), ((True, False), 3), ((False, True), 2)]:
        opened = Video(clip(3, container=container, track=turned(90 * turns, *flips)))
        assert (opened.height, opened.width) == upright.shape[2:]
        assert np.array_equal(opened.decode(range(3)), np.flip(upright, axes)), flips


def test_a_slanted_picture_is_shown_whole():
    picture = Image.new("RGB", (64, 64), "blue")
    picture.paste("red", (48, 0, 64, 16))
    frame = first_frame(clip_of([picture], 1, "mp4", "libx264", track=turned(45)))
    assert frame.shape == (91, 91, 3)
    assert frame[12, 45] == pytest.approx([255, 0, 0], abs=20), "the top right corner is on top"


@pytest.mark.parametrize("storage", ["mp4", "matroska", "mpegts", "flv", "h264"])
def test_the_codecs_pixel_shape_is_applied(storage):
    data = clip(container=storage, **{"x264-params": "sar=2/1"})
    stored = Image.fromarray(every_frame(data)[0].transpose(1, 2, 0))
    assert np.array_equal(first_frame(data), stored.resize((96, 32)))


def test_the_containers_pixel_shape_beats_the_codecs():
    data = clip(track={"sample_aspect_ratio": Fraction(2)})
    narrow = data.replace(b"pasp" + struct.pack(">II", 2, 1), b"pasp" + struct.pack(">II", 1, 2))
    assert first_frame(narrow).shape == (32, 24, 3)


def test_a_pixel_shape_cannot_pass_the_limit_on_pixels():
    wide = with_box(clip(), SAMPLE_ENTRY, struct.pack(">I4sII", 16, b"pasp", 50_000, 1))
    with pytest.raises(MediaError, match=r"more than .* pixels"):
        Video(wide)


@pytest.mark.parametrize("store", [bytes, as_matroska])
def test_the_containers_crop_comes_before_the_turn(store):
    data = store(cropped(clip(track=turned(90)), 30, 20, right=4, down=-2))
    stored = every_frame(clip())[0].transpose(1, 2, 0)
    assert np.array_equal(first_frame(data), np.rot90(stored[4:24, 13:43]))


def test_the_codecs_crop_is_exact():
    data = clip(**{"x264-params": "crop-rect=6,2,0,0"})
    assert np.array_equal(first_frame(data), first_frame(clip())[2:, 6:])


def test_a_cameras_exif_turns_its_motion_jpeg():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    buffer = BytesIO()
    with av.open(buffer, "w", format="avi") as file:
        track = file.add_stream("mjpeg", rate=1, width=48, height=32, pix_fmt="yuvj420p")
        packet = av.Packet(file_of(*greys([99]), "JPEG", exif=exif))
        packet.stream, packet.pts = track, 0
        file.mux(packet)
    assert first_frame(buffer.getvalue()).shape == (48, 32, 3)


def test_a_frame_of_another_shape_is_boxed_and_not_stretched():
    wide, square = (
        clip_of(greys([200] * 4, size), 4, "mpegts", "libx264") for size in [(64, 32), (16, 16)]
    )
    [frame] = Video(wide + square).decode([7])
    assert frame[0, 16, [8, 20, 44, 56]] == pytest.approx([0, 200, 200, 0], abs=3)


async def test_tokens_are_predicted_from_the_displayed_size(tiny_folders, monkeypatch):
    stored = clip(8, rate=2, size=(32, 16), track=turned(90, sample_aspect_ratio=Fraction(1, 2)))
    async with making(tiny_folders("Qwen2VL")) as maker:
        prompt = await maker.make(user(video(stored)))
    assert prompt.media[0].tensors["video_grid_thw"].tolist() == [[4, 4, 4]]
    async with making(tiny_folders("Qwen2VL"), max_model_len=len(prompt.token_ids) + 1) as maker:
        await maker.make(user(video(stored)))
        monkeypatch.delattr(Video, "decode")
        with pytest.raises(RequestError, match="maximum context length"):
            await maker.make(user(video(clip(8, rate=2, size=(32, 16)))))


def coded(signal, matrix, levels=LIMITED, size=(16, 16), bits=8, codec="ffv1", **tags):
    """A clip of one colour, which is given as red, green and blue from 0 to 1."""
    (red, green, blue), (kr, kb) = signal, LUMA_WEIGHTS[matrix]
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    chroma = np.array([(blue - luma) / (1 - kb), (red - luma) / (1 - kr)]) / 2
    black, luma_span, chroma_span = (0, 255, 255) if levels == FULL else (16, 219, 224)
    values = np.array([black + luma_span * luma, *(128 + chroma_span * chroma)]) * 2 ** (bits - 8)

    frame = av.VideoFrame(*size, "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, value in zip(frame.planes, values.round().astype(f"<u{-(-bits // 8)}"), strict=True):
        plane.update(value.tobytes() * (plane.buffer_size // value.nbytes))
    track = {"pix_fmt": frame.format.name, "colorspace": matrix, "color_range": levels} | tags
    return clip_of([frame], 1, "matroska", codec, track=track)


def colour_of(data):
    return first_frame(data)[8, 8]


@pytest.mark.parametrize("matrix", LUMA_WEIGHTS)
@pytest.mark.parametrize("levels", [LIMITED, FULL])
@pytest.mark.parametrize("bits", [8, 10])
def test_the_stated_matrix_and_range_are_used(matrix, levels, bits):
    colour = np.array([30, 220, 60])
    data = coded(colour / 255, matrix, levels, bits=bits)
    assert colour_of(data) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize(("size", "matrix"), [((720, 576), BT601), ((1280, 720), BT709)])
def test_an_unstated_matrix_goes_by_the_size(size, matrix):
    colour = np.array([30, 220, 60])
    data = coded(colour / 255, matrix, size=size, colorspace=UNSTATED)
    assert colour_of(data) == pytest.approx(colour, abs=3)


# The signals for a grey card (26 nits), paper white (203) and 1,000 nits, from BT.2408.
@pytest.mark.parametrize(
    ("transfer", "signals"), [(PQ, [0.38, 0.58, 0.75]), (HLG, [0.38, 0.75, 1])]
)
def test_hdr_is_neither_washed_out_nor_clipped(transfer, signals):
    def shown(*signal):
        return colour_of(coded(signal, BT2020, bits=10, color_trc=transfer, color_primaries=BT2020))

    grey, paper, highlight = (shown(level, level, level) for level in signals)
    assert grey == pytest.approx([108] * 3, abs=4)
    assert paper == pytest.approx([226] * 3, abs=4)
    assert all(highlight > 245)
    # About BT.709's pure red, which taken at face value is a dull brown.
    red, *others = shown(*{PQ: (0.53, 0.33, 0.22), HLG: (0.66, 0.23, 0.11)}[transfer])
    assert red > 205
    assert max(others) < 45


def test_a_wide_gamut_is_brought_to_bt709():
    colour = np.array([200, 120, 60])
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    signal = (to_bt2020 @ (colour / 255) ** 2.4) ** (1 / 2.4)
    data = coded(signal, BT2020, bits=10, color_primaries=BT2020)
    assert colour_of(data) == pytest.approx(colour, abs=4)


def test_colours_that_cannot_be_shown_are_refused():
    with pytest.raises(MediaError, match="colour matrix"):
        Video(coded((1, 0, 0), BT709, colorspace=YCGCO))
    bare = clip(
        1, size=(64, 64), container="hevc", codec="libx265", **{"x265-params": "log-level=none"}
    )
    dolby_metadata = b"\0\0\1\x7c\x01\x19" + b"\x11" * 8 + b"\x80"
    with pytest.raises(MediaError, match="Dolby Vision"):
        Video(bare + dolby_metadata)


def test_interlaced_motion_does_not_comb():
    fields = np.zeros((64, 64, 3), np.uint8)
    fields[::2, :32] = fields[1::2, 32:] = 255
    settings = {"qp": "4", "x264-params": "tff=1"}
    data = clip_of([Image.fromarray(fields)] * 2, 25, "mp4", "libx264", **settings)
    assert np.ptp(every_frame(data)[0, 0, 8:56, 8]) > 200
    frame = first_frame(data)
    left, right = frame[8:56, 8], frame[8:56, 56]
    assert max(np.ptp(left), np.ptp(right)) < 20
    assert abs(left.mean() - right.mean()) > 230, "one field is shown, and not a blend of both"


def half_clear(colour):
    picture = Image.new("RGBA", (32, 32), (0, 255, 0, 0))
    picture.paste(colour, (0, 0, 16, 32))
    return picture


def with_alpha(pictures, container, codec, pix_fmt, **options):
    frames = [av.VideoFrame.from_ndarray(np.asarray(picture), "rgba") for picture in pictures]
    return clip_of(frames, 4, container, codec, track={"pix_fmt": pix_fmt}, **options)


TRANSPARENT = {
    "vp9": lambda pictures: with_alpha(pictures, "webm", "libvpx-vp9", "yuva420p"),
    "vp8": lambda pictures: with_alpha(
        pictures, "webm", "libvpx", "yuva420p", **{"auto-alt-ref": "0"}
    ),
    "prores": lambda pictures: with_alpha(pictures, "mov", "prores_ks", "yuva444p10le"),
    "apng": lambda pictures: animation(pictures, "PNG", 250),
    "gif": lambda pictures: animation(pictures, "GIF", 250, disposal=2),
    "webp": lambda pictures: animation(pictures, "WEBP", 250),
}


@pytest.mark.parametrize("storage", TRANSPARENT)
def test_what_is_transparent_is_not_seen(storage):
    data = TRANSPARENT[storage]([half_clear("red"), half_clear("blue")])
    frames = Video(data).decode([0, 1])
    assert np.allclose(frames[:, :, 16, 4], [[255, 0, 0], [0, 0, 255]], atol=8)
    assert np.allclose(frames[:, :, 16, 28], 255, atol=3)


def test_white_titles_do_not_vanish_on_their_background():
    [frame] = Video(TRANSPARENT["prores"]([half_clear("white")])).decode([0])
    assert frame[0, 16, [4, 28]] == pytest.approx([255, 0], abs=3)
