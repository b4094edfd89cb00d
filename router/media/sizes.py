"""A first guess at how many tokens a piece of a prompt is. Placement calibrates it."""

import struct
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from .digest import decode_head
from .skeleton import Span, Text

# Part: Reads an image's width and height from the start of its file. It never decodes a pixel.
# Gives at least that many of a file's first bytes, if it has them.
Head = Callable[[int], bytes]

_FIXED_HEADERS = 30  # enough for PNG, GIF and WebP
# A camera puts its Exif data, thumbnail and colour profile before a JPEG's size.
_LONGEST_JPEG_HEADER, _MOST_SEGMENTS = 256 * 1024, 64
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def read_dimensions(head: Head) -> tuple[int, int] | None:
    """None unless the file is a PNG, JPEG, GIF or WebP with a whole header."""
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
        if position + 9 > len(start):  # with plenty to spare, so that few reads are needed
            start = head(2 * position + 1024)
        _, marker, length, _, height, width = struct.unpack_from(">BBHBHH", start, position)
        if marker in _JPEG_FRAMES:
            return width, height
        position += 1 if marker == 0xFF else 2 + length  # 0xFF is padding
    return None


BYTES_PER_TEXT_TOKEN = 4
_PIXELS_PER_TOKEN = 28 * 28
_BYTES_PER_FILE_TOKEN = 100
# Engines scale larger media down. The bounds also limit what a lying header can claim.
_LARGEST_IMAGE, _LARGEST_FILE = 16_384, 65_536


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
        width, height = dimensions
        return Size(Kind.IMAGE, min(width * height // _PIXELS_PER_TOKEN + 1, _LARGEST_IMAGE))
    length = payload.end - payload.start if isinstance(payload, Span) else len(payload)
    # A URL is short, and so is a file that is too small to be real.
    return size_of_file(length * 3 // 4) if length > 2048 else UNSEEN


def size_of_file(length: int) -> Size:
    return Size(Kind.FILE, min(length // _BYTES_PER_FILE_TOKEN + 1, _LARGEST_FILE))
