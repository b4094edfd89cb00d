"""Reads the numbers and flags of a request body that replay uses.

vLLM reads them with pydantic's lax mode, and so does this: `64.0` and `"64"` are both 64.
"""

from typing import Any, Self

from pydantic import (
    BaseModel,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from .records import BadLine


class _Sampling(BaseModel):
    """Where vLLM's token API and SGLang's `/generate` have an answer's limit."""

    max_tokens: PositiveInt | None = None
    max_new_tokens: NonNegativeInt | None = None


class Parameters(BaseModel):
    """How a request wants its answer. Other fields are ignored."""

    max_completion_tokens: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    max_tokens: NonNegativeInt | None = None
    sampling_params: list[_Sampling] = []  # SGLang takes one for each prompt of a batch
    stream: bool | None = None
    echo: bool | None = None

    @property
    def answer_limit(self) -> int | None:
        """At least 1, since an engine computes a token even for a request that wants none."""
        for limit in (self.max_completion_tokens, self.max_output_tokens, self.max_tokens):
            if limit is not None:
                return max(limit, 1)
        pairs = ((each.max_tokens, each.max_new_tokens) for each in self.sampling_params)
        limits = (max(limit, 1) for pair in pairs for limit in pair if limit is not None)
        return max(limits, default=None)

    @field_validator("sampling_params", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> list[Any]:
        several = given if isinstance(given, list) else [] if given is None else [given]
        if not all(isinstance(each, dict) for each in several):
            raise ValueError("Input should be an object")
        return several

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and not (self.echo or self.max_completion_tokens):
            raise ValueError("max_tokens: Input should be greater than 0, unless echo is on")
        return self


def read_parameters(body: dict[str, Any]) -> Parameters:
    """Raises BadLine for a value that an engine would refuse."""
    try:
        return Parameters.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        names = [part for part in first["loc"] if isinstance(part, str)]
        raise BadLine(": ".join([*names, first["msg"].removeprefix("Value error, ")])) from None
