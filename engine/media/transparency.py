"""Gives a transparent picture a background on which its content can be seen."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_WHITE = 255
# Levels of grey, in order of preference.
_BACKGROUNDS = (_WHITE, 0, 128, 64, 192)
_CLEAR_CONTRAST = 64
# Enough in a picture that was drawn for a white page, as for a chart's grid lines.
_FAINT_CONTRAST = 32
_LEAST_ALPHA = 16
_OPACITY_STEP = 32
# Stray specks around a cut-out are not content.
_NEGLIGIBLE_SHARE = 0.002
_SKETCH_PIXELS = 2**19

_Mask = NDArray[np.bool_]


def flatten(image: Image.Image) -> Image.Image:
    """A new RGB picture: on white, or on black or grey if a shape would vanish on white."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    picture = Image.new("RGB", image.size, (_background_for(image),) * 3)
    picture.paste(image, mask=image)
    return picture


def _background_for(image: Image.Image) -> int:
    sketch = image.reduce(math.ceil(math.sqrt(image.width * image.height / _SKETCH_PIXELS)))
    *colours, alpha = (np.asarray(band, np.int32) for band in sketch.split())
    content = alpha >= _LEAST_ALPHA
    if alpha.min() == 255 or not content.any():
        return _WHITE
    darkest, brightest = np.minimum.reduce(colours), np.maximum.reduce(colours)
    losses = {}
    for level in _BACKGROUNDS:
        contrast = np.maximum(brightest - level, level - darkest)
        stands_out = contrast * alpha >= _CLEAR_CONTRAST * 255
        needed = _FAINT_CONTRAST if level == _WHITE and stands_out.any() else _CLEAR_CONTRAST
        lost = content & (contrast < needed)
        if lost.any():  # White letters are lost on white, but a white card with black ones is not.
            lost &= ~_with_fringe(_shapes_holding(stands_out, alpha))
        losses[level] = np.count_nonzero(lost) / np.count_nonzero(content)
        if losses[level] <= _NEGLIGIBLE_SHARE:
            return level
    return min(losses, key=losses.__getitem__)


def _shapes_holding(seeds: _Mask, alpha: NDArray[np.int32]) -> _Mask:
    """A flood fill. A shape ends where its opacity steps, and all that is half opaque is alike."""
    opacity = np.where(alpha < _LEAST_ALPHA, -_OPACITY_STEP, alpha.clip(max=128))
    rows, columns = _number_runs(opacity), _number_runs(opacity.T).T
    for runs in (rows, columns) * 2:  # Enough for any shape but a maze, at a fixed cost.
        is_filled = np.zeros(runs[-1, -1] + 1, np.bool_)
        is_filled[runs[seeds]] = True
        seeds = is_filled[runs]
    return seeds


def _number_runs(opacity: NDArray[np.int32]) -> NDArray[np.intp]:
    """Gives one number to all the pixels in a row from one step to the next."""
    starts = np.ones(opacity.shape, np.bool_)
    starts[:, 1:] = np.abs(np.diff(opacity)) >= _OPACITY_STEP
    return starts.cumsum().reshape(opacity.shape)


def _with_fringe(mask: _Mask) -> _Mask:
    """One pixel wider on each side, to take in a shape's smoothed edge."""
    padded = np.pad(mask, 1)
    taller = padded[:-2] | padded[1:-1] | padded[2:]
    return taller[:, :-2] | taller[:, 1:-1] | taller[:, 2:]
