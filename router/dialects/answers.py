"""Works out what an engine's reply really means, since its HTTP status may not say.

A stream's 200 is sent before the engine has the request, so a failure comes as its first event. An
engine that is stopping or paused ends requests as aborted, which means "busy": try another.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..http.errors import Refusal

OK = 200
FAILED = 500
BUSY = 503

_QUICK_REFUSAL_SECONDS = 2

_FIELD = re.compile(rb"^(data|error):(.*)", re.MULTILINE)
_MAY_BE_ABORTED = re.compile(rb'"(?:abort"|cancelled"|failed"|output_tokens": ?0\b)')
# Only the chat API passes on an engine's 503. Others put its text in a 400 or a failed response.
_SAYS_BUSY = re.compile(
    r"(?:The request queue is full|Request waiting timeout reached|Generation (?:aborted|is paused)"
    r"|The engine (?:is currently busy|has reached its prefill token backlog)|Aborted\b"
    r"|The request is aborted by a higher priority request)"
)
_CAUSED_BY_REQUEST = re.compile(rb"Request running timeout reached|Using priority is disabled")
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
    """The status meant by the first event with output, an error or an end. None if none has any."""
    return next(filter(None, map(_status_of_event, _parse(events))), None)


def failure_in(events: bytes) -> int | None:
    """The status that the first error among these whole events stands for."""
    return next(filter(None, map(_failure, _parse(events))), None)


def status_of_answer(body: bytes) -> int:
    """The status meant by a 200 that is not streamed. An abort with no output counts as BUSY."""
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
    """The status meant by a reply that is not a 200. Some 400s and 500s really mean BUSY."""
    # While vLLM shuts down, it gives new requests this 500, though `/health` is still 200.
    if status == FAILED and b"cannot schedule new futures after shutdown" in body:
        return BUSY
    return BUSY if status == 400 and _failure(_load(body)) == BUSY else status


def is_caused_by_request(reply: bytes, seconds: float) -> bool:
    """Whether the request itself caused a 503 that took `seconds`, so waiting would not help.

    A full engine refuses quickly, or says that it is full. Any other 503 is due to the request.
    """
    if _CAUSED_BY_REQUEST.search(reply):
        return True
    says_busy = _SAYS_BUSY.search(reply.decode(errors="replace")) or _MAY_BE_ABORTED.search(reply)
    return seconds >= _QUICK_REFUSAL_SECONDS and not says_busy


def is_cache_miss(reply: bytes) -> bool:
    """Whether the reply is vLLM's error for a `uuid` that has no payload and is not cached."""
    return b"Cache miss for " in reply and b"data is not provided" in reply


def is_too_long(status: int, reply: bytes) -> bool:
    """Whether the reply says that the request does not fit the engine's context."""
    return status == 400 and bool(_TOO_LONG.search(reply))


def as_refusal(status: int, reply: bytes) -> Refusal:
    """Turns a reply that is not a stream into an error, for a client whose stream has begun."""
    match _load(reply):
        case {"error": {"message": str(message)}} | {"message": str(message)} if status >= 400:
            return Refusal(status, "engine_error", message)
    message = f"The engine answered {status}, and not with a stream."
    return Refusal(status if status >= 400 else 502, "engine_error", message)


def _parse(events: bytes) -> Iterator[Any]:
    """Yields each event's JSON. It skips comments, which a hung engine may go on sending."""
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
            if _is_aborted(choice):
                return BUSY
            return OK if choice.get("finish_reason") else None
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
    """Whether a turn with no output tokens was aborted. A real empty answer takes one token."""
    has_text = any(_texts([{"content": message.get("content") or []}]))
    return message.get("stop_reason") in (None, "end_turn") and not has_text


def _is_aborted(choice: Any) -> bool:
    """Whether this choice was aborted before anything was generated."""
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
    """Yields the text of each output item. vLLM may list a message that has no text."""
    for item in output if isinstance(output, list) else ():
        match item:
            case {"content": list(parts)}:
                yield from (part.get("text") if isinstance(part, dict) else part for part in parts)
            case _:
                yield item
