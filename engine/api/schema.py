"""A chat request. No parameter that would change the answer is silently ignored."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..errors import RequestError, unsupported
from ..records import Chat, Ending
from .media_io import frame_options
from .messages import ChatMessage
from .parameters import Parameters

# Parameters that have no bearing on the answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "priority",  # Requests are served in order of arrival.
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "session_id",
    "store",
    "user",
}
# Features that the engine lacks, with the values that ask nothing of it. Many clients send these.
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_reasoning": [True],
    "length_penalty": [1],
    "modalities": [["text"]],
    "no_stop_trim": [False],
    "return_hidden_states": [False],
    "separate_reasoning": [True, False],
    "stream_reasoning": [True, False],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
}
_ADVICE = {
    **dict.fromkeys(
        ["tools", "tool_choice", "functions", "function_call"],
        "for tool calls, serve the model with vLLM, behind `limpet route`",
    ),
    **dict.fromkeys(["guided_json", "structured_outputs"], "for JSON, use response_format"),
}


class StreamOptions(BaseModel):
    """Whether a stream reports usage: at its end, and in every chunk as well."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChatRequest(Parameters):
    """The body of a chat request. It keeps unknown fields, so that `to_chat` can refuse them."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = None
    mm_processor_kwargs: dict[str, Any] = Field(default={}, max_length=64)
    media_io_kwargs: dict[str, dict[str, Any] | None] = Field(default={}, max_length=64)
    chat_template_kwargs: dict[str, Any] = Field(default={}, max_length=64)
    add_generation_prompt: bool | None = None  # by default, unless the last message is continued
    continue_final_message: bool = False

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}

    def with_defaults(self, defaults: Mapping[str, object]) -> Self:
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in unset})

    def to_chat(self) -> Chat:
        """Call this off the event loop: checking a `response_format` schema can be slow."""
        self._refuse_what_cannot_be_honoured()
        messages = (message.to_message(f"messages[{i}]") for i, message in enumerate(self.messages))
        return Chat(
            tuple(messages),
            self.to_sampling(),
            self.cache_salt,
            self.mm_processor_kwargs,
            self.chat_template_kwargs,
            self._ending(),
            frame_options(self.media_io_kwargs),
        )

    def _ending(self) -> Ending:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "new turn"
        if self.add_generation_prompt:
            name = "continue_final_message"
            raise RequestError(f"{name}: add_generation_prompt must then be false", param=name)
        return "continued"

    def _refuse_what_cannot_be_honoured(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in _IGNORED and value not in _NEUTRAL_VALUES.get(name, []):
                advice = _ADVICE.get(name, "leave it out")
                cause = f"this engine does not support the parameter; {advice}"
                raise unsupported(name[:80], cause)


def parse_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        places = (step for step in problem["loc"] if step != "[key]")
        steps = (f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in places)
        param = "".join(steps).removeprefix(".") or None
        raise RequestError(f"{param or 'request body'}: {problem['msg']}", param=param) from None
