"""Finds what the model wrote, and why it stopped, in the reply of any API.

A reply is known by its shape and not by its route, since `/invocations` may give any of them.
"""

import json
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple


class Ending(Enum):
    """Why the model stopped writing."""

    FINISHED = auto()
    TOKEN_LIMIT = auto()
    REPETITION = auto()
    ABORTED = auto()
    QUEUED = auto()
    # vLLM reports an aborted request as complete on Cohere's API, and mostly on Responses too.
    FINISHED_OR_ABORTED = auto()


class Generation(NamedTuple):
    """One of the answers in a reply. Its text leaves out the model's reasoning."""

    ending: Ending
    text: str
    tool_arguments: Sequence[str] = ()


_ENDINGS = {
    # Chat and completions
    "length": Ending.TOKEN_LIMIT,
    "repetition": Ending.REPETITION,
    "abort": Ending.ABORTED,
    "error": Ending.ABORTED,
    # Responses
    "completed": Ending.FINISHED_OR_ABORTED,
    "incomplete": Ending.TOKEN_LIMIT,
    "cancelled": Ending.ABORTED,
    "failed": Ending.ABORTED,
    "queued": Ending.QUEUED,
    "in_progress": Ending.QUEUED,
    # Anthropic
    "max_tokens": Ending.TOKEN_LIMIT,
    "model_context_window_exceeded": Ending.TOKEN_LIMIT,
    # Cohere
    "COMPLETE": Ending.FINISHED_OR_ABORTED,
    "MAX_TOKENS": Ending.TOKEN_LIMIT,
    "ERROR": Ending.ABORTED,
    "TIMEOUT": Ending.ABORTED,
    # llama.cpp
    "limit": Ending.TOKEN_LIMIT,
}


def generations_in(reply: Any) -> Iterator[Generation]:
    """A reply that the model did not write, such as an embedding, has none."""
    # SGLang and llama.cpp answer a list of prompts with a list of replies.
    for each in _objects(reply if isinstance(reply, list) else [reply]):
        match each:
            case {"choices": choices}:
                yield from map(_from_choice, _objects(choices))
            case {"output": list(), "status": _}:
                yield _from_response(each)
            case {"type": "message"}:
                yield _from_message(each)
            case {"finish_reason": _}:  # Cohere's reply is like one choice
                yield _from_choice(each)
            case {"meta_info": {"finish_reason": {"type": reason}}}:  # SGLang's own API
                yield Generation(_ending(reason), _text(each.get("text")))
            case {"stop_type": reason}:  # llama.cpp's own API
                yield Generation(_ending(reason), _text(each.get("content")))


def _from_choice(choice: dict[str, Any]) -> Generation:
    ending = _ending(choice.get("finish_reason"))
    if not isinstance(message := choice.get("message"), dict):
        return Generation(ending, _text(choice.get("text")))
    functions = _objects([call.get("function") for call in _objects(message.get("tool_calls"))])
    arguments = [_text(function.get("arguments")) for function in functions]
    return Generation(ending, _text(message.get("content")), arguments)


def _from_response(response: dict[str, Any]) -> Generation:
    items = _objects(response["output"])
    text = "".join(_text(each.get("content")) for each in items if each.get("type") == "message")
    calls = (each for each in items if each.get("type") == "function_call")
    ending = _ending(response["status"])
    if ending is not Ending.QUEUED and not items and _took_no_tokens(response):
        ending = Ending.ABORTED
    return Generation(ending, text, [_text(call.get("arguments")) for call in calls])


def _from_message(message: dict[str, Any]) -> Generation:
    blocks = _objects(message.get("content"))
    arguments = [json.dumps(each.get("input")) for each in blocks if each.get("type") == "tool_use"]
    text = _text(blocks)
    reason = message.get("stop_reason")
    # After an abort, vLLM gives no reason, and SGLang gives an empty turn.
    is_aborted = not reason or (not (text or arguments) and _took_no_tokens(message))
    return Generation(Ending.ABORTED if is_aborted else _ending(reason), text, arguments)


def _took_no_tokens(reply: dict[str, Any]) -> bool:
    """Even an empty answer takes the token that ends it."""
    return isinstance(usage := reply.get("usage"), dict) and usage.get("output_tokens") == 0


def _ending(reason: Any) -> Ending:
    return _ENDINGS.get(_text(reason), Ending.FINISHED)


def _text(content: Any) -> str:
    """Takes a string, or a list of parts."""
    if isinstance(content, str):
        return content
    return "".join(text for part in _objects(content) if isinstance(text := part.get("text"), str))


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
