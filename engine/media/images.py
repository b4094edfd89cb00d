"""From a file's bytes to the RGB picture that a person would see."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from PIL import Image, UnidentifiedImageError

from ..errors import MediaError, one_line
from .colour import to_srgb
from .image_formats import heif, jpeg, jpeg2000, netpbm, pillow, png, tiff, webp
from .image_formats.lazy_image import MAX_PIXELS, LazyImage
from .transparency import flatten

# Each format's signature and reader. The first match wins, as an AVIF is also a HEIF.
_FORMATS: dict[str, tuple[bytes, Callable[[bytes], LazyImage]]] = {
    "PNG": (rb"\x89PNG\r\n\x1a\n", png.read),
    "JPEG": (rb"\xff\xd8\xff", jpeg.read),
    "WebP": (rb"RIFF....WEBP", webp.read),
    "GIF": (rb"GIF8[79]a", pillow.read),
    "BMP": (rb"BM", pillow.read),
    "TIFF": (rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0", tiff.read),
    "AVIF": (rb"....ftyp(....){0,16}avi[fs]", pillow.read),
    "HEIC": (rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", heif.read),
    "JPEG 2000": (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", jpeg2000.read),
    "Netpbm": (rb"P[1-6]\s", netpbm.read),
}


def image_size(data: bytes) -> tuple[int, int]:
    """The width and height of what `decode_image` returns, read from the headers alone."""
    with _opened(data) as image:
        return image.size


def decode_image(data: bytes) -> Image.Image:
    with _opened(data) as image:
        picture = flatten(to_srgb(image.decode()))
    picture.info = {}  # So that nothing applies the orientation or the profile again.
    return picture


@contextmanager
def _opened(data: bytes) -> Iterator[LazyImage]:
    name = _format_of(data)
    _, read = _FORMATS[name]
    try:
        image = read(data)
        if image.size[0] * image.size[1] > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
        return
    except MediaError:
        raise
    except Image.DecompressionBombError:
        raise MediaError(f"the image has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        cause = "its header cannot be read"
    except Exception as error:  # The decoders share no exception type.
        cause = one_line(error)
    raise MediaError(f"the {name} file is truncated, damaged or of an unsupported kind ({cause})")


def _format_of(data: bytes) -> str:
    for name, (signature, _) in _FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            return name
    if b"%PDF-" in data[:1024]:  # PDF readers allow that much before it.
        raise MediaError("the file is a PDF, not an image; send one image for each page")
    raise MediaError(f"the file is not an image in a known format ({', '.join(_FORMATS)})")
