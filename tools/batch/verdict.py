"""Decides whether a reply is a success: a whole answer, of the kind that was asked for.

It reads a body in the form that the output stores, so one rule serves both for a new reply and for
one that an earlier run kept.
"""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from .expectation import Encoding, Expectation
from .generations import Ending, Generation, generations_in

JSON_CUT_OFF = "json_cut_off"

_LONGEST_MESSAGE = 1000
_WEB_PAGE = re.compile(r"\ufeff?\s*<(!doctype|!--|(html|head|body|title|meta|script|h1)\b)", re.I)
_BINARY = re.compile(r"data:[^,]*;base64,")
# A model that has nothing to say leaves these lists empty.
_MAY_BE_EMPTY = ("output", "content")


class Verdict(NamedTuple):
    """Its `error` is the output line's, and is None for a success."""

    error: dict[str, str] | None = None
    reached_token_limit: bool = False


def judge(expected: Expectation, status: int, body: Any) -> Verdict:
    if isinstance(body, str) and expected.encoding is Encoding.JSON:
        # JSON that is not quite standard, such as one with -Infinity, is stored as text.
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if status != 200:
        return _stated_error(body, f"http_{status}", f"HTTP {status}")
    if _states_an_error(body):
        return _stated_error(
            body, "engine_error", "the reply is an error, though its status is 200"
        )
    if flaw := _flaw_in(body, expected):
        return _failure("invalid_response", f"the reply {flaw}")
    generations = list(generations_in(body))
    endings = {each.ending for each in generations}
    if Ending.QUEUED in endings and not expected.is_background:
        return _failure("invalid_response", "the reply says that the answer is not ready")
    if any(_was_aborted(each, expected) for each in generations):
        return _failure("aborted", "the engine stopped part-way through its answer")
    for each in generations:
        if each.ending is Ending.TOKEN_LIMIT and _broken_json(each, expected):
            advice = "Raise the line's max_tokens, or ask for less"
            return _failure(JSON_CUT_OFF, f"the JSON was cut off at the token limit. {advice}")
        if each.ending is Ending.REPETITION and _broken_json(each, expected):
            return _failure(JSON_CUT_OFF, "the JSON was cut off, as the model repeated itself")
    return Verdict(reached_token_limit=Ending.TOKEN_LIMIT in endings)


def _states_an_error(body: Any) -> bool:
    if not isinstance(body, dict):
        return False
    return bool(body.get("error")) or "error" in (body.get("object"), body.get("type"))


def _stated_error(body: Any, default_code: str, default_message: str) -> Verdict:
    error = (body.get("error") or body) if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    code = fields["code"] if isinstance(fields.get("code"), str) else default_code
    return _failure(code, str(fields.get("message") or fields.get("detail") or default_message))


def _failure(code: str, message: str) -> Verdict:
    # Half of a surrogate pair can be read from JSON, but it cannot be written as UTF-8.
    error = {"code": code, "message": message[:_LONGEST_MESSAGE]}
    return Verdict({name: text.encode(errors="replace").decode() for name, text in error.items()})


def _flaw_in(body: Any, expected: Expectation) -> str | None:
    """Why the body is no answer of the expected kind, if it is not."""
    encoding = expected.encoding
    binary = _BINARY.match(body) if isinstance(body, str) else None
    if body == "" and encoding is Encoding.TEXT:
        return None  # which is the transcript of silence
    if not body or (binary and binary.end() == len(body)):
        return "is empty"
    if isinstance(body, str) and _WEB_PAGE.match(body):
        return "is a web page"
    if encoding is Encoding.BINARY:
        return None if binary else "is not the binary data that was asked for"
    if encoding is not Encoding.JSON:
        return None
    if not isinstance(body, dict | list):
        return "is not a JSON object"
    if field := expected.answer_field:
        items = body.get(field) if isinstance(body, dict) else None
        is_list = isinstance(items, list) and all(isinstance(item, dict) for item in items)
        if not (is_list and (items or field in _MAY_BE_EMPTY)):
            return f"has no `{field}`"
    return None


def _was_aborted(generation: Generation, expected: Expectation) -> bool:
    if generation.ending is Ending.FINISHED_OR_ABORTED and expected.wants_json:
        # The engine lets the model finish only where its JSON does, so half of it shows an abort.
        # Any other text shows only that this engine does not enforce the format.
        return any(text.lstrip()[:1] in "{[" for text in _broken_json(generation, expected))
    return generation.ending is Ending.ABORTED


def _broken_json(generation: Generation, expected: Expectation) -> list[str]:
    """The parts of the answer that should each be a whole JSON value, and are not."""
    texts = generation.tool_arguments or ([generation.text] if expected.wants_json else [])
    return [text for text in texts if not _is_whole_json(text)]


def _is_whole_json(text: str) -> bool:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    # The first digits of a number are a number too, so nothing shows that it was not cut.
    return type(value) not in (int, float)
