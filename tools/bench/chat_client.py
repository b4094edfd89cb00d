"""A streaming chat client that times an answer's first token and the rest."""

import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import aiohttp
import msgspec

from .contenders import BenchError

# Long, because a server sends nothing while it works through the requests ahead of this one.
_LONGEST_SILENCE = 1800

Message = Mapping[str, object]


@dataclass(frozen=True)
class TimedAnswer:
    """Moments are on `time.perf_counter`'s clock. Token counts are the server's own."""

    sent_at: float
    first_token_at: float
    ended_at: float
    prompt_tokens: int
    completion_tokens: int
    text: str = ""
    first_logprob: float | None = None  # if the request asked for logprobs

    @property
    def seconds_to_first_token(self) -> float:
        return self.first_token_at - self.sent_at

    @property
    def seconds_per_token(self) -> float:
        """The mean gap between tokens, so the answer must have at least two."""
        return (self.ended_at - self.first_token_at) / (self.completion_tokens - 1)


class ChatClient:
    """Sends streamed chat requests to one server, and times each answer."""

    def __init__(self, session: aiohttp.ClientSession, options: Mapping[str, object]) -> None:
        self._session = session
        self._options = options

    def with_options(self, options: Mapping[str, object]) -> "ChatClient":
        return ChatClient(self._session, {**self._options, **options})

    async def ask(self, image_urls: Sequence[str], question: str, max_tokens: int) -> TimedAnswer:
        """A greedy answer to one message, in which the images come before the question."""
        images = [{"type": "image_url", "image_url": {"url": url}} for url in image_urls]
        content = [*images, {"type": "text", "text": question}]
        return await self.chat([{"role": "user", "content": content}], max_tokens)

    async def chat(self, messages: Sequence[Message], max_tokens: int) -> TimedAnswer:
        """A greedy answer to a conversation."""
        body = {
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._options,
        }
        # The standard library's encoder would take much of a core from the servers for a video.
        payload = aiohttp.BytesIOPayload(
            BytesIO(msgspec.json.encode(body)), content_type="application/json"
        )
        sent_at = time.perf_counter()
        try:
            async with self._session.post("/v1/chat/completions", data=payload) as reply:
                if reply.status != 200:
                    cause = (await reply.text())[:300]
                    raise BenchError(f"the server answered {reply.status}: {cause}")
                return await _time_stream(reply, sent_at)
        except aiohttp.ClientError as error:
            raise BenchError(f"a request failed: {error}") from error


@asynccontextmanager
async def chat_client(
    url: str, headers: Mapping[str, str] | None = None, /, **options: object
) -> AsyncIterator[ChatClient]:
    """`options`, such as `model`, go into every request."""
    async with aiohttp.ClientSession(
        url,
        headers=headers,
        # No reuse: a server may close an idle connection just as a request is sent on it.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_read=_LONGEST_SILENCE),
    ) as session:
        yield ChatClient(session, options)


async def _time_stream(reply: aiohttp.ClientResponse, sent_at: float) -> TimedAnswer:
    first_token_at = usage = None
    pieces: list[str] = []
    logprobs: list[float] = []
    async for event in _events(reply):
        # An event with only a role is no first token: it may come before the model has begun.
        if first_token_at is None and any(map(_shows_a_token, event.get("choices", ()))):
            first_token_at = time.perf_counter()
        pieces += (choice["delta"].get("content") or "" for choice in event.get("choices", ()))
        for choice in event.get("choices", ()):
            logprobs += logprobs_of(choice)
        usage = event.get("usage") or usage
    if first_token_at is None or usage is None:
        raise BenchError("a stream ended without an answer or without its token counts")
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    moments = sent_at, first_token_at, time.perf_counter()
    return TimedAnswer(*moments, *counts, "".join(pieces), next(iter(logprobs), None))


def logprobs_of(choice: Mapping[str, Any]) -> list[float]:
    tokens = (choice.get("logprobs") or {}).get("content") or ()
    return [token["logprob"] for token in tokens]


async def _events(reply: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in reply.content:
        field, _, data = line.partition(b":")
        if field == b"data" and data.strip() != b"[DONE]":
            event = json.loads(data)
            if "error" in event:
                raise BenchError(f"a stream failed: {event['error']}")
            yield event


def _shows_a_token(choice: Mapping[str, Any]) -> bool:
    return bool(choice["delta"].get("content") or choice.get("finish_reason"))
