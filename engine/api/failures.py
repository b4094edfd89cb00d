"""Turns every failure into an OpenAI-shaped error."""

import logging
import traceback

import torch
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from ..errors import AnswerError, RequestError
from .replies import Json, error_body


def _is_not_broken_http(record: logging.LogRecord) -> bool:
    """aiohttp quotes a request that it cannot parse, which may hold a key or a prompt."""
    faults = HttpProcessingError, web.RequestPayloadError
    return not (record.exc_info and isinstance(record.exc_info[1], faults))


logger = logging.getLogger(__name__)
http_logger = logger.getChild("http")
http_logger.addFilter(_is_not_broken_http)


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        # Its frames hold the request's content, often in a cycle that only a collection would free.
        traceback.clear_frames(error.__traceback__)
        body = error_body(error.status, str(error), error.param, error.code)
        return web.json_response(body, status=error.status)
    except web.HTTPError as error:
        body = error_body(error.status, f"{error.reason}: {request.method} {request.path[:200]}")
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return web.json_response(body, status=error.status, headers=allowed)
    except Exception as error:
        return web.json_response(report_fault(error), status=500)


def report_fault(error: Exception) -> Json:
    """Log a failure that is the engine's own, and word it for the client."""
    logger.error("A request failed", exc_info=error)
    if isinstance(error, torch.OutOfMemoryError):
        return error_body(500, "the device ran out of memory on this request", code="out_of_memory")
    if isinstance(error, AnswerError):
        return error_body(500, str(error))
    return error_body(500, f"the engine failed on this request ({type(error).__name__})")
