"""JPEG. A large photo is decoded at a reduced scale, and a file may lack its last few bytes."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from ...errors import MediaError
from . import pillow
from .lazy_image import PHOTO_TOO_LARGE, LazyImage, photo_reduction

_END_OF_IMAGE = b"\xff\xd9"
_RESTARTS = [bytes([0xFF, code]) for code in range(0xD0, 0xD8)]
_START_OF_SCAN = 0xDA
# The markers that a length follows, and the end of the image.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_MAX_SEGMENTS = 10_000
_NOISE = random.Random(0).randbytes(4096).replace(b"\xff", b"")
# Blocks, of 8 or 16 pixels a side, that a file may lose: one in a hundred, within these bounds.
_FEWEST_LOST, _MOST_LOST = 2, 64
# A block whose levels span no more than this takes hardly any of a progressive file's last bytes.
_FLAT_SPAN = 4


@dataclass(frozen=True)
class _Scan:
    """One pass over the picture. A baseline file has one, and a progressive file about ten."""

    components: bytes
    coefficients: range
    has_lowest_bit: bool
    start: int


def read(data: bytes) -> LazyImage:
    try:
        header = _open(data)
    except Image.DecompressionBombError:
        raise MediaError(PHOTO_TOO_LARGE) from None
    reduction = photo_reduction(header.size)
    size = _open(data, reduction).size
    return LazyImage(size, lambda: _decode(data, reduction)).upright(pillow.orientation_of(header))


def _open(data: bytes, reduction: int = 1) -> JpegImageFile:
    image = JpegImageFile(BytesIO(data))
    if reduction > 1:
        image.draft(None, (max(1, image.width // reduction), max(1, image.height // reduction)))
    return image


def _load(data: bytes, reduction: int) -> Image.Image:
    image = _open(data, reduction)
    image.load()
    return image


def _decode(data: bytes, reduction: int) -> Image.Image:
    try:
        return _load(data, reduction)
    except OSError:
        data = data.rstrip(b"\xff")  # Half a marker.
        if not _is_nearly_whole(data):
            raise
    return _load(data + _END_OF_IMAGE, reduction)


def _is_nearly_whole(data: bytes) -> bool:
    """Given an end marker, libjpeg fills in whatever is missing, and does not say how much.

    So the file is decoded as it is, and again with noise after it. It ends where the two differ.
    """
    header, scans = _open(data), list(_scans(data))
    if not scans or _count_finished(scans) < 64 * header.layers:
        return False
    blocks = _blocks(data + _END_OF_IMAGE)
    differs = (blocks != _blocks(data + _noise_after(data, scans[-1]) + _END_OF_IMAGE)).any(axis=1)
    lost = blocks[differs.argmax() :] if differs.any() else blocks[:0]
    if 0 not in scans[-1].coefficients:  # The scan only adds detail to what earlier ones drew.
        lost = lost[np.ptp(lost, axis=1) > _FLAT_SPAN]
    return len(lost) <= min(max(_FEWEST_LOST, len(blocks) // 100), _MOST_LOST, len(blocks) // 4)


def _scans(data: bytes) -> Iterator[_Scan]:
    position = 0
    for _ in range(_MAX_SEGMENTS):
        marker = _MARKER.search(data, position)
        if marker is None or marker[0] == _END_OF_IMAGE:
            return
        start = marker.end()
        position = start + int.from_bytes(data[start : start + 2])
        if marker[0][1] == _START_OF_SCAN and start + 8 <= position <= len(data):
            first, last, bits = data[position - 3 : position]
            components = data[start + 3 : position - 3 : 2][:4]
            yield _Scan(components, range(64)[first : last + 1], bits & 0xF == 0, position)


def _count_finished(scans: list[_Scan]) -> int:
    """How many coefficients, of each component's 64, have had their last scan begin."""
    finishing = (scan for scan in scans if scan.has_lowest_bit)
    return len({pair for scan in finishing for pair in product(scan.components, scan.coefficients)})


def _noise_after(data: bytes, scan: _Scan) -> bytes:
    """It has the next restart marker, in case the decoder is skipping ahead to that."""
    restarts = sum(data.count(marker, scan.start) for marker in _RESTARTS)
    return _NOISE + _RESTARTS[restarts % len(_RESTARTS)] + _NOISE


def _blocks(data: bytes) -> NDArray[np.uint8]:
    """A row of grey levels for each of the picture's coded units, in the file's order."""
    header = _open(data)
    # At half scale, one unit's colour does not bleed into the next.
    grey = np.asarray(_load(data, reduction=2).convert("L"))
    side = 8 if grey.shape == (header.height, header.width) else 4
    width = side * max(across for _, across, _, _ in header.layer)
    height = side * max(down for _, _, down, _ in header.layer)
    grey = np.pad(grey, [(0, -grey.shape[0] % height), (0, -grey.shape[1] % width)], "edge")
    units = grey.reshape(-1, height, grey.shape[1] // width, width).swapaxes(1, 2)
    return units.reshape(-1, height * width)
