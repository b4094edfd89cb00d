"""From a file's bytes to the RGB picture that a person would see."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

from PIL import ExifTags, Image, UnidentifiedImageError

from ..errors import MediaError, one_line
from .depth import to_eight_bits

MAX_PIXELS = 80_000_000
# Pillow knows dozens more, and some of those (EPS) hand the file to another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# By EXIF orientation.
_TURNS_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def image_size(data: bytes) -> tuple[int, int]:
    """The width and height as stored, read from the header alone."""
    with _opened(data) as image:
        return image.size


def decode_image(data: bytes) -> Image.Image:
    with _opened(data) as image:
        image.load()
        turn = _turn_upright(image)
        picture = _on_white(to_eight_bits(image, data))
        return picture if turn is None else picture.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
        return
    except UnidentifiedImageError:
        problem = f"the file is not an image in a known format ({', '.join(_FORMATS)})"
        if data.startswith(_TIFF_SIGNATURES):
            problem = "the TIFF is damaged or has unsupported samples, such as floating-point RGB"
    except Image.DecompressionBombError:
        problem = f"the image has more than {MAX_PIXELS:,} pixels"
    except Exception as error:  # Pillow's decoders share no exception type.
        problem = f"the image is truncated or damaged ({one_line(error)})"
    raise MediaError(problem)


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata does not spoil the picture.
        return None


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")
