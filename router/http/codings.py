"""Undoes a `Content-Encoding` a step at a time, so that the caller can bound time and memory.

Each step reads and gives a bounded number of bytes. It may give none.
"""

import sys
import zlib
from collections.abc import Callable, Iterator

import brotli

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_READ, _GIVEN = 32 * 1024, 256 * 1024
DECODER_MEMORY = 2 * _GIVEN  # beside its window, which is no larger than what it has given

_ZLIB_HEADER_CHECK = 31  # RFC 1950: a zlib stream's first two bytes are a multiple of this
_GZIP_HEADER = 16  # added to zlib's window bits
_MOST_STREAMS = 4096  # in one body. Each costs a step, though it may be only a few bytes long.

BROKEN_CODING = (zlib.error, EOFError, brotli.error, zstd.ZstdError)

Decoder = Callable[[bytes | bytearray], Iterator[bytes]]


def decoders_for(content_encoding: str) -> list[Decoder]:
    """In the order to apply them. Empty if the body is plain, or a coding is unknown."""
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
    """Both formats allow several streams in a row, which parallel compressors write."""
    position = 0
    for _ in range(_MOST_STREAMS):
        stream, plain = begin(), b""
        while not stream.eof:
            if len(plain) == _GIVEN:  # there may be more. zlib hands back what it has not read.
                piece = getattr(stream, "unconsumed_tail", b"")
            elif piece := bytes(packed[position : position + _READ]):
                position += len(piece)
            else:
                raise EOFError("it is cut short")
            yield (plain := stream.decompress(piece, _GIVEN))
        if (position := position - len(stream.unused_data)) == len(packed):
            return
    raise EOFError("it has too many streams")


def _brotli(packed: bytes | bytearray) -> Iterator[bytes]:
    decompressor = brotli.Decompressor()
    for start in range(0, len(packed), _READ):
        piece = bytes(packed[start : start + _READ])
        while plain := decompressor.process(piece, output_buffer_limit=_GIVEN):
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
