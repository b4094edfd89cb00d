"""Generated video clips and screenshots that cost as much to decode as real ones."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache
from io import BytesIO
from random import Random

import av
from PIL import Image, ImageDraw, ImageFont

CLIP_SECONDS = 44
_CLIP_SIZE = (640, 480)
_FRAME_RATE = 30
_BIT_RATE = 1_000_000  # This is usual for streaming at 480p.
_SHOT_SECONDS = 2  # This is the usual time between key frames.
_SHOT_FRAMES = _SHOT_SECONDS * _FRAME_RATE

_SCREEN_SIZE = (1920, 1080)
_TOOLBAR_HEIGHT = 90
_CARD_SIZE = (400, 330)
_CARD_DESIGNS = 60
_LABELS = "account basket delivery details filter offer order price rating review search seller"


@cache
def clip_mp4(seed: int, seconds: int = CLIP_SECONDS) -> bytes:
    """Returns a clip in H.264's High profile, with no sound. Each seed gives other pictures.

    Only one short shot is encoded, and its packets are repeated. That is quick to write, and a
    decoder still has to work through every frame.
    """
    file = BytesIO()
    with av.open(file, "w", format="mp4") as container:
        options = {"preset": "veryfast", "threads": "1"}  # One thread always gives the same bytes.
        stream = container.add_stream("libx264", _FRAME_RATE, options)
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.width, encoder.height = _CLIP_SIZE
        encoder.bit_rate = _BIT_RATE
        shot = [packet for frame in _camera_pan(Random(seed)) for packet in stream.encode(frame)]
        shot += stream.encode()
        for first_frame in range(0, seconds * _FRAME_RATE, _SHOT_FRAMES):
            for packet in shot:
                assert packet.pts is not None
                assert packet.dts is not None
                repeat = av.Packet(bytes(packet))
                repeat.stream = stream
                repeat.time_base = Fraction(1, _FRAME_RATE)
                repeat.pts = first_frame + packet.pts
                repeat.dts = first_frame + packet.dts
                repeat.is_keyframe = packet.is_keyframe
                container.mux(repeat)
    return file.getvalue()


def _camera_pan(rng: Random) -> Iterator[av.VideoFrame]:
    """The camera pans and zooms over a scene, while an object crosses it."""
    width, height = _CLIP_SIZE
    scene = _photo(rng, (2 * width, 2 * height))
    passer_by = _photo(rng, (120, 240))
    for number in range(_SHOT_FRAMES):
        view = (3.3 * number, 1.4 * number, width + 4.5 * number, height + 2.3 * number)
        picture = scene.resize(_CLIP_SIZE, Image.Resampling.BILINEAR, view)
        picture.paste(passer_by, (width - 9 * number, 180))
        yield av.VideoFrame.from_image(picture)


def _photo(rng: Random, size: tuple[int, int]) -> Image.Image:
    """Broad patches of colour under finer and finer detail, which compress as a photo does."""
    photo = Image.new("RGB", size)
    for grain, weight in ((90, 1), (16, 0.3), (3, 0.12)):
        cells = (size[0] // grain + 2, size[1] // grain + 2)
        noise = Image.frombytes("RGB", cells, rng.randbytes(3 * cells[0] * cells[1]))
        photo = Image.blend(photo, noise.resize(size, Image.Resampling.BICUBIC), weight)
    return photo


@cache
def screenshot_png(seed: int) -> bytes:
    """Returns a browser's window on a shop, with a menu, text and small photos, at 1080p."""
    rng = Random(seed)
    width, height = _SCREEN_SIZE
    screen = Image.new("RGB", _SCREEN_SIZE, "#f5f6f8")
    draw = ImageDraw.Draw(screen)
    font = ImageFont.load_default(16)
    draw.rectangle((0, 0, width, _TOOLBAR_HEIGHT), "#dee1e6")
    draw.rounded_rectangle((140, 44, width - 200, 80), 18, "white")
    draw.text((160, 52), f"shop.example/search?page={seed}", "#202124", font)
    for top in range(_TOOLBAR_HEIGHT + 30, height, 48):
        draw.text((30, top), _words(rng, 2), "#1a0dab", font)
    for top in range(_TOOLBAR_HEIGHT, height, _CARD_SIZE[1]):
        for left in range(280, width - _CARD_SIZE[0], _CARD_SIZE[0]):
            screen.paste(_product_card(rng.randrange(_CARD_DESIGNS)), (left, top))
    file = BytesIO()
    screen.save(file, "PNG", compress_level=3)
    return file.getvalue()


@lru_cache(_CARD_DESIGNS)
def _product_card(design: int) -> Image.Image:
    rng = Random(design)
    card = Image.new("RGB", _CARD_SIZE, "white")
    card.paste(_photo(rng, (140, 110)), (20, 20))
    text = "\n".join(_words(rng, 6) for _ in range(8))
    ImageDraw.Draw(card).text((20, 150), text, "#202124", ImageFont.load_default(15))
    return card


def _words(rng: Random, count: int) -> str:
    return " ".join(rng.choices(_LABELS.split(), k=count))
