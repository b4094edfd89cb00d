"""How the router refuses a request."""

import logging
import traceback
from collections.abc import Mapping

from aiohttp import web

log = logging.getLogger(__name__)


class Refusal(Exception):
    """An error for the client, in a shape that both the OpenAI and Anthropic SDKs read."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers

    def __reduce__(self) -> tuple[object, ...]:
        return Refusal, (self.status, self.code, str(self), self.headers)

    def document(self) -> dict[str, object]:
        kind = "invalid_request_error" if self.status < 500 else "api_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return {"type": "error", "error": error}

    def response(self) -> web.Response:
        return web.json_response(self.document(), status=self.status, headers=self.headers)


def own_fault(error: Exception) -> Refusal:
    """Logs a bug in the router without the error's text, which may quote a prompt or a key."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return Refusal(500, "internal_error", "The router failed. Its log has the cause.")
