"""Gets one request answered by the router, through whatever passes."""

import asyncio
import random
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
import msgspec

from limpet.router.http.answers import is_cache_miss
from limpet.router.http.headers import ENGINE, REQUEST_ID, SESSION_ID
from limpet.router.http.usage import Usage, read_usage

from .errors import BadLine
from .forms import FORM_ROUTES, as_form
from .job import Job
from .results import Result
from .uploads import Uploads, upload

_TRIES_AFTER_ERRORS, _TRIES_AFTER_CUTS = 3, 8
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_ADVISED_PAUSE = 0.25, 10, 60
_LONGEST_MESSAGE = 1000


class _Reply(NamedTuple):
    """A whole HTTP reply, and whose it is."""

    custom_id: str | int
    status: int
    headers: Any
    content_type: str
    body: bytes

    @property
    def means_wait(self) -> bool:
        """Whether it is the router's or a gateway's "not now", and no verdict on the request."""
        return self.status == 429 or (self.status in (502, 503) and ENGINE not in self.headers)


class Sender:
    """Sends requests in the order in which they are given to it."""

    def __init__(
        self, http: aiohttp.ClientSession, router: str, job: Job, on_quota: Callable[[], None]
    ) -> None:
        self.retrying = 0  # requests that wait to be sent again
        self.obstacle = ""  # why the latest of them does
        self._http, self._router, self._job, self._on_quota = http, router, job, on_quota
        self._uploads = Uploads()

    async def send(self, number: int, session: str | None) -> tuple[Result, Usage | None]:
        """Waits for as long as the router is away or full. Other failures get a few tries."""
        errors = cuts = pauses = 0
        with_payloads = False
        while True:
            advised = 0.0
            try:
                reply = await self._post(number, session, with_payloads)
            except BadLine as error:
                return self._failure(number, "bad_line", str(error)), None
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                self.obstacle = "the router cannot be reached"
            except aiohttp.ClientError:
                self.obstacle = "the router hung up"
                if (cuts := cuts + 1) == _TRIES_AFTER_CUTS:
                    return self._failure(number, "connection_lost", self.obstacle), None
            else:
                is_miss = reply.status >= 400 and is_cache_miss(reply.body)
                if is_miss and not with_payloads and self._job.providers_of(number):
                    with_payloads = True  # the engine has dropped them since
                    continue
                errors += not reply.means_wait
                may_pass = reply.status >= 500 and reply.headers.get("x-should-retry") != "false"
                if not (reply.means_wait or (may_pass and errors < _TRIES_AFTER_ERRORS)):
                    return _result(reply)
                self.obstacle = f"the router answers {reply.status}"
                with suppress(ValueError):
                    advised = min(_LONGEST_ADVISED_PAUSE, int(reply.headers.get("retry-after", 0)))
                if reply.status == 429:
                    self._on_quota()
            pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(pauses, 10))
            pauses, self.retrying = pauses + 1, self.retrying + 1
            try:
                await asyncio.sleep(max(advised, pause * random.uniform(0.75, 1.25)))
            finally:
                self.retrying -= 1

    async def _post(self, number: int, session: str | None, with_payloads: bool) -> _Reply:
        size = self._job.size_of(number, with_payloads=with_payloads)
        with await self._uploads.reserve(size) as reservation:
            custom_id, url, fields = self._job.load(number, with_payloads=with_payloads)
            kind, body = await _encode(url, fields)
            headers = {"Content-Type": kind, "Content-Length": str(len(body))}
            headers |= {SESSION_ID: session} if session else {}
            slices = upload(body, reservation)
            del fields, body  # or they would stay in memory until the reply comes
            url = self._router + url
            post = self._http.post(url, data=slices, headers=headers, allow_redirects=False)
            async with post as reply:
                content = await reply.read()
                return _Reply(custom_id, reply.status, reply.headers, reply.content_type, content)

    def _failure(self, number: int, code: str, message: str) -> Result:
        return Result(self._job.custom_id(number), None, {"code": code, "message": message})


async def _encode(url: str, fields: dict[str, Any]) -> tuple[str, bytes]:
    """Returns the content type and the body."""
    if url in FORM_ROUTES:
        form = as_form(fields)()
        return form.content_type, await form.as_bytes()
    return "application/json", msgspec.json.encode(fields)


def _result(reply: _Reply) -> tuple[Result, Usage | None]:
    custom_id, body = reply.custom_id, _as_json(reply)
    request_id = reply.headers.get(REQUEST_ID, "")
    response = {"status_code": reply.status, "request_id": request_id, "body": body}
    if reply.status == 200:
        return Result(custom_id, response, None), read_usage(reply.body)
    error = body.get("error", body) if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    code = fields["code"] if isinstance(fields.get("code"), str) else f"http_{reply.status}"
    message = str(fields.get("message") or fields.get("detail") or f"HTTP {reply.status}")
    return Result(custom_id, response, {"code": code, "message": message[:_LONGEST_MESSAGE]}), None


def _as_json(reply: _Reply) -> Any:
    """A reply that is not JSON becomes text, or, if it is sound, a data URL."""
    if reply.status == 200 and not reply.content_type.startswith(("text/", "application/json")):
        return f"data:{reply.content_type};base64,{b64encode(reply.body).decode()}"
    text = reply.body.decode(errors="replace")
    with suppress(msgspec.DecodeError, RecursionError):
        if reply.content_type == "application/json":
            return msgspec.json.decode(text)
    return text
