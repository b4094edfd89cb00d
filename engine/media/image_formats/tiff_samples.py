"""Makes a picture of a TIFF's bare samples, whatever their depth, layout and extra channels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from ...errors import MediaError
from ..colour import to_srgb
from ..depth import scale_samples
from .lazy_image import MAX_PIXELS

# The largest picture, in four channels of 16 bits.
MAX_SAMPLE_BYTES = 8 * MAX_PIXELS

# These unpack into a buffer of the stated size. An image codec would take its own word for that.
_COMPRESSIONS = {
    COMPRESSION.NONE,
    COMPRESSION.PACKBITS,
    COMPRESSION.LZW,
    COMPRESSION.DEFLATE,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.LZMA,
    COMPRESSION.ZSTD,
}
_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.PALETTE: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
    PHOTOMETRIC.ICCLAB: "LAB",
}


def can_decode(page: TiffPage) -> bool:
    photometric = page.tags.valueof("PhotometricInterpretation")
    return page.compression in _COMPRESSIONS and photometric in _MODES


def decode(page: TiffPage) -> Image.Image:
    samples = _read_samples(page)
    mode = _MODES[page.photometric]
    channels = 1 if page.photometric == PHOTOMETRIC.PALETTE else Image.getmodebands(mode)
    colour = _colour(page, samples[..., :channels])
    alpha = None
    # A fourth channel that the file does not explain is taken for alpha, as libtiff takes it.
    is_rgba = (page.photometric, page.samplesperpixel) == (PHOTOMETRIC.RGB, 4)
    extras = page.extrasamples or ((EXTRASAMPLE.UNASSALPHA,) if is_rgba else ())
    for channel, meaning in enumerate(extras, channels):
        if meaning in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA):
            alpha = scale_samples(samples[..., channel], page.bitspersample)
            if meaning == EXTRASAMPLE.ASSOCALPHA:
                colour = _unmultiply(colour, alpha)
            break

    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colour = 255 - colour
    picture = Image.frombytes(mode, (page.imagewidth, page.imagelength), colour.tobytes())
    picture.info["icc_profile"] = page.iccprofile
    if alpha is not None:
        picture = to_srgb(picture).convert("RGB")  # Pillow has no CMYK or LAB with alpha.
        picture.info = {}
        picture.putalpha(Image.fromarray(alpha))
    return picture


def _read_samples(page: TiffPage) -> NDArray[Any]:
    """By row, column and channel."""
    if page.dtype is None or page.dtype.kind == "c" or not isinstance(page.bitspersample, int):
        raise ValueError(f"samples of {page.bitspersample} bits in format {page.sampleformat}")
    segments = math.prod(page.chunked)
    # Tiles overhang the picture, and any number of them can name the same bytes.
    unpacked = segments * math.prod(page.chunks) * page.dtype.itemsize
    if page.nbytes > MAX_SAMPLE_BYTES or max(unpacked, sum(page.databytecounts)) > 2**30:
        raise MediaError(f"the TIFF's samples take more than {MAX_SAMPLE_BYTES:,} bytes")
    if min(len(page.dataoffsets), len(page.databytecounts)) < segments:
        raise ValueError("some of its strips or tiles are missing")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    if planes.itemsize == 1:  # Bits, and signed bytes, which viewers show as unsigned.
        planes = planes.view(np.uint8)
    return np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)


def _colour(page: TiffPage, samples: NDArray[Any]) -> NDArray[np.uint8]:
    if page.photometric == PHOTOMETRIC.PALETTE:
        if (palette := page.colormap) is None:
            raise ValueError("its palette is missing")
        depth = 16 if palette.max() > 255 else 8  # Some writers forget to scale it to 16 bits.
        colours: NDArray[np.uint8] = scale_samples(palette.T, depth)[samples[..., 0]]
        return colours
    if samples.dtype.kind == "f" and page.photometric == PHOTOMETRIC.RGB:
        samples = _clip_highlights(samples)
    colour = scale_samples(samples, page.bitspersample)
    if page.photometric == PHOTOMETRIC.ICCLAB:
        colour[..., 1:] ^= 0x80  # Pillow takes a* and b* as signed.
    return colour


def _clip_highlights(samples: NDArray[Any]) -> NDArray[Any]:
    """In an HDR picture white is 1, and scaling to fit a far brighter lamp would leave it black."""
    is_hdr = np.count_nonzero(samples > 1) < np.count_nonzero(samples > 0) / 2
    return samples.clip(0, 1) if is_hdr else samples


def _unmultiply(colour: NDArray[np.uint8], alpha: NDArray[np.uint8]) -> NDArray[np.uint8]:
    straight = colour.astype(np.uint16) * 255 // np.maximum(alpha, 1)[..., None]
    return straight.clip(max=255).astype(np.uint8)
