"""Decompresses a request's body in small steps, so that the caller can bound time and memory.

A decoder yields once for each step, even if that step produced no bytes.
"""

import sys
import zlib
from collections.abc import Callable, Iterator

import brotli

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_INPUT_STEP = 32 * 1024
_OUTPUT_STEP = 256 * 1024
DECODER_MEMORY = 2 * _OUTPUT_STEP  # in addition to its window, which never exceeds its output

_ZLIB_HEADER_CHECK = 31  # RFC 1950: a zlib stream's first two bytes are a multiple of this
_GZIP_HEADER = 16  # added to zlib's window bits
_MOST_STREAMS = 4096  # Each stream in a body costs a step however short it is, so cap them.

BROKEN_CODING = (zlib.error, EOFError, brotli.error, zstd.ZstdError)

Decoder = Callable[[bytes | bytearray], Iterator[bytes]]


def decoders_for(content_encoding: str) -> list[Decoder]:
    """The decoders to apply, in order. Empty if the body is plain or a coding is unknown."""
    names = [name.strip() for name in reversed(content_encoding.lower().split(","))]
    names = [name for name in names if name not in ("", "identity")]
    is_known = len(names) <= len(_DECODERS) and _DECODERS.keys() >= set(names)
    return [_DECODERS[name] for name in names] if is_known else []


def _gzip(packed: bytes | bytearray) -> Iterator[bytes]:
    return _streams(packed, lambda: zlib.decompressobj(_GZIP_HEADER + zlib.MAX_WBITS))


def _deflate(packed: bytes | bytearray) -> Iterator[bytes]:
    """The standard asks for a zlib header, but .NET and PHP clients leave it out."""
    sign = 1 if int.from_bytes(packed[:2]) % _ZLIB_HEADER_CHECK == 0 else -1
    return _streams(packed, lambda: zlib.decompressobj(sign * zlib.MAX_WBITS))


def _zstd(packed: bytes | bytearray) -> Iterator[bytes]:
    return _streams(packed, zstd.ZstdDecompressor)


def _streams(
    packed: bytes | bytearray, begin: "Callable[[], zlib._Decompress | zstd.ZstdDecompressor]"
) -> Iterator[bytes]:
    """Decodes concatenated streams, which parallel gzip and zstd compressors write."""
    position = 0
    for _ in range(_MOST_STREAMS):
        stream = begin()
        plain = b""
        while not stream.eof:
            # More output may be pending. zlib must be given its unread input again.
            if len(plain) == _OUTPUT_STEP:
                piece = getattr(stream, "unconsumed_tail", b"")
            elif piece := bytes(packed[position : position + _INPUT_STEP]):
                position += len(piece)
            else:
                raise EOFError("it is cut short")
            plain = stream.decompress(piece, _OUTPUT_STEP)
            yield plain
        position -= len(stream.unused_data)
        if position == len(packed):
            return
    raise EOFError("it has too many streams")


def _brotli(packed: bytes | bytearray) -> Iterator[bytes]:
    decompressor = brotli.Decompressor()
    for start in range(0, len(packed), _INPUT_STEP):
        piece = bytes(packed[start : start + _INPUT_STEP])
        while plain := decompressor.process(piece, output_buffer_limit=_OUTPUT_STEP):
            yield plain
            piece = b""
        yield b""
    if not decompressor.is_finished():
        raise EOFError("it is cut short")


_DECODERS: dict[str, Decoder] = {
    "gzip": _gzip,
    "x-gzip": _gzip,
    "deflate": _deflate,
    "br": _brotli,
    "zstd": _zstd,
}
