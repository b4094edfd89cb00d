"""Reads and writes JSON with msgspec, and with Python's own slower module what msgspec refuses.

`json.dumps` writes two things that msgspec does not take: NaN or Infinity, and half of a surrogate
pair, which is what is left of an emoji when a text is cut inside it.
"""

import json
from functools import partial
from math import isfinite
from typing import Any

import msgspec

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class _NotFinite(float):
    """msgspec would write such a float as null, but it refuses a subclass."""


def read_json(text: bytes, *, allow_nan: bool = True) -> Any:
    """Raises ValueError or RecursionError."""
    try:
        return _decode(text)
    except msgspec.DecodeError:
        read_float = partial(_read_float, allow_nan=allow_nan)
        return json.loads(text.decode(), parse_constant=read_float, parse_float=read_float)


def write_json(value: Any) -> bytes:
    """Loses nothing: `read_json` gives the same value back."""
    try:
        return _encode(value)
    except (UnicodeEncodeError, TypeError):
        # Python's escape for half of a surrogate pair is also JSON's.
        return _dumps(value).encode(errors="backslashreplace")


def write_request(body: Any) -> bytes:
    """Like `write_json`, but in text that an engine can tokenize."""
    try:
        return _encode(body)
    except (UnicodeEncodeError, TypeError):
        return well_formed(_dumps(body)).encode()


def well_formed(text: str) -> str:
    """Puts U+FFFD in place of each half of a surrogate pair, which no tokenizer takes."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _read_float(text: str, *, allow_nan: bool) -> float:
    if isfinite(number := float(text)):
        return number
    if not allow_nan:
        raise ValueError(f"{text} is not a number that JSON has")
    return _NotFinite(number)
