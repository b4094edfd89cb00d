"""WebP. libwebp refuses a file that is shorter than it says, even if its picture is whole."""

import struct

from . import pillow
from .lazy_image import LazyImage

_HEADER_BYTES = 12


def read(data: bytes) -> LazyImage:
    is_cut_short = len(data) < 8 + int.from_bytes(data[4:8], "little")
    return pillow.read(_mended(data) if is_cut_short else data)


def _mended(data: bytes) -> bytes:
    """The file up to its last whole chunk. If that leaves no picture, libwebp refuses it."""
    end, last = _HEADER_BYTES, b""
    while end + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, end)
        if end + 8 + length > len(data):
            if kind == b"EXIF":  # The orientation is near its start.
                last = _chunk(kind, data[end + 8 :])
            break
        end += 8 + length + length % 2
    return _chunk(b"RIFF", data[8:end].ljust(end - 8, b"\0") + last)


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(body)) + body + bytes(len(body) % 2)
