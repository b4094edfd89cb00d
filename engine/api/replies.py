"""The JSON that the engine sends, in OpenAI's shapes."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from ..generation.records import Delta
from .schema import StreamOptions

Json = dict[str, Any]


class Reply:
    """One completion, whole or as a stream's chunks."""

    def __init__(self, model: str, options: StreamOptions) -> None:
        self._options = options
        self._identity = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        message = {"role": "assistant", "content": "".join(delta.text for delta in deltas)}
        return {
            **self._identity,
            "object": "chat.completion",
            "choices": [_choice(deltas[-1], message=message)],
            "usage": _usage(deltas[-1]),
        }

    def chunks(self, delta: Delta) -> Iterator[Json]:
        chunk: Json = {**self._identity, "object": "chat.completion.chunk"}
        if self._options.include_usage:
            chunk["usage"] = _usage(delta) if self._options.continuous_usage_stats else None
        role = {"role": "assistant"} if delta.completion_tokens == 1 else {}
        if role or delta.text or delta.finish_reason:
            yield {**chunk, "choices": [_choice(delta, delta={**role, "content": delta.text})]}
        if delta.finish_reason and self._options.include_usage:
            yield {**chunk, "choices": [], "usage": _usage(delta)}


def model_list(name: str, context_length: int, created: int) -> Json:
    model = {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "limpet",
        "max_model_len": context_length,
    }
    return {"object": "list", "data": [model]}


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _choice(latest: Delta, **content: Json) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": latest.finish_reason}


def _usage(delta: Delta) -> Json:
    return {
        "prompt_tokens": delta.prompt_tokens,
        "completion_tokens": delta.completion_tokens,
        "total_tokens": delta.prompt_tokens + delta.completion_tokens,
    }
