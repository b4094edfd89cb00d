"""The JSON that the engine sends, in OpenAI's shapes."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from ..records import Delta, Logprob
from .schema import ChatRequest

Json = dict[str, Any]


class Reply:
    """One completion, whole or as a stream's chunks. It keeps none of the request's content."""

    def __init__(self, model: str, asked: ChatRequest) -> None:
        self.is_streamed = asked.stream
        self._options = asked.stream_options
        self._has_logprobs, self._has_token_ids = asked.logprobs, asked.return_token_ids
        self._identity = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._tokens_sent = 0
        self._answers = self._unfinished = asked.n
        self._first: Delta | None = None

    def whole(self, deltas: Sequence[Delta]) -> Json:
        answers: list[list[Delta]] = [[] for _ in range(self._answers)]
        for delta in deltas:
            answers[delta.index].append(delta)
        return {
            **self._identity,
            "object": "chat.completion",
            "choices": [self._choice(answer, "message") for answer in answers],
            "usage": _usage(deltas[0], len(deltas)),
            **self._prompt_token_ids(deltas[0]),
        }

    def chunks(self, delta: Delta) -> Iterator[Json]:
        options = self._options
        first = self._first = self._first or delta
        self._tokens_sent += 1
        self._unfinished -= delta.finish_reason is not None

        chunk: Json = {**self._identity, "object": "chat.completion.chunk"}
        if options.include_usage:
            so_far = _usage(first, delta.completion_tokens)
            chunk["usage"] = so_far if options.continuous_usage_stats else None
        is_news = delta.completion_tokens == 1 or delta.text or delta.finish_reason
        if is_news or self._has_logprobs or self._has_token_ids:
            prompt = self._prompt_token_ids(delta) if delta is first else {}
            yield {**chunk, **prompt, "choices": [self._choice([delta], "delta")]}
        if options.include_usage and not self._unfinished:
            yield {**chunk, "choices": [], "usage": _usage(first, self._tokens_sent)}

    def _choice(self, deltas: Sequence[Delta], key: str) -> Json:
        role = {"role": "assistant"} if deltas[0].completion_tokens == 1 else {}
        logprobs = [_token(delta.logprob) for delta in deltas if delta.logprob]
        choice = {
            "index": deltas[0].index,
            key: {**role, "content": "".join(delta.text for delta in deltas)},
            "logprobs": {"content": logprobs} if logprobs else None,
            "finish_reason": deltas[-1].finish_reason,
        }
        if self._has_token_ids:
            choice["token_ids"] = [delta.token_id for delta in deltas]
        return choice

    def _prompt_token_ids(self, delta: Delta) -> Json:
        return {"prompt_token_ids": delta.prompt_token_ids} if self._has_token_ids else {}


def model_list(names: Sequence[str], context_length: int, created: int) -> Json:
    shared = {
        "object": "model",
        "created": created,
        "owned_by": "limpet",
        "max_model_len": context_length,
    }
    return {"object": "list", "data": [{"id": name, **shared} for name in names]}


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _token(logprob: Logprob) -> Json:
    return {**_logprob(logprob), "top_logprobs": list(map(_logprob, logprob.alternatives))}


def _logprob(logprob: Logprob) -> Json:
    text = logprob.token.decode(errors="replace")
    return {"token": text, "logprob": logprob.value, "bytes": list(logprob.token)}


def _usage(first: Delta, completion_tokens: int) -> Json:
    """The prompt is counted once however many answers there are, from the first delta."""
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": first.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
    }
