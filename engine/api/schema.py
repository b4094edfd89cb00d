"""The parameters of a chat request. None that would change the answer is silently ignored."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..errors import RequestError
from ..generation.records import SamplingParams
from ..records import Chat
from .messages import ChatMessage

# Parameters that have no bearing on the answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Features that the engine lacks, with the values that ask nothing of it. Many clients send these.
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "chat_template_kwargs": [{}],
    "echo": [False],
    "frequency_penalty": [0],
    "ignore_eos": [False],
    "logit_bias": [{}],
    "logprobs": [False],
    "min_p": [0],
    "min_tokens": [0],
    "mm_processor_kwargs": [{}],
    "modalities": [["text"]],
    "n": [1],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_k": [0, -1],
    "top_logprobs": [0],
}

_StopString = Annotated[str, Field(min_length=1, max_length=256)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    seed: int | None = None
    stop: list[_StopString] = Field(default=[], max_length=32)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_one_stop(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def to_chat(self) -> Chat:
        self._refuse_what_cannot_be_honoured()
        messages = (message.to_message(f"messages[{i}]") for i, message in enumerate(self.messages))
        sampling = SamplingParams(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            stop=tuple(self.stop),
        )
        return Chat(tuple(messages), sampling, self.cache_salt)

    def _refuse_what_cannot_be_honoured(self) -> None:
        for name, value in (self.model_extra or {}).items():
            neutral = _NEUTRAL_VALUES.get(name, [])
            if name not in _IGNORED and value not in neutral:
                raise RequestError(
                    f"{name[:80]}: this engine does not support the parameter; leave it out",
                    param=name[:80],
                    code="unsupported_parameter",
                )


def parse_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
        param = "".join(steps).removeprefix(".") or None
        raise RequestError(f"{param or 'request body'}: {problem['msg']}", param=param) from None
