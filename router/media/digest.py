"""Gives a file one 64-bit key, however a client spelled it.

The key of inline media is the xxh3 of its standard, unpadded base64. Keys decide home engines, so
they must never change between releases.
"""

import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from pydantic_core import from_json
from xxhash import xxh3_64, xxh3_64_intdigest

from .skeleton import Span, Text, chunks_of

# A slice stays in the CPU's cache between its scan and its hash, and holds whole base64 groups.
_SLICE = 3 * 2**16
_MAX_DATA_URL_HEADER = 256
_LONGEST_ESCAPE = len("\\u0000")
_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_IGNORED = b"= \t\r\n"
_ESCAPED_PUNCTUATION = re.compile(rb"\\u00(?:3[aA]|2[cC])")  # colon, comma
_NEEDS_CLEANING = (b"-", b"_", b" ", b"=")


def digest_text(kind: str, text: Text) -> int:
    """The key of a name or a text. Equal texts of different kinds get different keys."""
    if isinstance(text, str):
        return xxh3_64_intdigest(f"{kind}:{text}".encode(errors="surrogatepass"))
    return _digest_chunks(chain([f"{kind}:".encode()], chunks_of(text)))


def digest_media(text: Text) -> int:
    """The key of a data URL, of bare base64, or of a remote URL."""
    if isinstance(text, Span):
        with suppress(ValueError):
            return _digest_in_place(text)
    chunks = chunks_of(text)
    first = next(chunks)
    if (start := _find_payload(first[:_MAX_DATA_URL_HEADER])) is None:
        return digest_text("url", text)
    return _digest_chunks(map(_clean, chain([first[start:]], chunks)))


def salted(key: int, salt: int | None) -> int:
    """Mixes a cache salt into a key. Different salts share no cache, so their homes may differ."""
    return key if salt is None else xxh3_64_intdigest(key.to_bytes(8), seed=salt)


def digest_salt(cache_salt: Text) -> int:
    return digest_text("salt", cache_salt)


def is_inline(text: Text) -> bool:
    """Whether the text is a data URL, as opposed to the address of a file that may change."""
    if isinstance(text, Span) and text.body.startswith(b"data:", text.start):
        return True
    head = text.decode(_MAX_DATA_URL_HEADER) if isinstance(text, Span) else text
    return head[:5].lower() == "data:"


def digest_file(content: memoryview) -> int:
    """The key that a file would have if it were sent as base64."""
    hasher = xxh3_64()
    for start in range(0, len(content), _SLICE):
        hasher.update(b2a_base64(content[start : start + _SLICE], newline=False).rstrip(b"="))
    return hasher.intdigest()


def decode_head(text: Text, size: int) -> bytes:
    """At least the first `size` bytes of inline media. Empty for a URL, or if it is not base64."""
    characters = _MAX_DATA_URL_HEADER + size * 3 // 2  # with room for line breaks
    try:
        if isinstance(text, str):
            head: bytes | bytearray = text[:characters].encode()
        elif b"\\" in (head := text.body[text.start : min(text.end, text.start + characters)]):
            head = text.decode(characters).encode()
        if (start := _find_payload(head[:_MAX_DATA_URL_HEADER])) is None:
            return b""
        base64 = _clean(head[start:])
        return a2b_base64(base64 + b"A" * (-len(base64) % 4))
    except ValueError:
        return b""


def _digest_chunks(chunks: Iterable[bytes | bytearray]) -> int:
    hasher = xxh3_64()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.intdigest()


def _find_payload(head: bytes | bytearray) -> int | None:
    """Where the base64 starts, or None in a remote URL."""
    if head[:5].lower() == b"data:":
        return head.find(b",") + 1
    return None if b":" in head else 0


def _clean(base64: bytes | bytearray) -> bytes | bytearray:
    return base64.translate(_TO_STANDARD_ALPHABET, _IGNORED)


def _unescape(piece: bytes | bytearray) -> bytes:
    text: str = from_json(b'"' + piece + b'"', cache_strings=False)
    return text.encode()


def _digest_in_place(span: Span) -> int:
    """Hashes base64 in bounded steps. Raises ValueError for a string that must be decoded first."""
    body = span.body
    end = span.end
    head = body[span.start : span.start + _MAX_DATA_URL_HEADER]
    offset = _find_payload(head)
    if offset is None or (offset == 0 and b":" in head) or _ESCAPED_PUNCTUATION.search(head):
        raise ValueError("a remote URL, or a header that cannot be read while it is escaped")

    # Drop the padding here, or the last slice would need a slow copy.
    if body[end - 1] == ord("="):
        end -= body[end - 2 : end].count(b"=")
    hasher = xxh3_64()
    view = memoryview(body)
    start = span.start + offset
    while start < end:
        stop = _end_of_slice(span, start, end)
        if body.find(b"\\", start, stop) >= 0:
            hasher.update(_clean(_unescape(body[start:stop])))
        elif any(body.find(mark, start, stop) >= 0 for mark in _NEEDS_CLEANING):
            hasher.update(_clean(body[start:stop]))
        else:
            hasher.update(view[start:stop])
        start = stop
    return hasher.intdigest()


def _end_of_slice(span: Span, start: int, end: int) -> int:
    """Where the slice from `start` ends. It ends early to avoid cutting a JSON escape in two."""
    stop = start + _SLICE
    if stop >= end:
        return end
    escape = span.body.find(b"\\", stop - _LONGEST_ESCAPE, stop)
    return stop if escape < 0 else escape
