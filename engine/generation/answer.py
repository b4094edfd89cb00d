"""Answers in progress: each takes its next token, detokenizes it, and decides when to stop."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ..errors import AnswerError, RequestError
from ..model.loading import LoadedModel
from ..records import Delta, FinishReason, Logprob, Prompt, SamplingParams
from .detokenizer import Detokenizer, StopStrings
from .grammar import Constraint
from .logits_processor import LogitsProcessor, steer
from .sampler_output import SampledToken, read_sampled_tokens
from .sampling import Sampler, sample
from .vocabulary import logit_count, vocabulary_of


class Answer:
    """One of a request's `n` answers. It owns its tokens, sampling state and stop conditions."""

    def __init__(
        self,
        model: LoadedModel,
        params: SamplingParams,
        prompt: Prompt,
        index: int,
        constraint: Constraint | None = None,
    ) -> None:
        self.params = params
        self.token_ids: list[int] = []
        self.cached_tokens = 0
        room = model.context_length - len(prompt.token_ids)
        self.max_tokens = min(params.max_tokens or room, room)
        self._index = index
        self._prompt_token_ids = prompt.token_ids
        self._vocabulary = None if params.logprobs is None else vocabulary_of(model)

        endings = params.stop_token_ids | model.end_token_ids
        self._ending_token_ids = params.stop_token_ids if params.ignore_eos else endings
        self.sampler = Sampler(params, index, model.device)
        self.steering = LogitsProcessor(
            params, prompt.token_ids, endings, constraint, logit_count(model), model.device
        )
        self._stops = StopStrings(params.stop, keep=params.include_stop_string)
        self._detokenizer = Detokenizer(
            partial(
                model.processor.tokenizer.decode,
                skip_special_tokens=params.skip_special_tokens,
                clean_up_tokenization_spaces=False,
            )
        )

    def add(self, pick: SampledToken) -> Delta:
        if not pick.is_sound:
            raise AnswerError("no token has a finite logit; if the dtype is float16, try another")
        self.steering.accept(pick.token_id)
        self.token_ids.append(pick.token_id)
        text, reason = self._detokenize(pick.token_id)
        return Delta(
            index=self._index,
            token_id=pick.token_id,
            text=text,
            logprob=self._logprob(pick),
            prompt_token_ids=self._prompt_token_ids,
            cached_tokens=self.cached_tokens,
            completion_tokens=len(self.token_ids),
            finish_reason=reason,
        )

    def _detokenize(self, token_id: int) -> tuple[str, FinishReason | None]:
        is_ending = token_id in self._ending_token_ids
        is_silent = is_ending and not self.params.include_stop_string
        piece = "" if is_silent else self._detokenizer.add(token_id)

        reason: FinishReason | None = None
        if is_ending or (self.steering.constraint and self.steering.constraint.is_complete):
            reason = "stop"
        elif len(self.token_ids) >= self.max_tokens:
            reason = "length"
        if reason:
            piece += self._detokenizer.rest()

        if len(self.token_ids) <= self.params.min_tokens:
            return piece, reason
        text = self._stops.add(piece, is_last=reason is not None)
        return text, "stop" if self._stops.found else reason

    def _logprob(self, token: SampledToken) -> Logprob | None:
        if self._vocabulary is None or self.params.logprobs is None:
            return None
        own, *likeliest = (
            Logprob(self._vocabulary.decode_bytes([token_id]), value)
            for token_id, value in token.logprobs[: 1 + self.params.logprobs]
        )
        return Logprob(own.token, own.value, tuple(likeliest))


def start_answers(model: LoadedModel, params: SamplingParams, prompt: Prompt) -> list[Answer]:
    """This may compile a grammar, so keep it off the event loop and the model's thread."""
    _check_token_ids(params, logit_count(model))
    start = Constraint.compile(params.grammar, vocabulary_of(model)) if params.grammar else None
    return [
        Answer(model, params, prompt, index, start.copy() if start else None)
        for index in range(params.n)
    ]


def extend_answers(answers: Sequence[Answer], logits: Tensor) -> list[Delta | Exception]:
    """Adds a token to each answer, from its row of `logits`. One that fails harms no other."""
    scores = steer(logits, [answer.steering for answer in answers])
    token_ids, highest = sample(scores, [answer.sampler for answer in answers])
    asked = (answer.params.logprobs for answer in answers)
    alternatives = max((count for count in asked if count is not None), default=None)
    sampled = read_sampled_tokens(token_ids, highest, logits, alternatives)

    results: list[Delta | Exception] = []
    for answer, token in zip(answers, sampled, strict=True):
        try:
            results.append(answer.add(token))
        except Exception as error:
            results.append(error)
    return results


def _check_token_ids(params: SamplingParams, count: int) -> None:
    named = {"logit_bias": params.logit_bias.keys(), "stop_token_ids": params.stop_token_ids}
    for param, token_ids in named.items():
        if max(token_ids, default=0) >= count:
            raise RequestError(f"{param}: this model's token ids end at {count - 1}", param=param)
