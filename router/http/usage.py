"""Reads the token counts at the end of a reply, without parsing the rest of it."""

import re
from typing import NamedTuple

_PROMPT_TOKENS = re.compile(rb'"(?:prompt|input)_tokens": ?(\d{1,9})\b')
_WITHIN = 1024


class Usage(NamedTuple):
    """An engine's own count of one request's tokens."""

    prompt: int  # the cached ones included
    cached: int = 0
    output: int = 0


def read_usage(start_of_reply: bytes, end_of_reply: bytes) -> Usage | None:
    return Usage(tokens) if (tokens := read_prompt_tokens(end_of_reply)) else None


def read_prompt_tokens(end_of_reply: bytes) -> int | None:
    """None unless the reply counts its whole prompt, as a stream does only if the client asks."""
    if (start := end_of_reply.rfind(b'"usage":')) < 0:
        return None
    usage = end_of_reply[start : start + _WITHIN]
    if b'"cache_read_input_tokens"' in usage:  # Anthropic's count leaves out the cached ones
        return None
    found = _PROMPT_TOKENS.search(usage)
    return (int(found[1]) or None) if found else None
