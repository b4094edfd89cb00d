"""How to generate, and what comes of each token."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


class AnswerError(Exception):
    """An answer cannot go on. The message is for the client."""


@dataclass(frozen=True)
class SamplingParams:
    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: str | None = field(default=None, repr=False)  # in llguidance's format
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    include_stop_string: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to report beside each token's own


@dataclass(frozen=True)
class Logprob:
    token: bytes  # not always whole characters
    value: float
    alternatives: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Delta:
    """What one token added to an answer, and the counts so far. The last has a finish reason."""

    index: int  # of the answer, among a request's `n`
    token_id: int
    text: str
    logprob: Logprob | None
    prompt_token_ids: tuple[int, ...] = field(repr=False)
    cached_tokens: int
    completion_tokens: int
    finish_reason: FinishReason | None

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_token_ids)
