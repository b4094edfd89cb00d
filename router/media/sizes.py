"""Estimates how many tokens a file will become, from an image's header or else from its length.

No pixel is decoded. Placement corrects the estimates with the engines' own counts.
"""

import struct
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from .digest import decode_head
from .skeleton import Span, Text

BYTES_PER_TEXT_TOKEN = 4
_PIXELS_PER_TOKEN = 28 * 28
_BYTES_PER_FILE_TOKEN = 100
# Engines scale larger media down. The bounds also limit what a lying header can claim.
_LARGEST_IMAGE = 16_384
_LARGEST_FILE = 65_536
# A function that returns at least the given number of a file's first bytes, if it has that many.
Head = Callable[[int], bytes]

_FIXED_HEADERS = 30  # enough for PNG, GIF and WebP
# A camera puts its Exif data, thumbnail and colour profile before a JPEG's size.
_LONGEST_JPEG_HEADER = 256 * 1024
_MOST_SEGMENTS = 64
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class Kind(IntEnum):
    """How a size was guessed. Each kind errs in its own way, so each has its own calibration."""

    TEXT = 0
    IMAGE = 1
    FILE = 2  # by its bytes: a video, a sound, a PDF, or an image in another format
    UNSEEN = 3  # a URL or a name


class Size(NamedTuple):
    """A guess in tokens, and what kind of guess it is."""

    kind: Kind
    tokens: int


UNSEEN = Size(Kind.UNSEEN, 1000)


def size_of_media(payload: Text) -> Size:
    def head(size: int) -> bytes:
        return decode_head(payload, size)

    if dimensions := read_dimensions(head):
        return size_of_image(*dimensions)
    length = payload.end - payload.start if isinstance(payload, Span) else len(payload)
    # A payload this short is a URL or too small to be a real file, so its length says nothing.
    return size_of_file(length * 3 // 4) if length > 2048 else UNSEEN


def size_of_image(width: int, height: int) -> Size:
    return Size(Kind.IMAGE, min(width * height // _PIXELS_PER_TOKEN + 1, _LARGEST_IMAGE))


def size_of_file(length: int) -> Size:
    return Size(Kind.FILE, min(length // _BYTES_PER_FILE_TOKEN + 1, _LARGEST_FILE))


def read_dimensions(head: Head) -> tuple[int, int] | None:
    """An image's width and height, or None without a whole PNG, JPEG, GIF or WebP header."""
    start = head(_FIXED_HEADERS)
    try:
        if start.startswith(b"\x89PNG\r\n\x1a\n"):
            return struct.unpack_from(">II", start, 16)
        if start.startswith((b"GIF87a", b"GIF89a")):
            return struct.unpack_from("<HH", start, 6)
        if start.startswith(b"RIFF") and start[8:12] == b"WEBP":
            return _of_webp(start)
        if start.startswith(b"\xff\xd8"):
            return _of_jpeg(head, start)
    except struct.error:
        pass
    return None


def _of_webp(start: bytes) -> tuple[int, int] | None:
    match start[12:16]:
        case b"VP8 ":
            width, height = struct.unpack_from("<HH", start, 26)
            return width & 0x3FFF, height & 0x3FFF
        case b"VP8L":
            [bits] = struct.unpack_from("<I", start, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"VP8X":
            width, height = struct.unpack_from("3s3s", start, 24)
            return int.from_bytes(width, "little") + 1, int.from_bytes(height, "little") + 1
    return None


def _of_jpeg(head: Head, start: bytes) -> tuple[int, int] | None:
    position = 2
    for _ in range(_MOST_SEGMENTS):
        if position > _LONGEST_JPEG_HEADER:
            break
        if position + 9 > len(start):  # Read well ahead, so that few reads are needed.
            start = head(2 * position + 1024)
        _, marker, length, _, height, width = struct.unpack_from(">BBHBHH", start, position)
        if marker in _JPEG_FRAMES:
            return width, height
        position += 1 if marker == 0xFF else 2 + length  # 0xFF is padding
    return None
