"""Brings a frame's colours to those of an ordinary screen, which is BT.709 and not HDR."""

from functools import cache

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from ...errors import MediaError

_Levels = NDArray[np.float64]

# As H.273 numbers the matrices: "unspecified" and "reserved", and those that FFmpeg cannot undo.
_UNSTATED_MATRICES = (2, 3)
_UNSUPPORTED_MATRICES = {8, *range(10, 18)}
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
# From linear light in a wider gamut to linear light in BT.709.
_GAMUTS: dict[int, list[list[float]]] = {
    ColorPrimaries.BT2020: [
        [1.6605, -0.5876, -0.0728],
        [-0.1246, 1.1329, -0.0083],
        [-0.0182, -0.1006, 1.1187],
    ],
    ColorPrimaries.SMPTE432: [  # Display P3
        [1.2249, -0.2249, 0],
        [-0.0421, 1.0421, 0],
        [-0.0196, -0.0786, 1.0983],
    ],
}
_GAMMA = 2.4  # BT.1886
_PAPER_WHITE_NITS = 203  # BT.2408
# HDR is shown as it is up to this share of paper white. All that is brighter shares the rest.
_KNEE = 0.5
_TABLE_SIDE = 52  # So that every fifth 8-bit level is exact.


def check_colours(frame: av.VideoFrame) -> None:
    # Other profiles are HDR10, HLG or SDR underneath, and say so. This one is green and purple.
    if SideData.DOVI_RPU_BUFFER in frame.side_data and frame.color_trc == ColorTrc.UNSPECIFIED:
        raise MediaError("the video is Dolby Vision profile 5; convert it to HDR10 or SDR")
    if frame.colorspace in _UNSUPPORTED_MATRICES:
        raise MediaError("the video's colour matrix is not supported; convert it to BT.709")


def to_picture(frame: av.VideoFrame) -> Image.Image:
    """In RGB, or in RGBA if the frame may be transparent."""
    layout = frame.format
    has_alpha = layout.has_palette or any(part.is_alpha for part in layout.components)
    pixels = frame.to_ndarray(
        format="rgba" if has_alpha else "rgb24", src_colorspace=_assumed_matrix(frame)
    )
    picture = Image.fromarray(pixels)
    if frame.color_trc in _HDR or frame.color_primaries in _GAMUTS:
        transfer = frame.color_trc if frame.color_trc in _HDR else ColorTrc.BT709
        primaries = frame.color_primaries if frame.color_primaries in _GAMUTS else 0
        return picture.filter(_table(transfer, primaries))
    return picture


def _assumed_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """Where a file does not say, players go by its size, and FFmpeg would always take BT.601."""
    if frame.colorspace not in _UNSTATED_MATRICES or frame.format.is_rgb:
        return None
    return Colorspace.ITU709 if frame.width >= 1280 or frame.height > 576 else Colorspace.ITU601


@cache
def _table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    """FFmpeg's scaler can do this too, but takes seconds to set itself up for each video."""
    levels = np.linspace(0, 1, _TABLE_SIDE)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    light = _to_light(np.stack([red, green, blue], axis=-1), transfer)
    light = (light @ np.transpose(_GAMUTS.get(primaries, np.eye(3)))).clip(min=0)
    if transfer in _HDR:
        light = _tone_mapped(light)
    signal = light.clip(max=1) ** (1 / _GAMMA)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, signal.astype(np.float32))


def _to_light(signal: _Levels, transfer: int) -> _Levels:
    """Linear light, where paper white is 1. The formulas for PQ and HLG are BT.2100's."""
    if transfer not in _HDR:
        return np.asarray(signal**_GAMMA)
    if transfer == ColorTrc.SMPTE2084:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        luminance = scene @ [[0.2627], [0.6780], [0.0593]]
        nits = 1000 * luminance**0.2 * scene
    return np.asarray(nits / _PAPER_WHITE_NITS)


def _tone_mapped(light: _Levels) -> _Levels:
    """Rolls highlights off towards 1, where clipping would erase what is in them."""
    excess, room = (light - _KNEE).clip(min=0), 1 - _KNEE
    mapped: _Levels = light.clip(max=_KNEE) + room * excess / (room + excess)
    return mapped
