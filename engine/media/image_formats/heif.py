"""HEIC. libheif crops and turns the picture, so the EXIF orientation, a mere copy, is not used."""

import math

import numpy as np
import pillow_heif
from PIL import Image

from ..depth import scale_samples
from .boxes import top_level_boxes
from .lazy_image import LazyImage, Size, photo_reduction

_BAND_ROWS = 256


def read(data: bytes) -> LazyImage:
    # A phone's photo is a grid of tiles, and libheif leaves blank those that it cannot find.
    if any(box.kind == b"mdat" and box.end > len(data) for box in top_level_boxes(data)):
        raise ValueError("the end of its picture is missing")
    width, height = pillow_heif.open_heif(data).size
    reduction = photo_reduction((width, height))
    size = math.ceil(width / reduction), math.ceil(height / reduction)
    return LazyImage(size, lambda: _decode(data, size, reduction))


def _decode(data: bytes, size: Size, reduction: int) -> Image.Image:
    """libheif decodes only at full scale. Reducing it in bands saves a second copy of that."""
    file = pillow_heif.open_heif(data)
    samples = np.asarray(file[file.primary_index])
    mode = "L" if samples.ndim == 2 else file.mode
    picture = Image.new(mode, size)
    for top in range(0, len(samples), _BAND_ROWS):
        rows = scale_samples(samples[top : top + _BAND_ROWS], depth=8 * samples.itemsize)
        band = Image.frombytes(mode, (rows.shape[1], len(rows)), rows.tobytes())
        picture.paste(band.reduce(reduction), (0, top // reduction))
    picture.info["icc_profile"] = file.info.get("icc_profile")
    return picture
