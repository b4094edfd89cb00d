"""PNG. Pillow refuses a whole file for metadata that is large or damaged, so it is shown none."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO

from . import pillow
from .lazy_image import LazyImage

_SIGNATURE_BYTES = 8
_PICTURE_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT"}
_TEXT_CHUNKS = {b"tEXt", b"zTXt", b"iTXt"}
# The texts in which Pillow looks for an orientation.
_ORIENTATION_KEYWORDS = {"exif", "Raw profile type exif", "XML:com.adobe.xmp"}
_MAX_KEYWORD_BYTES = 79
# Only the start of a longer text is read.
_MAX_INFLATED_BYTES = 16 * 2**20


def read(data: bytes) -> LazyImage:
    bare = BytesIO()
    bare.write(data[:_SIGNATURE_BYTES])
    # One chunk for each of Pillow's keys, so that a file has at most four inflated.
    wanted: dict[str, tuple[bytes, memoryview]] = {}
    for kind, chunk in _chunks(data):
        body = chunk[8:-4]
        if kind in _PICTURE_CHUNKS:
            bare.write(chunk)
        elif key := _key_of(kind, body):
            wanted[key] = kind, body

    metadata: dict[str, bytes | str] = {}
    for key, (kind, body) in wanted.items():
        with suppress(zlib.error, ValueError):
            value = _value_of(kind, bytes(body))
            metadata[key] = value if key in ("exif", "icc_profile") else value.decode("latin-1")
    return pillow.read(bare.getvalue(), metadata)


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's type, and the whole chunk. The last may be cut short."""
    start = _SIGNATURE_BYTES
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind == b"IEND" or not kind.isalnum():
            return
        end = start + 8 + length + 4
        yield kind, memoryview(data)[start:end]
        start = end


def _key_of(kind: bytes, body: memoryview) -> str | None:
    if kind in _TEXT_CHUNKS:
        keyword = bytes(body[:_MAX_KEYWORD_BYTES]).partition(b"\0")[0].decode("latin-1")
        return keyword if keyword in _ORIENTATION_KEYWORDS else None
    return {b"eXIf": "exif", b"iCCP": "icc_profile"}.get(kind)


def _value_of(kind: bytes, body: bytes) -> bytes:
    if kind == b"eXIf":
        return body
    _keyword, rest = body.split(b"\0", 1)
    if kind == b"tEXt":
        return rest
    if kind == b"iTXt":
        is_compressed = rest.startswith(b"\1")
        _language, _translation, text = rest[2:].split(b"\0", 2)
        return _inflate(text) if is_compressed else text
    return _inflate(rest[1:])


def _inflate(compressed: bytes) -> bytes:
    return zlib.decompressobj().decompress(compressed, _MAX_INFLATED_BYTES)
