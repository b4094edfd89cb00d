"""JPEG 2000. Pillow is right only at 8 bits: in deeper colour, it rounds white up to black."""

import struct

import imagecodecs
import numpy as np
from PIL import Image

from ..depth import scale_samples
from . import pillow
from .boxes import top_level_boxes
from .lazy_image import LazyImage

_START_OF_CODESTREAM = b"\xff\x4f\xff\x51"
_END_OF_CODESTREAM = b"\xff\xd9"
# Of the SIZ segment: the far corner, the near corner, the components and the first one's depth.
_SIZ = struct.Struct(">8x4I16xHB")


def read(data: bytes) -> LazyImage:
    start, end = _find_codestream(data)
    if 0 < end - len(data) <= len(_END_OF_CODESTREAM):
        data += _END_OF_CODESTREAM[len(data) - end :]
    image = pillow.open_image(data)
    right, bottom, left, top, components, depth_code = _SIZ.unpack_from(data, start)
    if ((right - left, bottom - top), components) != (image.size, len(image.getbands())):
        raise ValueError("its headers disagree")
    depth = (depth_code & 0x7F) + 1  # The top bit is for signed samples.
    if depth == 8 or image.mode in ("P", "PA"):
        return LazyImage(image.size, lambda: pillow.load(image, data))
    return LazyImage(image.size, lambda: _decode(data, image, depth))


def _find_codestream(data: bytes) -> tuple[int, int]:
    """Where it starts, and where the file says that it ends."""
    if data.startswith(_START_OF_CODESTREAM):
        return 0, len(data)
    for box in top_level_boxes(data):
        if box.kind == b"jp2c":
            return box.start, box.end
    raise ValueError("its codestream is missing")


def _decode(data: bytes, header: Image.Image, depth: int) -> Image.Image:
    samples = imagecodecs.jpeg2k_decode(data)
    if samples.dtype.kind == "i":  # Signed samples are centred on zero.
        samples = (samples.astype(np.int32) + 2 ** (depth - 1)).astype(np.uint32)
    mode = "L" if samples.ndim == 2 else header.mode
    return Image.frombytes(mode, header.size, scale_samples(samples, depth).tobytes())
