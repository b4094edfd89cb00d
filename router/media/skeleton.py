"""Parses a JSON body without copying its long strings.

Nearly all of a request with media is base64. Each long string stays in the body, as a `Span`, and
only the structure around it is parsed. That saves copying megabytes just to hash them.
"""

import codecs
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
Buffer = bytes | bytearray
Piece = bytes | bytearray | memoryview
LONG_STRING = 2048
MAX_STRUCTURE_BYTES = 8 * 2**20
MAX_VALUES = 100_000
# Random, so that no client's text can pass for a placeholder.
_MARK = secrets.token_hex(8)
_AFTER_A_STRING = b",:]} \t\r\n"
_BYTES_PER_CHARACTER = len(r"\ud83d\ude00")
_BACKSLASH = ord("\\")
_CHUNK = 2**20
# The closing quote is optional, or each quote of a string that never ends would be a fresh search.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode
# Half of a surrogate pair is valid to an engine's JSON parser, but not to msgspec. JavaScript
# writes one when a text is cut inside an emoji.
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F]..)"
)

# The top-level fields that routing reads. `_routing_fields` skips all others.
_NAMES = (
    *("model", "background", "request_id", "previous_response_id", "prompt_cache_key"),
    *("messages", "input", "features", "images", "image_data", "video_data", "audio_data"),
    *("stream", "cache_salt", "prompt", "token_ids", "input_ids", "session_id"),
)
_ALL = msgspec.json.Decoder(dict[str, msgspec.Raw])
_FOR_ROUTING = msgspec.json.Decoder(
    msgspec.defstruct("Fields", [(name, msgspec.Raw, msgspec.Raw()) for name in _NAMES])
)


@dataclass(frozen=True, slots=True)
class Span:
    """The inside of a JSON string in `body`, still escaped. Bad escapes raise ValueError."""

    body: Buffer
    start: int
    end: int

    def decode(self, at_most: int) -> str:
        """Returns the first `at_most` characters, without reading the rest."""
        return self._decode_from(self.start, _BYTES_PER_CHARACTER * (at_most + 1))[0][:at_most]

    def chunks(self) -> Iterator[str]:
        """Yields all of the text in pieces, so that no whole copy is ever held."""
        position = self.start
        while position < self.end:
            text, position = self._decode_from(position, _CHUNK)
            yield text

    def as_json(self) -> tuple[bytes | slice, ...]:
        """The string with its quotes. A slice is a range of the body."""
        return (slice(self.start - 1, self.end + 1),)

    def _decode_from(self, start: int, size: int) -> tuple[str, int]:
        *ends, last = (min(start + size + n, self.end) for n in range(_BYTES_PER_CHARACTER))
        for end in ends if last < self.end else ():
            with suppress(ValueError):  # it was cut inside a character
                return self._unescape(self.body[start:end]), end
        return self._unescape(self.body[start:last]), last

    def _unescape(self, inside: Buffer) -> str:
        text: str = json.loads(f'"{inside.decode(errors="surrogatepass")}"')
        return text


class _Bulk(Span):
    """The JSON of an array too long to parse, such as token ids. Routing treats it as text."""

    def as_json(self) -> tuple[bytes | slice, ...]:
        return (bytes(self.body),)

    def _unescape(self, inside: Buffer) -> str:
        return inside.decode(errors="replace")


Text = str | Span


def slot_mark(number: int) -> str:
    """A string that `Skeleton.dump` replaces with the caller's own object."""
    return f"{_MARK}-{number}"


class Skeleton:
    """A JSON body with a placeholder for each long string."""

    # A tool that puts short stand-ins in the place of files sets their real sizes here.
    media_sizes: Mapping[str, Any] = {}

    def __init__(self, body: Buffer) -> None:
        self._spans: dict[str, Span] = {}
        self.body = body
        self.structure = body  # what `parse` read: the body without its long strings
        # These are by a payload's parsed string, so that none is hashed twice.
        self.media_keys: dict[str, int] = {}
        self.size = len(body)  # the bytes to parse, which leaves out the long strings
        self.is_whole = True  # False once `parse` has had to leave something out
        self.is_bulky = False  # True once `parse` has found too many values to parse them all
        if self.size > LONG_STRING:
            self._lift_long_strings()

    @property
    def strings(self) -> list[Span]:
        """The long strings that have a placeholder."""
        return [span for span in self._spans.values() if type(span) is Span]

    @property
    def working_memory(self) -> int:
        """The most memory that `parse` and `dump` take. 3 bytes of JSON can become 100."""
        return 3 * self.size + min(40 * self.size, 16 * MAX_STRUCTURE_BYTES)

    def parse(self) -> dict[str, Any]:
        """Returns the document. Raises ValueError unless the body is a JSON object.

        If the body has too many values to parse, only its smaller fields are parsed. That way a
        prompt of a million token ids does not hide the `model` beside it.
        """
        source = self.structure = self._with_placeholders() if self._spans else self.body
        try:
            document = json.loads(source) if _is_small(source) else self._parse_fields(source)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        if type(document) is not dict:
            raise ValueError("it is not an object")
        return document

    def text(self, parsed: str) -> Text:
        """Returns the `Span` behind a placeholder. Any other parsed string is returned as it is."""
        return self._spans.get(parsed, parsed)

    def dump(self, value: Any, slots: Sequence[T] = ()) -> list[bytes | slice | T]:
        """The JSON of the document or a part of it. Each long string is a range of the body.

        Where the value holds `slot_mark(n)`, the result has `slots[n]`.
        """
        if type(value) is str and value in self._spans:
            return [*self._spans[value].as_json()]
        # Half an emoji cannot be UTF-8, and Python's escape for it is also JSON's.
        first, *others = (
            _encode(value).encode(errors="backslashreplace").split(b'"' + _MARK.encode())
        )
        pieces: list[bytes | slice | T] = [first]
        for other in others:
            number, _, rest = other.partition(b'"')
            if number.startswith(b"-"):
                pieces += slots[int(number[1:])], rest
            else:
                pieces += (*self._spans[_MARK + number.decode()].as_json(), rest)
        return pieces

    def _parse_fields(self, source: Buffer) -> dict[str, Any]:
        """Parses top-level fields, shortest first, while their total stays within the limits."""
        self.is_bulky = True
        fields = _all_fields(source) if source.count(b":") <= MAX_VALUES else None
        if fields is None:
            fields = _routing_fields(source)
            self.is_whole = False
        document: dict[str, Any] = dict.fromkeys(fields)
        spare_bytes = MAX_STRUCTURE_BYTES
        spare_values = MAX_VALUES
        for name, value in sorted(fields.items(), key=lambda field: len(field[1])):
            if len(value) <= spare_bytes and (values := _count_values(value)) <= spare_values:
                spare_bytes = spare_bytes - len(value)
                spare_values = spare_values - values
                document[name] = json.loads(value)
            elif value.startswith(b"[") and b"{" not in value and _MARK.encode() not in value:
                document[name] = self._add_span(_Bulk(value, 0, len(value)))
            else:
                self.is_whole = False
        return document

    def _add_span(self, span: Span) -> str:
        self._spans[placeholder := f"{_MARK}{len(self._spans)}"] = span
        return placeholder

    def _with_placeholders(self) -> bytes:
        pieces: list[Buffer] = []
        position = 0
        for placeholder, span in self._spans.items():
            pieces += self.body[position : span.start], placeholder.encode()
            position = span.end
        pieces.append(self.body[position:])
        return b"".join(pieces)

    def _lift_long_strings(self) -> None:
        body = self.body
        length = len(self.body)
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
                self._add_span(Span(body, start, end))
                self.size -= end - start
            start = end + 1

    def _is_whole_string(self, start: int, end: int) -> bool:
        """Tells a string from the gap between two strings, and from a part of one."""
        body = self.body
        has_escaped_quote = _BACKSLASH in (body[start - 2], body[end - 1])
        return body[start] not in _AFTER_A_STRING and not has_escaped_quote


def chunks_of(text: Text) -> Iterator[bytes]:
    """Yields the text's UTF-8 in pieces, with its JSON escapes undone."""
    for chunk in text.chunks() if isinstance(text, Span) else (text,):
        yield chunk.encode(errors="surrogatepass")


def _count_values(source: Buffer) -> int:
    """An upper bound on this JSON's values. If that is over the limit, it skips the strings."""
    if (count := sum(map(source.count, b",[{"))) <= MAX_VALUES:
        return count
    return sum(map(_STRING.sub(b"", source, 2 * MAX_VALUES).count, b",[{"))


def _is_small(source: Buffer) -> bool:
    if len(source) <= MAX_VALUES:
        return True
    return len(source) <= MAX_STRUCTURE_BYTES and _count_values(source) <= MAX_VALUES


def _all_fields(source: bytes | bytearray) -> dict[str, bytes] | None:
    """The exact JSON text of each top-level field, or None if `source` is not a valid object."""
    try:
        return {name: bytes(value) for name, value in _ALL.decode(_without_bom(source)).items()}
    except ValueError:
        return None


def _routing_fields(source: bytes | bytearray) -> dict[str, bytes]:
    """The JSON text of the fields in `_NAMES`, with lone surrogates replaced. Raises ValueError."""
    strict = _LONE_SURROGATE.sub(rb"\\ufffd", _without_bom(source))
    fields = msgspec.structs.asdict(_FOR_ROUTING.decode(strict))
    return {name: bytes(value) for name, value in fields.items() if len(value)}


def _without_bom(source: bytes | bytearray) -> memoryview:
    start = len(codecs.BOM_UTF8) if source.startswith(codecs.BOM_UTF8) else 0
    return memoryview(source)[start:]
