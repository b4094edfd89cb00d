"""Brings samples of any depth to eight bits. Pillow would clip them, leaving a white page."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

_PNG_DEPTH_OFFSET = 24
_UNSIGNED = (1,)
_WHITE_IS_ZERO = 0
# Floating-point and 32-bit files do not say which level is white. These are the usual ones.
_USUAL_WHITES = (1, 2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)


def to_eight_bits(image: Image.Image, data: bytes) -> Image.Image:
    """`image` was loaded from `data`, and may be changed."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        return _from_deep_grey(image)
    if image.format == "PNG" and "transparency" in image.info:
        _scale_colour_key(image, depth=data[_PNG_DEPTH_OFFSET])
    return image


def scale_samples(samples: NDArray[Any], depth: int) -> NDArray[np.uint8]:
    """`depth` is how many of each sample's bits are in use."""
    if samples.dtype.kind not in "bu" or depth > 16:
        return _fit_range(samples.astype(np.float32))
    if depth < 8:
        return scale_from(samples.astype(np.uint8), white=2**depth - 1)
    return np.asarray(samples >> (depth - 8), np.uint8)


def scale_from(samples: NDArray[Any], white: int) -> NDArray[np.uint8]:
    """For unsigned samples of up to 16 bits."""
    table = (np.arange(2**16) * 255 / white).round().clip(max=255).astype(np.uint8)
    scaled: NDArray[np.uint8] = table[samples]
    return scaled


def _scale_colour_key(image: Image.Image, depth: int) -> None:
    """Pillow scales a PNG's pixels to eight bits, but not the colour that means transparent."""
    key = image.info["transparency"]
    if image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(level >> 8 for level in key)
    elif image.mode == "L" and key < 2**depth:
        image.info["transparency"] = key * 255 // (2**depth - 1)


def _from_deep_grey(image: Image.Image) -> Image.Image:
    tags = getattr(image, "tag_v2", {})
    levels = np.asarray(image)
    if image.mode == "I" and tags.get(TiffImagePlugin.SAMPLEFORMAT, _UNSIGNED) == _UNSIGNED:
        levels = levels.view(np.uint32)
    [depth, *_] = tags.get(TiffImagePlugin.BITSPERSAMPLE, [8 * levels.itemsize])
    grey = scale_samples(levels, depth)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        grey = 255 - grey

    picture = Image.fromarray(grey)
    picture.info = image.info.copy()
    if (key := picture.info.pop("transparency", None)) is not None:
        picture.putalpha(Image.fromarray(levels != key))
    return picture


def _fit_range(levels: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Scale by the usual range that the levels fill. Failing that, stretch them from end to end."""
    np.nan_to_num(levels, copy=False, posinf=0, neginf=0)
    black, white = float(levels.min()), float(levels.max())
    for usual in _USUAL_WHITES:
        overshoot = usual / 16  # Resampling and sharpening push levels a little out of range.
        if black >= -overshoot and usual / 8 <= white <= usual + overshoot:
            black, white = 0, usual
            break
    span = (white - black) or 1
    levels *= 255 / span
    levels -= black * 255 / span
    return levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8)
