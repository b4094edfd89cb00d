"""Parses JSON without touching its long strings.

Nearly all of a request is base64. It is left where it lies and only the structure round it is
parsed, which saves copying megabytes in order to hash them.
"""

import json
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .top_level import TOKEN_FIELDS, split_top_level

Buffer = bytes | bytearray

LONG_STRING = 2048
MAX_STRUCTURE_BYTES = 8 * 2**20
MAX_VALUES = 100_000

# Random, so that no client's text can pass for a placeholder.
_MARK = secrets.token_hex(8)
_AFTER_A_STRING = b",:]} \t\r\n"
_BYTES_PER_CHARACTER = len(r"\ud83d\ude00")
_BACKSLASH = ord("\\")


@dataclass(frozen=True, slots=True)
class Span:
    """The inside of a JSON string in `body`, still escaped."""

    body: Buffer
    start: int
    end: int

    def decode(self, at_most: int | None = None) -> str:
        """With `at_most`, that many characters, and the rest is never read."""
        if at_most is not None:
            enough = self.start + _BYTES_PER_CHARACTER * (at_most + 1)
            for end in range(enough, min(enough + _BYTES_PER_CHARACTER, self.end)):
                with suppress(ValueError):  # it was cut inside a character
                    return _unquote(self.body[self.start : end])[:at_most]
        return _unquote(self.body[self.start : self.end])[:at_most]


def _unquote(inside: Buffer) -> str:
    text: str = json.loads(f'"{inside.decode(errors="surrogatepass")}"')
    return text


def _parse_fields(source: bytes) -> dict[str, Any]:
    document = {}
    for name, value in split_top_level(source).items():
        if _is_small(value):
            document[name] = json.loads(value)
        elif name in TOKEN_FIELDS:  # as text, the ids still give a size and a prefix
            document[name] = value[:MAX_STRUCTURE_BYTES].decode(errors="replace")
    return document


def _is_small(source: bytes) -> bool:
    if len(source) <= MAX_VALUES:
        return True
    return len(source) <= MAX_STRUCTURE_BYTES and sum(map(source.count, b",[{")) <= MAX_VALUES


Text = str | Span


class Skeleton:
    """A JSON body with a placeholder for each long string."""

    def __init__(self, body: Buffer) -> None:
        self._spans: dict[str, Span] = {}
        self.body = body
        self.size = len(body)
        if self.size > LONG_STRING:
            self._lift_long_strings()

    def parse(self) -> Any:
        """Returns the document. Raises ValueError if it is not JSON.

        Of one too intricate to read, it returns the top-level fields that routing needs and that
        are not: a prompt of a million token ids must not hide the `model` beside it.
        """
        source = self._with_placeholders() if self._spans else bytes(self.body)
        try:
            if _is_small(source):
                return json.loads(source)
            return _parse_fields(source)
        except RecursionError:
            raise ValueError("nested too deeply") from None

    def text(self, parsed: str) -> Text:
        """What a string of the parsed document stands for."""
        return self._spans.get(parsed, parsed)

    def _with_placeholders(self) -> bytes:
        pieces: list[Buffer] = []
        position = 0
        for placeholder, span in self._spans.items():
            pieces += self.body[position : span.start], placeholder.encode()
            position = span.end
        pieces.append(self.body[position:])
        return b"".join(pieces)

    def _lift_long_strings(self) -> None:
        body, length = self.body, len(self.body)
        start = body.find(b'"', 0) + 1
        if body.find(b"\0", 0, 4) >= 0:  # UTF-16 or UTF-32, where a quote is not one byte
            return
        while 0 < start < length - LONG_STRING:
            # Jump to the last quote in reach, so that many short strings cost one step.
            if (quote := body.rfind(b'"', start, start + LONG_STRING)) >= 0:
                start = quote + 1
                continue
            end = body.find(b'"', start + LONG_STRING)
            if end >= 0 and self._is_whole_string(start, end):
                self._spans[f"{_MARK}{len(self._spans)}"] = Span(body, start, end)
                self.size -= end - start
            start = end + 1

    def _is_whole_string(self, start: int, end: int) -> bool:
        """Tells a string from the gap between two strings, and from a part of one."""
        body = self.body
        return body[start] not in _AFTER_A_STRING and _BACKSLASH not in (
            body[start - 2],
            body[end - 1],
        )
