"""Reads the token counts in a reply, without parsing the rest of it.

A quote inside a JSON string is escaped, so an answer's text cannot look like one of these keys.
"""

import json
import re
from typing import Any, NamedTuple

# SGLang's and llama.cpp's native counts are looked for only in this many of a reply's last bytes.
_TAIL_BYTES = 256 * 1024
_LONGEST_OBJECT = 2048
_LARGEST_COUNT = 10**9

_USAGE = re.compile(rb'"usage":(?=\s*\{)')
_OBJECT = re.compile(rb"\s*\{")
_NUMBER = re.compile(rb"\s*(\d{1,9})\b")
_decode = json.JSONDecoder().raw_decode


class Usage(NamedTuple):
    """An engine's own count of one request's tokens."""

    prompt: int  # the cached ones included
    cached: int = 0
    output: int = 0


class UsageReader:
    """Finds the token counts in a reply of any size, while keeping only the reply's last bytes.

    If a count appears several times, the largest wins. A stream may repeat its counts as they grow,
    and a client must not lower them with a `usage` of its own that the engine echoes.
    """

    def __init__(self, *, is_stream: bool) -> None:
        self.size = 0
        # Many streams may be open at once, so each keeps only a few kilobytes.
        self._kept = 2 * _LONGEST_OBJECT if is_stream else _TAIL_BYTES
        self._end = bytearray()
        self._is_batch = False
        self._usage: Usage | None = None

    def feed(self, piece: bytes) -> None:
        end = self._end
        end += piece
        if len(end) > 2 * self._kept:
            self._scan(len(end) - self._kept)

    def finish(self) -> Usage | None:
        """The reply's counts, or None if it has none, as in most OpenAI streams."""
        end = bytes(self._end)
        self._scan(len(end))
        if self._usage or self._is_batch:  # in a batch, each answer has counts of its own
            return self._usage
        return _sglang_usage(end) or _llama_cpp_usage(end)

    def _scan(self, stop: int) -> None:
        """Reads the counts that begin before `stop`, and drops those bytes."""
        if not self.size:
            self._is_batch = self._end.startswith(b"[")
        for found in _USAGE.finditer(self._end):
            if found.start() < stop and (usage := _usage_from(_object_at(self._end, found.end()))):
                self._usage = Usage(*map(max, usage, self._usage or usage))
        self._end = self._end[stop:]
        self.size += stop


def read_usage(reply: bytes) -> Usage | None:
    reader = UsageReader(is_stream=False)
    reader.feed(reply)
    return reader.finish()


def _usage_from(fields: dict[str, Any]) -> Usage | None:
    if isinstance(tokens := fields.get("tokens"), dict):  # Cohere nests its counts here
        fields = fields | tokens
    details = fields.get("prompt_tokens_details") or fields.get("input_tokens_details")
    cached = _count((details if isinstance(details, dict) else fields).get("cached_tokens"))
    prompt = _count(fields.get("prompt_tokens") or fields.get("input_tokens"))
    if "prompt_tokens" not in fields:
        # Anthropic's `input_tokens` leaves out what was read from the cache or written to it.
        read = _count(fields.get("cache_read_input_tokens"))
        prompt += read + _count(fields.get("cache_creation_input_tokens"))
        cached += read
    output = _count(fields.get("completion_tokens") or fields.get("output_tokens"))
    return _checked(prompt, cached, output)


def _sglang_usage(text: bytes) -> Usage | None:
    """Reads a reply to SGLang's `/generate`, where long lists may lie between the counts."""
    if (start := text.rfind(b'"meta_info":')) < 0:
        return None

    def count(key: bytes) -> int:
        at = text.find(key, start)
        return int(found[1]) if at >= 0 and (found := _NUMBER.match(text, at + len(key))) else 0

    return _checked(
        *map(count, (b'"prompt_tokens":', b'"cached_tokens":', b'"completion_tokens":'))
    )


def _llama_cpp_usage(text: bytes) -> Usage | None:
    """Reads llama.cpp's `timings`. It needs `cache_n`, since `prompt_n` omits cached tokens."""
    at = text.rfind(b'"timings":')
    if at < 0 or "cache_n" not in (timings := _object_at(text, at + len(b'"timings":'))):
        return None
    cached = _count(timings["cache_n"])
    computed = _count(timings.get("prompt_n"))
    return _checked(cached + computed, cached, _count(timings.get("predicted_n")))


def _object_at(text: bytes | bytearray, at: int) -> dict[str, Any]:
    """Parses the JSON object that starts at `at`. Returns an empty dict if none does."""
    if not (brace := _OBJECT.match(text, at)):
        return {}
    try:
        # Latin-1 can decode a slice that ends inside a character, and the keys are ASCII.
        fields: dict[str, Any] = _decode(
            text[brace.end() - 1 : at + _LONGEST_OBJECT].decode("latin-1")
        )[0]
    except (ValueError, RecursionError):
        return {}
    return fields


def _count(value: object) -> int:
    return int(value) if isinstance(value, (int, float)) and 0 < value < _LARGEST_COUNT else 0


def _checked(prompt: int, cached: int, output: int) -> Usage | None:
    return Usage(prompt, min(cached, prompt), output) if prompt or output else None
