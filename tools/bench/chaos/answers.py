"""The one right answer to a body. An engine writes it, and a client knows what to expect."""

import json
from typing import NamedTuple, Self

from xxhash import xxh3_64_hexdigest

# What an engine says when it lacks a named file: vLLM's usual words, or none that give it away.
CACHE_MISS = "Cache miss for image at index 0 but data is not provided."
DISGUISED_MISS = "The stand-in has lost something."

_OPENING = b'{"metadata":{"script":"'
_EVENT = b'data: {"object":"chat.completion.chunk","choices":[{"index":0,"delta":{%b}}]}\n\n'
_ROLE = _EVENT % b'"role":"assistant"'
_TOKEN = _EVENT % b'"content":"%b %d"'
_DONE = b"data: [DONE]\n\n"
_WHOLE = (
    b'{"object":"chat.completion","choices":[{"index":0,"message":{"role":"assistant",'
    b'"content":"%b"},"finish_reason":"stop"}],"usage":{"prompt_tokens":%d,"completion_tokens":%d}}'
)


class Script(NamedTuple):
    """What a body asks of its engine. It opens the body, so that no engine need parse JSON."""

    number: int
    is_streamed: bool
    tokens: int = 8
    padding: int = 0  # bytes in each token
    writes: int = 3  # of a stream
    pause_ms: int = 10  # before each write

    def opening(self) -> bytes:
        return _OPENING + b'%d %d %d %d %d %d"},' % self

    @classmethod
    def of(cls, body: bytes) -> Self:
        start = _own_part(body) + len(_OPENING) - 1
        fields = body[start : body.index(b'"', start)].split()
        number, is_streamed, *rest = map(int, fields)
        return cls(number, bool(is_streamed), *rest)


def _own_part(body: bytes) -> int:
    """Where the client's fields begin. A router puts those that scope a named client first."""
    return body.index(_OPENING[1:])


def answer_to(script: Script, body: bytes) -> bytes:
    """Each token of a stream holds the request's number, its body's digest and its own place."""
    digest = xxh3_64_hexdigest(memoryview(body)[_own_part(body) :])
    mark = b"%d %b%b" % (script.number, digest.encode(), b"." * script.padding)
    if not script.is_streamed:
        return _WHOLE % (mark, 100 + len(body) // 1000, script.tokens)
    return b"".join([_ROLE, *[_TOKEN % (mark, place) for place in range(script.tokens)], _DONE])


def end_of_first_token(stream: bytes) -> int:
    return stream.index(b"\n\n", len(_ROLE)) + 2


def error_for(script: Script, status: int, message: str = "The stand-in is sick.") -> bytes:
    error = {"message": message, "code": status, "request": script.number}
    return json.dumps({"error": error}).encode()
