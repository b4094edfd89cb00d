"""Prompts made of named pieces, as real request bodies and as what an engine makes of those."""

import json
import struct
from base64 import b64encode
from collections.abc import Sequence
from itertools import groupby
from math import isqrt
from random import Random
from typing import Literal, NamedTuple

from xxhash import xxh3_64_intdigest

from limpet.router.media.hints import read_hints
from limpet.tools.simulator.traffic import Part, Request

_PATCH = 28
_VIDEO_BYTES_PER_TOKEN = (15, 45)  # a codec's luck, so that a video's length says only so much


class Piece(NamedTuple):
    """Pieces with one name have the same content."""

    name: str
    tokens: int
    kind: Literal["text", "image", "video"] = "text"
    role: Literal["system", "user", "assistant"] = "user"


def request_of(
    pieces: Sequence[Piece], answer_tokens: int, *, is_streamed: bool, **fields: object
) -> Request:
    hints = read_hints(body_of(pieces, stream=is_streamed, **fields))
    return Request(parts_of(pieces), answer_tokens, hints)


def parts_of(pieces: Sequence[Piece]) -> list[Part]:
    parts, prefix = [], 0
    for piece in pieces:
        key = xxh3_64_intdigest(piece.name.encode())
        prefix = xxh3_64_intdigest(piece.name.encode(), seed=prefix)
        media = None if piece.kind == "text" else key
        parts.append(Part(prefix, piece.tokens, media, is_video=piece.kind == "video"))
    return parts


def body_of(pieces: Sequence[Piece], **fields: object) -> bytes:
    messages = [
        {"role": role, "content": list(map(_content, turn))}
        for role, turn in groupby(pieces, key=lambda piece: piece.role)
    ]
    return json.dumps({"model": "stand-in", "messages": messages, **fields}).encode()


def _content(piece: Piece) -> dict[str, object]:
    word = f"{xxh3_64_intdigest(piece.name.encode()):016x} "
    if piece.kind == "text":
        length = 4 * piece.tokens
        return {"type": "text", "text": (word * (length // len(word) + 1))[:length]}
    if piece.kind == "image":
        width = _PATCH * isqrt(piece.tokens)
        size = struct.pack(">II", width, piece.tokens * _PATCH**2 // width)
        file = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + size + word.encode()
    else:
        length = piece.tokens * Random(word).randint(*_VIDEO_BYTES_PER_TOKEN)
        file = word.encode() * (length // len(word) + 1)
    url = f"data:{piece.kind}/x;base64,{b64encode(file).decode()}"
    return {"type": f"{piece.kind}_url", f"{piece.kind}_url": {"url": url}}
