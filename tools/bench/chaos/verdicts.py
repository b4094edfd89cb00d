"""Judges one reply: it is the request's own answer, or a clear error, or a violation."""

import json

from .answers import CACHE_MISS, DISGUISED_MISS, answer_to
from .connection import Ending, Reply
from .questions import PATIENT, Question

ANSWERED, GAVE_UP, HUNG_UP = "its own answer", "the client gave up", "the client hung up"
_ERROR_EVENT = b"event: error\ndata: "


class Violation(Exception):
    """A router broke a promise."""


def judge(question: Question, reply: Reply, is_doomed: bool = False) -> str:
    """Returns the kind of outcome, or raises Violation."""
    number, body = question.script.number, b"".join(reply.parts)
    if reply.ending is Ending.NOT_HTTP:
        raise Violation("its reply is not HTTP")
    if reply.request_id not in (None, b"%d" % number):
        raise Violation(f"it got the reply to request {reply.request_id!r}")
    if reply.status == 200:
        if outcome := _judge_answer(question, reply, body):
            return outcome
    elif reply.ending is Ending.COMPLETE:
        return f"error {reply.status}, {_cause(body, number)}"
    if reply.ending is Ending.HUNG_UP:
        return HUNG_UP
    if reply.ending is Ending.TIMED_OUT:
        if question.timeout < PATIENT:
            return GAVE_UP
        raise Violation(f"it was not answered in time; {len(body)} bytes had come")
    if is_doomed:
        return "its worker was killed"
    if not reply.has_begun:
        raise Violation("its connection closed with no reply")
    raise Violation(f"its reply stopped after {len(body)} bytes, with no error")


def _judge_answer(question: Question, reply: Reply, body: bytes) -> str | None:
    """None if the body is right as far as it goes."""
    right = answer_to(question.script, question.body)
    if body == right and reply.ending is Ending.COMPLETE:
        return ANSWERED
    events, is_error, error = body.partition(_ERROR_EVENT)
    if not right.startswith(events):
        at = next(at for at, byte in enumerate(events) if at == len(right) or byte != right[at])
        raise Violation(f"its answer is not its own from byte {at}: {events[at : at + 80]!r}")
    if not (is_error and question.script.is_streamed and error.endswith(b"\n\n")):
        return None
    if events and not events.endswith(b"\n\n"):
        raise Violation("its error event begins inside another event")
    return f"error event, {_cause(error, question.script.number)}"


def _cause(document: bytes, number: int) -> str:
    try:
        error = json.loads(document)["error"]
        message, code = error["message"], error["code"]
    except (ValueError, TypeError, KeyError):
        raise Violation(f"its error is not an error document: {document[:80]!r}") from None
    if code == "internal_error":
        raise Violation(f"the router failed: {message}")
    if message in (CACHE_MISS, DISGUISED_MISS):
        raise Violation("it got the error for a file that the router had left out")
    if error.get("request", number) != number:
        raise Violation(f"it got the error for request {error['request']}")
    return "the engine's own" if "request" in error else str(code)
