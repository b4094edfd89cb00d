"""Reads the token counts in a reply, without parsing the rest of it.

A quote inside a JSON string is escaped, so an answer's text cannot look like one of these keys.
"""

import json
import re
from typing import Any, NamedTuple

# The counts are nearly always last, and the search stops at them. It may have to go this far,
# since vLLM puts the prompt's token ids after them, and a reranker its results.
SEARCHED = 256 * 1024
_LONGEST_OBJECT = 2048
_MOST_NULLS = 3  # a stream may have `"usage": null` in the events that follow its counts
_LARGEST_COUNT = 10**9

_OBJECT = re.compile(rb"\s*\{")
_NUMBER = re.compile(rb"\s*(\d{1,9})\b")
_decode = json.JSONDecoder().raw_decode


class Usage(NamedTuple):
    """An engine's own count of one request's tokens."""

    prompt: int  # the cached ones included
    cached: int = 0
    output: int = 0


def read_usage(start_of_reply: bytes, end_of_reply: bytes) -> Usage | None:
    """None if the reply counts no tokens, as an OpenAI stream does not unless the client asks."""
    end = end_of_reply[-SEARCHED:]
    usage = _last_usage(end)
    if usage and usage.prompt:
        return usage
    if first := _first_usage(start_of_reply):
        # Anthropic's stream counts the prompt in its first event, and the output at its end.
        return first._replace(output=usage.output) if usage else first
    if start_of_reply.startswith(b"["):  # a batch, in which each answer has counts of its own
        return None
    return usage or _sglang_usage(end) or _llama_cpp_usage(end)


def _last_usage(text: bytes) -> Usage | None:
    at = len(text)
    for _ in range(1 + _MOST_NULLS):
        if (at := text.rfind(b'"usage":', 0, at)) < 0:
            break
        if fields := _object_at(text, at + len(b'"usage":')):
            return _usage_from(fields)
    return None


def _first_usage(text: bytes) -> Usage | None:
    at = text.find(b'"usage":', 0, SEARCHED)
    return _usage_from(_object_at(text, at + len(b'"usage":'))) if at >= 0 else None


def _usage_from(fields: dict[str, Any]) -> Usage | None:
    if isinstance(tokens := fields.get("tokens"), dict):  # Cohere's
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
    """From its own `/generate`, where long lists of logprobs may lie between the counts."""
    if (start := text.rfind(b'"meta_info":')) < 0:
        return None

    def count(key: bytes) -> int:
        at = text.find(key, start)
        return int(found[1]) if at >= 0 and (found := _NUMBER.match(text, at + len(key))) else 0

    return _checked(
        *map(count, (b'"prompt_tokens":', b'"cached_tokens":', b'"completion_tokens":'))
    )


def _llama_cpp_usage(text: bytes) -> Usage | None:
    """Its `prompt_n` is only what it computed, so without `cache_n` the prompt is unknown."""
    at = text.rfind(b'"timings":')
    if at < 0 or "cache_n" not in (timings := _object_at(text, at + len(b'"timings":'))):
        return None
    cached, computed = _count(timings["cache_n"]), _count(timings.get("prompt_n"))
    return _checked(cached + computed, cached, _count(timings.get("predicted_n")))


def _object_at(text: bytes, at: int) -> dict[str, Any]:
    """Empty if something else is there."""
    if not (opening := _OBJECT.match(text, at)):
        return {}
    try:
        # Latin-1 takes a slice that ends inside a character, and the keys that matter are ASCII.
        fields: dict[str, Any] = _decode(
            text[opening.end() - 1 : at + _LONGEST_OBJECT].decode("latin-1")
        )[0]
    except (ValueError, RecursionError):
        return {}
    return fields


def _count(value: object) -> int:
    return int(value) if isinstance(value, (int, float)) and 0 < value < _LARGEST_COUNT else 0


def _checked(prompt: int, cached: int, output: int) -> Usage | None:
    return Usage(prompt, min(cached, prompt), output) if prompt or output else None
