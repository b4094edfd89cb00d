"""The requests of a check, to one engine or to a router."""

import json
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypeVar

import aiohttp
from pydantic import BaseModel, Field, ValidationError
from yarl import URL

from limpet.router.dialects.answers import is_cache_miss, status_of_events
from limpet.router.dialects.usage import Usage, read_usage
from limpet.router.http.headers import ENGINE, REASON
from limpet.router.http.sse import EventSplitter

from .measurements import Sample

_CHAT = "v1/chat/completions"
_ANSWER_TIMEOUT = 300  # a tiled picture takes minutes on a CPU
_PAGE_TIMEOUT = 10
_LONGEST_REPLY = 16 * 2**20
_LONGEST_QUOTE = 300
_TRIES_TO_REACH_AN_ENGINE = 3

Document = TypeVar("Document", bound=BaseModel)
TokenCount = Annotated[int, Field(ge=0, lt=2**32)]


class RequestFailed(Exception):
    """A request got no usable reply. The message says why, as a clause about the engine."""


class KeyRefused(RequestFailed):
    """It got a 401 or a 403."""


class NameUnknown(RequestFailed):
    """The engine has no file under the name that it was sent."""


class _TokenDetails(BaseModel):
    """vLLM fills this in only with `--enable-prompt-tokens-details`."""

    cached_tokens: TokenCount | None = None


class _Usage(BaseModel):
    """A completion's token counts."""

    prompt_tokens: TokenCount
    prompt_tokens_details: _TokenDetails | None = None


class _Completion(BaseModel):
    """The part of a chat completion that a check reads."""

    usage: _Usage


class Stages(NamedTuple):
    """The seconds from sending a request until each part of its reply had come."""

    headers: float
    first_token: float | None  # of a stream
    end: float


@dataclass(frozen=True)
class _Reply:
    """A whole reply, and how long it took."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    seconds: Stages

    def parse(self, model: type[Document], what: str) -> Document:
        try:
            return model.model_validate_json(self.body)
        except ValidationError:
            raise RequestFailed(f"its reply is not {what}") from None


@dataclass(frozen=True)
class Client:
    """Sends requests one way. Each method raises RequestFailed, and none waits without end."""

    session: aiohttp.ClientSession
    url: URL
    headers: Mapping[str, str] = field(repr=False)
    tls: ssl.SSLContext
    key_flag: str
    tls_name: str | None = None
    engine: str | None = None  # through a router: the engine that must answer

    async def ask(
        self, model: str | None, picture: str | None, text: str, name: str | None = None
    ) -> Sample:
        """Times a request for one token, which stands for the wait for a first token.

        `name` is the picture's `uuid`. With no picture, the engine must find it by that name.
        """
        image = {"type": "image_url", "image_url": {"url": picture} if picture else None}
        if name:
            image["uuid"] = name
        images = [image] if picture or name else []
        message = {"role": "user", "content": [*images, {"type": "text", "text": text}]}
        request = {"messages": [message], "max_tokens": 1} | ({"model": model} if model else {})
        reply = await self._fetch(_CHAT, json.dumps(request).encode())
        usage = reply.parse(_Completion, "a chat completion with token counts").usage
        cached = (usage.prompt_tokens_details or _TokenDetails()).cached_tokens
        placement = reply.headers.get(ENGINE), reply.headers.get(REASON)
        return Sample(reply.seconds.end, usage.prompt_tokens, cached, *placement)

    async def stream(self, body: bytes) -> tuple[Stages, Usage]:
        """Times a chat request that asks for a stream with its token counts."""
        reply = await self._fetch(_CHAT, body)
        if not (usage := read_usage(reply.body)):
            raise RequestFailed(f"its stream has no token counts: {_complaint(reply.body)}")
        return reply.seconds, usage

    async def read(self, path: str) -> bytes:
        return (await self._fetch(path)).body

    async def read_json(self, path: str, model: type[Document]) -> Document:
        return (await self._fetch(path)).parse(model, f"what /{path} should hold")

    async def _fetch(self, path: str, body: bytes | None = None) -> _Reply:
        # A request that a router moved did not touch our engine's caches, so it can go again.
        for _ in range(_TRIES_TO_REACH_AN_ENGINE):
            reply = await self._send(path, body)
            if self.engine is None or reply.headers.get(ENGINE, self.engine) == self.engine:
                break
        else:
            reason = reply.headers.get(REASON)
            raise RequestFailed(f"the router sends its requests to other engines ({reason})")
        if reply.status in (401, 403):
            raise KeyRefused(f"the key is missing or wrong. Give {self.key_flag}")
        if reply.status != 200:
            failure = NameUnknown if is_cache_miss(reply.body) else RequestFailed
            raise failure(f"/{path} gave HTTP {reply.status}: {_complaint(reply.body)}")
        return reply

    async def _send(self, path: str, body: bytes | None) -> _Reply:
        timeout = _ANSWER_TIMEOUT if body else _PAGE_TIMEOUT
        started = time.perf_counter()
        try:
            async with self.session.request(
                "POST" if body else "GET",
                self.url / path,
                data=aiohttp.BytesPayload(body, content_type="application/json") if body else None,
                headers=self.headers,
                allow_redirects=False,  # the key is for this address alone
                ssl=self.tls,
                server_hostname=self.tls_name,
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=_PAGE_TIMEOUT),
            ) as reply:
                headers = time.perf_counter() - started
                first_token = None
                events = EventSplitter()
                content = bytearray()
                while len(content) < _LONGEST_REPLY and (piece := await reply.content.readany()):
                    content += piece
                    if first_token is None and status_of_events(events.feed(piece)):
                        first_token = time.perf_counter() - started
        except aiohttp.ClientConnectorCertificateError:
            raise RequestFailed("its certificate is not trusted. See --engine-ca-file") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, UnicodeError):
            raise RequestFailed("it cannot be reached") from None
        except TimeoutError:
            raise RequestFailed(f"it did not answer within {timeout} s") from None
        except aiohttp.ClientError:
            raise RequestFailed("it gave no whole HTTP reply") from None
        seconds = Stages(headers, first_token, time.perf_counter() - started)
        return _Reply(reply.status, reply.headers, bytes(content), seconds)


def _complaint(body: bytes) -> str:
    """The message of an OpenAI error, or else the start of the body."""
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        text = body[:_LONGEST_QUOTE].decode(errors="replace")
    return " ".join(text[:_LONGEST_QUOTE].split()).rstrip(".")
