"""Finds the part of a conversation that every later turn repeats."""

from dataclasses import dataclass
from typing import Any

from .digest import digest_text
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
    opening: list[Any] = []
    texts: list[str] = []
    for turn in messages:
        if is_answer(turn):
            break
        opening.append(turn)
        # Not the system prompt: it may hold the time, and it tells no two conversations apart.
        if type(turn) is dict and turn.get("role", "user") == "user":
            texts += _texts(turn, skeleton)
    key = digest_text("text", "\0".join(texts)) if texts else None
    return Opening(opening, key, len(opening) < len(messages))


def is_answer(turn: Any) -> bool:
    return type(turn) is dict and (
        turn.get("role") == "assistant" or turn.get("type") in _FROM_THE_MODEL
    )


def _texts(turn: dict[str, Any], skeleton: Skeleton) -> list[str]:
    texts, content = [], turn.get("content")
    for part in content if type(content) is list else [content]:
        if type(parsed := part.get("text") if type(part) is dict else part) is str:
            text = skeleton.text(parsed)
            texts.append(text.decode(_TEXT_READ) if isinstance(text, Span) else text[:_TEXT_READ])
    return texts
