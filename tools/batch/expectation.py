"""What a request asks its reply to be, so that the reply can be checked without the request."""

from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from limpet.router.http.routes import INFERENCE_PATHS, route_for

from .forms import FORM_ROUTES
from .request import Request

# The list in which each of these routes gives its answer.
_ANSWER_FIELDS = {
    "/v1/chat/completions": "choices",
    "/v1/chat/completions/batch": "choices",
    "/v1/completions": "choices",
    "/inference/v1/generate": "choices",
    "/v1/responses": "output",
    "/v1/messages": "content",
    "/v1/embeddings": "data",
    "/pooling": "data",
}
_JSON_FORMATS = ("json_object", "json_schema")
_JSON_SCHEMA_FIELDS = ("json_schema", "guided_json")
_OPTIONS_FOR_JSON = frozenset(
    {"response_format", "text", "output_config", "structured_outputs", "tool_choice"}
).union(_JSON_SCHEMA_FIELDS)


class Encoding(Enum):
    """How the body of a sound reply is written."""

    JSON = auto()
    TEXT = auto()  # or JSON, since vLLM gives that for a transcript in any format
    BINARY = auto()
    ANY = auto()  # on an extra path, of which nothing is known


class Expectation(NamedTuple):
    """All that the check of a reply needs to know about its request."""

    encoding: Encoding
    answer_field: str | None
    wants_json: bool  # from the model, as the text of its answer or as a tool call
    is_background: bool


# A job keeps one for each line, so equal ones are the same object.
_shared = cache(Expectation)


def expectation_of(request: Request) -> Expectation:
    url = route_for(request.url)
    body = request.body
    is_background = url == "/v1/responses" and bool(body.get("background"))
    return _shared(_encoding(url, body), _ANSWER_FIELDS.get(url), _wants_json(body), is_background)


def _encoding(url: str, body: dict[str, Any]) -> Encoding:
    if url not in INFERENCE_PATHS:
        return Encoding.ANY
    if url == "/v1/audio/speech" or body.get("encoding_format") in ("bytes", "bytes_only"):
        return Encoding.BINARY
    if url in FORM_ROUTES and body.get("response_format") in ("text", "srt", "vtt"):
        return Encoding.TEXT
    return Encoding.JSON


def _wants_json(body: dict[str, Any]) -> bool:
    # The token APIs of vLLM and SGLang keep these options under `sampling_params`.
    return _asks_for_json(body) or _asks_for_json(body.get("sampling_params"))


def _asks_for_json(options: Any) -> bool:
    if type(options) is not dict or _OPTIONS_FOR_JSON.isdisjoint(options):
        return False
    match options:
        case (
            {"response_format": {"type": kind}}
            | {"text": {"format": {"type": kind}}}
            | {"output_config": {"format": {"type": kind}}}
        ) if kind in _JSON_FORMATS:
            return True
        case {"structured_outputs": {"json": dict() | str()} | {"json_object": True}}:
            return True
        case {"tool_choice": "required" | "REQUIRED" | {"type": "function" | "any" | "tool"}}:
            return True
    return any(options.get(name) is not None for name in _JSON_SCHEMA_FIELDS)
