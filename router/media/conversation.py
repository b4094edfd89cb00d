"""Finds the part of a conversation that every later turn repeats."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from xxhash import xxh3_64

from .skeleton import Skeleton, Span

_TEXT_READ = 65_536  # characters; texts that share so long a prefix belong together anyway
_FROM_THE_MODEL = ("function_call", "computer_call", "reasoning")


@dataclass(slots=True)
class Opening:
    """All that comes before the model's first turn."""

    turns: list[Any]
    text: int | None
    is_answered: bool


def read_opening(document: dict[str, Any], skeleton: Skeleton) -> Opening:
    messages = document.get("messages", document.get("input"))
    if not isinstance(messages, list):
        messages = [{"content": messages}]
    opening = list(takewhile(lambda turn: not is_answer(turn), messages))
    # Not the system prompt: it may hold the time, and it tells no two conversations apart.
    turns = (turn for turn in opening if type(turn) is dict and turn.get("role", "user") == "user")
    hasher = None
    for text in (text for turn in turns for text in _texts(turn, skeleton)):
        if hasher is None:
            hasher = xxh3_64(b"text:")
        else:
            hasher.update(b"\0")
        hasher.update(text.encode(errors="surrogatepass"))
    return Opening(opening, hasher and hasher.intdigest(), len(opening) < len(messages))


def is_answer(turn: Any) -> bool:
    return type(turn) is dict and (
        turn.get("role") == "assistant" or turn.get("type") in _FROM_THE_MODEL
    )


def _texts(turn: dict[str, Any], skeleton: Skeleton) -> Iterator[str]:
    content = turn.get("content")
    for part in content if type(content) is list else [content]:
        if type(parsed := part.get("text") if type(part) is dict else part) is str:
            text = skeleton.text(parsed)
            yield text.decode(_TEXT_READ) if isinstance(text, Span) else text[:_TEXT_READ]
