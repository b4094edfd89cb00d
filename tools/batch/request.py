"""What one line of the input asks for."""

import json
import re
from typing import Any, NamedTuple

from limpet.router.http.routes import INFERENCE_PATHS, check_extra_path, route_for

from .errors import BadLine
from .json_text import read_json

_ORIGIN = re.compile(r"^https?://[^/]*")
# A line with no `url` goes to the first of these routes for which its body has a field.
_ROUTES_BY_FIELD = (
    ("/v1/embeddings", {"encoding_format", "dimensions"}),
    ("/v1/chat/completions", {"messages"}),
    ("/v1/responses", {"instructions", "max_output_tokens", "previous_response_id", "tools"}),
    ("/v1/completions", {"prompt"}),
    ("/v1/rerank", {"query"}),
    ("/v1/score", {"text_1", "data_1", "queries"}),
)


class Request(NamedTuple):
    """A request for a whole reply, whether or not the line asked for a stream."""

    custom_id: str | int
    url: str
    body: dict[str, Any]


def parse_request(text: bytes, number: int) -> Request:
    """Takes a line of OpenAI's batch format, or a bare body. Raises BadLine."""
    line = _parse_object(text)
    custom_id = line.pop("custom_id", None)
    if custom_id is None:
        custom_id = str(number)
    elif type(custom_id) not in (str, int) or custom_id == "":
        raise BadLine("its custom_id must be text or a whole number, and not empty")
    if str(line.pop("method", None) or "POST").strip().upper() != "POST":
        raise BadLine("its method must be POST")
    url, body = line.pop("url", None), line.get("body", line)
    if not isinstance(body, dict):
        raise BadLine("its body must be a JSON object")
    if "body" not in line and "response" in line:
        raise BadLine("it is a result, and not a request")
    if not isinstance(body.get("model"), str | None):
        raise BadLine("its model must be text")
    if body.get("stream"):
        body["stream"] = False
        body.pop("stream_options", None)
    return Request(custom_id, _check_route(url) if url else _guess_route(body), body)


def _parse_object(text: bytes) -> dict[str, Any]:
    if text.startswith(b"["):
        raise BadLine("it begins a JSON array. Give one request a line, as `jq -c '.[]'` writes")
    try:
        line = read_json(text)
    except UnicodeDecodeError:
        raise BadLine("it is not UTF-8") from None
    except json.JSONDecodeError as error:
        if b"}\r{" in text:
            raise BadLine("its lines end in a lone CR. Save the file with LF or CRLF") from None
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise BadLine(
            f"it is not one whole JSON value ({cause}). Give one request a line"
        ) from None
    except ValueError:
        raise BadLine("it has a number with too many digits") from None
    except RecursionError:
        raise BadLine("it is nested too deeply") from None
    if not isinstance(line, dict):
        raise BadLine("it is not a JSON object")
    return line


def _check_route(url: Any) -> str:
    if type(url) is str and url in INFERENCE_PATHS:
        return url
    path = "/" + _ORIGIN.sub("", str(url)).strip().lstrip("/")
    if route_for(usual := path.rstrip("/")) in INFERENCE_PATHS:
        return usual
    try:
        return check_extra_path(path[:200])
    except ValueError as error:
        raise BadLine(f"its url: {error}") from None


def _guess_route(body: dict[str, Any]) -> str:
    for route, fields in _ROUTES_BY_FIELD:
        if not fields.isdisjoint(body):
            return route
    match body.get("input"):
        case [{"role": _}, *_]:
            return "/v1/responses"
        case [str(), *_]:
            return "/v1/embeddings"
        case None:
            raise BadLine("it has no url, and no field such as `messages` that would tell one")
    raise BadLine("it has no url, and its `input` could be for /v1/embeddings or /v1/responses")
