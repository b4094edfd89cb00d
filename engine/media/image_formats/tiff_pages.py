"""Tells a TIFF's pages from its thumbnails, masks and pyramid levels."""

from itertools import islice

from tifffile import FILETYPE, PHOTOMETRIC, TiffFile, TiffPage

from ...errors import MediaError

# One page and all its pyramid levels need fewer.
_MAX_DIRECTORIES = 64
_MAX_THUMBNAIL_SIDE = 256
_SENSOR_DATA = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)


def only_page(file: TiffFile) -> TiffPage:
    if not (chain := _directories(file)):
        raise ValueError("its directory is missing")
    pictures = [each for each in chain if _is_picture(each)]
    pages = [each for each in pictures if not each.is_reduced]
    if not pages:  # TIFF/EP hangs the page below its thumbnail.
        below = (each.aspage() for each in islice(file.pages.first.pages or (), _MAX_DIRECTORIES))
        pages = [each for each in below if _is_picture(each) and not each.is_reduced]
    if not pages and not pictures:
        raise ValueError("it holds no picture")

    page = max(pages or pictures, key=lambda each: each.imagewidth * each.imagelength)
    others = [each for each in pages if each is not page and not _is_small_copy(each, page)]
    if others or page.imagedepth > 1 or len(chain) > _MAX_DIRECTORIES:
        raise MediaError("the TIFF has several pages; send one image for each page")
    return page


def _directories(file: TiffFile) -> list[TiffPage]:
    """Each one once, since a damaged file's chain can be a loop."""
    by_offset = {each.offset: each.aspage() for each in islice(file.pages, _MAX_DIRECTORIES + 1)}
    return list(by_offset.values())


def _is_picture(directory: TiffPage) -> bool:
    is_mask = directory.is_mask or directory.photometric == PHOTOMETRIC.MASK
    return directory.size > 0 and not is_mask and directory.photometric not in _SENSOR_DATA


def _is_small_copy(small: TiffPage, page: TiffPage) -> bool:
    """For writers that do not mark one. Shape alone is not enough: pages can differ in dpi."""
    if small.subfiletype & FILETYPE.PAGE:
        return False
    scale = max(small.imagewidth, small.imagelength) / max(page.imagewidth, page.imagelength)
    is_same_shape = (
        abs(small.imagewidth - scale * page.imagewidth) <= 1.5
        and abs(small.imagelength - scale * page.imagelength) <= 1.5
    )
    is_thumbnail = scale <= 0.3 and max(small.imagewidth, small.imagelength) <= _MAX_THUMBNAIL_SIDE
    is_pyramid_level = scale <= 0.6 and page.is_tiled
    return is_same_shape and (is_thumbnail or is_pyramid_level)
