"""Gets one request answered by the router, through whatever passes."""

import asyncio
import random
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp

from limpet.router.dialects.answers import is_cache_miss
from limpet.router.dialects.usage import Usage, read_usage
from limpet.router.http.headers import ENGINE, REQUEST_ID, SESSION_ID
from limpet.router.http.routes import route_for

from .errors import BadLine
from .expectation import Encoding, Expectation
from .forms import FORM_ROUTES, as_form
from .job import Job
from .json_text import read_json, write_request
from .results import Result
from .uploads import Uploads, upload
from .verdict import JSON_CUT_OFF, judge

_TRIES_AFTER_ERRORS, _TRIES_AFTER_CUTS = 3, 8
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_ADVISED_PAUSE = 0.25, 10, 60


class Outcome(NamedTuple):
    """How the tries of one request ended."""

    result: Result
    usage: Usage | None = None
    # Its engine failed while other requests ran there, so any of them may have been the cause.
    is_suspect: bool = False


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

    @property
    def forbids_retry(self) -> bool:
        return bool(self.headers.get("x-should-retry") == "false")


class Sender:
    """Sends requests in the order in which they are given to it."""

    def __init__(
        self, http: aiohttp.ClientSession, router: str, job: Job, on_quota: Callable[[], None]
    ) -> None:
        self.retrying = 0  # requests that wait to be sent again
        self.obstacle = ""  # why the latest of them does
        self._http, self._router, self._job, self._on_quota = http, router, job, on_quota
        self._uploads = Uploads()

    async def send(self, number: int, session: str | None, *, is_alone: bool) -> Outcome:
        """Waits for as long as the router is away or full. Other failures get a few tries.

        A suspect is returned at once. The caller sends it again with `is_alone`, when the job has
        nothing else open, and it then gets the rest of its tries.
        """
        expected = self._job.expectations[number]
        errors = 1 if is_alone else 0
        pauses = errors
        cuts = 0
        with_payloads = False
        while True:
            advised = 0.0
            try:
                reply = await self._post(number, session, with_payloads)
            except BadLine as error:
                return self._failure(number, "bad_line", str(error))
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                self.obstacle = "the router cannot be reached"
            except aiohttp.ClientError:
                self.obstacle = "the router hung up"
                if (cuts := cuts + 1) == _TRIES_AFTER_CUTS:
                    return self._failure(number, "connection_lost", self.obstacle)
            else:
                is_miss = reply.status >= 400 and is_cache_miss(reply.body)
                if is_miss and not with_payloads and self._job.providers_of(number):
                    with_payloads = True  # the engine has dropped them since
                    continue
                if reply.means_wait:
                    self.obstacle = f"the router answers {reply.status}"
                else:
                    errors += 1
                    result = _result(reply, expected)
                    if not is_alone and _is_suspect(reply, result, expected):
                        return Outcome(result, is_suspect=True)
                    if errors == _TRIES_AFTER_ERRORS or not _may_pass(reply, result):
                        usage = read_usage(reply.body) if reply.status == 200 else None
                        return Outcome(result, usage)
                    self.obstacle = "an engine gave no whole answer"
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
            pages = await self._job.render(number, with_payloads=with_payloads)
            custom_id, url, fields = self._job.load(number, pages, with_payloads=with_payloads)
            kind, body = await _encode(url, fields)
            headers = {"Content-Type": kind, "Content-Length": str(len(body))}
            headers |= {SESSION_ID: session} if session else {}
            slices = upload(body, reservation)
            del pages, fields, body  # or they would stay in memory until the reply comes
            url = self._router + route_for(url)
            post = self._http.post(url, data=slices, headers=headers, allow_redirects=False)
            async with post as reply:
                content = await reply.read()
                return _Reply(custom_id, reply.status, reply.headers, reply.content_type, content)

    def _failure(self, number: int, code: str, message: str) -> Outcome:
        error = {"code": code, "message": message}
        return Outcome(Result(self._job.custom_id(number), None, error))


def _is_suspect(reply: _Reply, result: Result, expected: Expectation) -> bool:
    """An engine that crashes or hangs fails all of its requests alike, the sound ones too."""
    if reply.forbids_retry:
        # The router says this of each request that has seen two engines die. That is no proof of
        # guilt, but a background request may have been started, and must not be started twice.
        has_died = result.error is not None and result.error["code"] == "engine_died"
        return has_died and not expected.is_background
    return reply.status >= 500 and reply.status != 501  # "not implemented" is about the request


def _may_pass(reply: _Reply, result: Result) -> bool:
    """Whether it is a failure that the same request might not meet again."""
    if not result.error or result.error["code"] == JSON_CUT_OFF or reply.forbids_retry:
        return False
    return reply.status == 200 or reply.status >= 500


async def _encode(url: str, fields: dict[str, Any]) -> tuple[str, bytes]:
    """Returns the content type and the body."""
    if url in FORM_ROUTES:
        form = as_form(fields)()
        return form.content_type, await form.as_bytes()
    return "application/json", write_request(fields)


def _result(reply: _Reply, expected: Expectation) -> Result:
    body = _as_json(reply, expected)
    request_id = reply.headers.get(REQUEST_ID, "")
    response = {"status_code": reply.status, "request_id": request_id, "body": body}
    return Result(reply.custom_id, response, judge(expected, reply.status, body).error)


def _as_json(reply: _Reply, expected: Expectation) -> Any:
    """A reply that is not JSON becomes text, or, if it is binary data, a data URL.

    One with NaN or Infinity is not JSON, and many programs could not read an output that held it.
    """
    is_json = reply.content_type == "application/json" or expected.encoding is Encoding.JSON
    if reply.status == 200 and not (is_json or reply.content_type.startswith("text/")):
        return f"data:{reply.content_type};base64,{b64encode(reply.body).decode()}"
    text = reply.body.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        if is_json:
            return read_json(text.encode(), allow_nan=False)
    return text
