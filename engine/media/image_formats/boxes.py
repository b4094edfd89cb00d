"""The boxes that HEIF and JPEG 2000 files are made of."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

# A file has a handful.
_MAX_BOXES = 10_000


class Box(NamedTuple):
    """Where a box's contents start, and where it says they end, which may be past the file's."""

    kind: bytes
    start: int
    end: int


def top_level_boxes(data: bytes) -> Iterator[Box]:
    position = 0
    for _ in range(_MAX_BOXES):
        if position + 16 > len(data):
            return
        length, kind, long_length = struct.unpack_from(">I4sQ", data, position)
        start = position + 8
        if length == 1:
            length, start = long_length, start + 8
        position = position + length if length else len(data)
        yield Box(kind, start, position)
