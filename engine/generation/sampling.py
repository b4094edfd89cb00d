"""From logits to a token."""

import torch
from torch import Tensor

from .records import SamplingParams

# Dividing by less than this overflows, and would pick the likeliest token anyway.
_GREEDY_BELOW = 1e-5


class Sampler:
    """One for each sequence, so that a seed gives one answer whatever else is running."""

    def __init__(self, params: SamplingParams, device: torch.device) -> None:
        self._params = params
        self._generator = torch.Generator(device)
        if params.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(params.seed % 2**64)

    def pick(self, logits: Tensor) -> int:
        if self._params.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        weights = torch.softmax(logits.float() / self._params.temperature, dim=-1)
        if self._params.top_p < 1:
            weights = _nucleus(weights, self._params.top_p)
        return int(torch.multinomial(weights, 1, generator=self._generator))


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Zero all but the fewest tokens that together reach `top_p`. One always stays."""
    ranked, order = probabilities.sort(descending=True)
    beyond = ranked.cumsum(-1) - ranked >= top_p
    beyond[0] = False
    return probabilities.scatter(-1, order, ranked.masked_fill(beyond, 0))
