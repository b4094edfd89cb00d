"""TIFF. Pillow reads the everyday kinds, and those compressed as JPEG or fax; tifffile the rest."""

import math
import struct
from io import BytesIO

from PIL import ExifTags
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT, TiffFile, TiffPage

from . import pillow, tiff_samples
from .lazy_image import MAX_PIXELS, LazyImage, Size, turned
from .tiff_pages import only_page

# A fax is 204 by 98 dpi, or 204 by 196, which is square enough. Past these, the tags are wrong.
_LEAST_STRETCH, _MOST_STRETCH = 1.1, 4.5
# By the kind of colour and the number of channels.
_EVERYDAY_DEPTHS: dict[tuple[int, int], tuple[int, ...]] = {
    (PHOTOMETRIC.MINISWHITE, 1): (1, 2, 4, 8),
    (PHOTOMETRIC.MINISBLACK, 1): (1, 2, 4, 8, 16),
    (PHOTOMETRIC.PALETTE, 1): (1, 2, 4, 8),
    (PHOTOMETRIC.RGB, 3): (8, 16),
    (PHOTOMETRIC.RGB, 4): (8, 16),
    (PHOTOMETRIC.SEPARATED, 4): (8,),
}


def read(data: bytes) -> LazyImage:
    # For these microscopes' files, tifffile would index every frame at once.
    file = TiffFile(BytesIO(data), is_lsm=False, is_ndpi=False, is_scanimage=False)
    page = only_page(file)
    size = page.imagewidth, page.imagelength
    if tiff_samples.can_decode(page) and not _suits_pillow(page):
        orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
        image = LazyImage(size, lambda: tiff_samples.decode(page)).upright(orientation)
    else:
        data = _starting_at(page, data)
        header = pillow.open_image(data)
        orientation = pillow.orientation_of(header)  # Pillow turns a TIFF as it loads it.
        image = LazyImage(turned(size, orientation), lambda: pillow.load(header, data))
    return image.resized(turned(_size_in_square_pixels(page), orientation))


def _suits_pillow(page: TiffPage) -> bool:
    """It is the more forgiving of sloppy writers, but refuses or garbles the rarer kinds."""
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression != COMPRESSION.NONE
    if page.colormap is not None and page.colormap.max() <= 255:
        return False  # It would be black.
    return (
        page.bitspersample in _EVERYDAY_DEPTHS.get((page.photometric, page.samplesperpixel), ())
        and page.sampleformat == SAMPLEFORMAT.UINT
        and page.planarconfig == PLANARCONFIG.CONTIG
    )


def _starting_at(page: TiffPage, data: bytes) -> bytes:
    """Pillow cannot seek past a directory that it cannot read, such as a mask's."""
    if page.offset == page.parent.pages.first.offset:
        return data
    pointer = struct.pack(page.parent.tiff.offsetformat, page.offset)
    # The header's second half points to the first directory.
    return b"".join([data[: len(pointer)], pointer, memoryview(data)[2 * len(pointer) :]])


def _size_in_square_pixels(page: TiffPage) -> Size:
    width, height = page.imagewidth, page.imagelength
    try:
        (x, x_divisor), (y, y_divisor) = (page.tags[f"{axis}Resolution"].value for axis in "XY")
        aspect = (x / x_divisor) / (y / y_divisor)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return width, height
    if _LEAST_STRETCH < aspect < _MOST_STRETCH:
        size = width, round(height * aspect)
    elif _LEAST_STRETCH * aspect < 1 < _MOST_STRETCH * aspect:
        size = round(width / aspect), height
    else:
        return width, height
    return size if math.prod(size) <= MAX_PIXELS else (width, height)
