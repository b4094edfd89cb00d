"""One answer in the making: it picks each token, words it, and knows when it is done."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ..model.loading import LoadedModel
from ..records import Prompt
from .records import Delta, FinishReason, SamplingParams
from .sampling import Sampler
from .text import Detokenizer, StopStrings


class Answer:
    def __init__(
        self, model: LoadedModel, params: SamplingParams, prompt_tokens: int, index: int
    ) -> None:
        self.token_ids: list[int] = []
        self.cached_tokens = 0
        self._index = index
        self._prompt_tokens = prompt_tokens
        self.max_tokens = params.max_tokens or model.context_length - prompt_tokens
        self._end_token_ids = model.end_token_ids
        self._sampler = Sampler(params, model.device)
        self._stops = StopStrings(params.stop)
        self._detokenizer = Detokenizer(
            partial(
                model.processor.tokenizer.decode,
                skip_special_tokens=True,
                clean_up_tokenization_spaces=False,
            )
        )

    def extend(self, logits: Tensor) -> Delta:
        token_id = self._sampler.pick(logits)
        self.token_ids.append(token_id)

        reason: FinishReason | None = None
        if token_id in self._end_token_ids:
            piece, reason = "", "stop"
        else:
            piece = self._detokenizer.add(token_id)
            if len(self.token_ids) >= self.max_tokens:
                reason = "length"
        if reason:
            piece += self._detokenizer.rest()

        text = self._stops.add(piece, is_last=reason is not None)
        if self._stops.found:
            reason = "stop"
        return Delta(
            self._index, text, self._prompt_tokens, self.cached_tokens, len(self.token_ids), reason
        )


def start_answers(model: LoadedModel, params: SamplingParams, prompt: Prompt) -> list[Answer]:
    return [Answer(model, params, len(prompt.token_ids), index) for index in range(params.n)]


def extend_answers(answers: Sequence[Answer], logits: Tensor) -> list[Delta | Exception]:
    """Adds a token to each answer, from its row of `logits`."""
    return [answer.extend(row) for answer, row in zip(answers, logits, strict=True)]
