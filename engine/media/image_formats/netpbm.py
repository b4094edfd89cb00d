"""PBM, PGM and PPM. Pillow reads the header, but would read most rasters a sample at a time."""

import math
import re

import numpy as np
from PIL import Image, ImageFile

from ...errors import MediaError
from ..depth import scale_from
from . import pillow
from .lazy_image import LazyImage

_COMMENT = re.compile(rb"#[^\r\n]*")
_NEXT_IMAGE = re.compile(rb"\s*P[1-6]\s")
_BITMAPS = (b"P1", b"P4")
_PLAIN = (b"P1", b"P2", b"P3")


def read(data: bytes) -> LazyImage:
    header = pillow.open_image(data)
    decode = _decode_bitmap if data.startswith(_BITMAPS) else _decode_levels
    return LazyImage(header.size, lambda: decode(data, header))


def _decode_bitmap(data: bytes, header: ImageFile.ImageFile) -> Image.Image:
    raster = data[header.tile[0].offset :]
    if data.startswith(_PLAIN):
        digits = _COMMENT.sub(b"", raster).translate(None, b" \t\r\n\v\f")
        _refuse_more_pages(digits[header.width * header.height :][:2] + b"\n")
        bits = np.frombuffer(digits, np.uint8, header.width * header.height) - ord("0")
        if bits.max() > 1:
            raise ValueError("a pixel is neither 0 nor 1")
        return Image.fromarray(bits.reshape(header.height, header.width) == 0)
    _refuse_more_pages(raster[math.ceil(header.width / 8) * header.height :])
    return Image.frombytes("1", header.size, raster, "raw", "1;I")


def _decode_levels(data: bytes, header: ImageFile.ImageFile) -> Image.Image:
    start = header.tile[0].offset
    white = int(_COMMENT.sub(b"", data[:start]).split()[3])
    mode = "RGB" if header.mode == "RGB" else "L"
    count = header.width * header.height * len(mode)
    if data.startswith(_PLAIN):
        text, letter, rest = _COMMENT.sub(b"", data[start:]).partition(b"P")
        _refuse_more_pages(letter + rest)
        samples = np.fromstring(text.strip(), np.uint16, sep=" ")[:count]
    else:
        samples = np.frombuffer(data, ">u2" if white > 255 else "u1", count, start)
        _refuse_more_pages(data[start + samples.nbytes :])
    return Image.frombytes(mode, header.size, scale_from(samples, white).tobytes())


def _refuse_more_pages(rest: bytes) -> None:
    """Ghostscript writes a document's pages one after another."""
    if _NEXT_IMAGE.match(rest):
        raise MediaError("the file has several pages; send one image for each page")
