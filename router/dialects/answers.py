"""The status that an engine means when it fails inside a 200.

A stream's 200 is sent before the engine has the request, so a failure comes as its first event. An
engine that is stopping or paused ends requests as aborted, which means "busy": try another.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..http.errors import Refusal

OK, FAILED, BUSY = 200, 500, 503

_AT_ONCE = 2  # seconds

_FIELD = re.compile(rb"^(data|error):(.*)", re.MULTILINE)
_MAY_BE_ABORTED = re.compile(rb'"(?:abort"|cancelled"|failed"|output_tokens": ?0\b)')
# Only chat keeps an engine's 503. Other APIs put its text in a 400, or in a failed response.
_SAYS_BUSY = re.compile(
    r"(?:The request queue is full|Request waiting timeout reached|Generation (?:aborted|is paused)"
    r"|The engine (?:is currently busy|has reached its prefill token backlog)|Aborted\b"
    r"|The request is aborted by a higher priority request)"
)
_EARNED_503 = re.compile(rb"Request running timeout reached|Using priority is disabled")
_TOO_LONG = re.compile(
    rb"maximum (?:context|model) length|the model's context length|max_model_len"
)
_ANTHROPIC_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": BUSY,
}
# Events of the Responses and Anthropic APIs that come before the model has produced anything.
_PREAMBLE = ("response.created", "response.queued", "response.in_progress", "message_start", "ping")


def status_of_events(events: bytes) -> int | None:
    """By the first of these whole events that has output or an end. None if none has yet."""
    return next(filter(None, map(_status_of_event, _parse(events))), None)


def failure_in(events: bytes) -> int | None:
    """The status that the first error among these whole events stands for."""
    return next(filter(None, map(_failure, _parse(events))), None)


def status_of_answer(body: bytes) -> int:
    """Of a 200 that is not streamed."""
    if not _MAY_BE_ABORTED.search(body):
        return OK
    match answer := _load(body):
        case {"choices": [_, *_] as choices} if all(map(_is_aborted, choices)):
            return BUSY
        case {"object": "response", "status": "cancelled"} if not any(_texts(answer.get("output"))):
            return BUSY
        case {"object": "response", "status": "failed"} if not any(_texts(answer.get("output"))):
            return _status_of_error(answer.get("error"))
        case {"type": "message", "usage": {"output_tokens": 0}} if _is_empty_turn(answer):
            return BUSY
        case {"meta_info": _} if _is_aborted(answer):
            return BUSY
    return OK


def status_of_refusal(status: int, body: bytes) -> int:
    """Of a reply that is not a 200."""
    # vLLM's 500 for each new request while it finishes its others, with `/health` still 200.
    if status == FAILED and b"cannot schedule new futures after shutdown" in body:
        return BUSY
    return BUSY if status == 400 and _failure(_load(body)) == BUSY else status


def is_caused_by_request(reply: bytes, seconds: float) -> bool:
    """Whether a 503 that took this long is the request's own, so that waiting would not help.

    An engine that has no room says so at once, or else says why.
    """
    if _EARNED_503.search(reply):
        return True
    text = reply.decode(errors="replace")
    return seconds >= _AT_ONCE and not (_SAYS_BUSY.search(text) or _MAY_BE_ABORTED.search(reply))


def is_cache_miss(reply: bytes) -> bool:
    """vLLM's error for a `uuid` that has no payload and is not in its cache."""
    return b"Cache miss for " in reply and b"data is not provided" in reply


def is_too_long(status: int, reply: bytes) -> bool:
    """Whether it is the error for a request that does not fit the engine's context."""
    return status == 400 and bool(_TOO_LONG.search(reply))


def as_refusal(status: int, reply: bytes) -> Refusal:
    """A reply that is no stream, for a client whose stream has already begun."""
    match _load(reply):
        case {"error": {"message": str(message)}} | {"message": str(message)} if status >= 400:
            return Refusal(status, "engine_error", message)
    message = f"The engine answered {status}, and not with a stream."
    return Refusal(status if status >= 400 else 502, "engine_error", message)


def _parse(events: bytes) -> Iterator[Any]:
    """Leaves out comments, which an engine may go on sending while its model hangs."""
    for name, value in _FIELD.findall(events.replace(b"\r", b"\n")):
        yield {"error": _load(value)} if name == b"error" else _load(value)


def _load(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _failure(event: Any) -> int | None:
    match event:
        case {"error": error} if error:
            return _status_of_error(error)
        case {"type": "error"} | {"object": "error"}:
            return _status_of_error(event)
        case {"type": "response.failed", "response": dict(response)}:
            return _status_of_error(response.get("error"))
    return None


def _status_of_event(event: Any) -> int | None:
    if failure := _failure(event):
        return failure
    match event:
        case {"type": str(kind)} if kind in _PREAMBLE:
            return None
        case {"response": {"status": "cancelled"}}:
            return BUSY
        case {"type": "message_delta", "delta": dict(delta)} if not delta.get("stop_reason"):
            return BUSY
        case {"type": "message_delta", "delta": dict(delta), "usage": {"output_tokens": 0}}:
            return BUSY if _is_empty_turn(delta) else OK
        case {"choices": [dict() as choice, *_]} if not _has_output(choice):
            return BUSY if _is_aborted(choice) else OK if choice.get("finish_reason") else None
        case {"meta_info": _} if _is_aborted(event):
            return BUSY
    return OK


def _status_of_error(error: Any) -> int:
    match error:
        case {"message": str(message)} if _SAYS_BUSY.match(message):
            return BUSY
        case {"code": int(code)} if 400 <= code < 600:
            return code
        case {"type": str(kind)}:
            return _ANTHROPIC_STATUSES.get(kind, FAILED)
    return FAILED


def _is_empty_turn(message: dict[str, Any]) -> bool:
    """With no output tokens, since even an empty answer takes the one that ends it."""
    has_text = any(_texts([{"content": message.get("content") or []}]))
    return message.get("stop_reason") in (None, "end_turn") and not has_text


def _is_aborted(choice: Any) -> bool:
    """Whether it was aborted with nothing generated."""
    match choice:
        case {"finish_reason": "abort"}:
            return not _has_output(choice)
        case {"meta_info": {"finish_reason": {"type": "abort"} as reason}}:  # SGLang's own API
            return not _has_output(choice) and reason.get("status_code") != 400
    return False


def _has_output(choice: dict[str, Any]) -> bool:
    message = choice.get("delta") or choice.get("message")
    if isinstance(message, dict) and any(message[name] for name in message.keys() - {"role"}):
        return True
    return any(choice.get(name) for name in ("text", "token_ids", "output_ids"))


def _texts(output: Any) -> Iterator[Any]:
    """What each item of a response holds. vLLM may list an empty message when it has nothing."""
    for item in output if isinstance(output, list) else ():
        match item:
            case {"content": list(parts)}:
                yield from (part.get("text") if isinstance(part, dict) else part for part in parts)
            case _:
                yield item
