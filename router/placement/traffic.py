"""What one model's recent requests were like. It scales every cost, in place of tuning."""

from collections.abc import Sequence
from math import exp, log

from ..media.blocks import Block
from ..media.sizes import Kind

# Part: Turns a request's guessed sizes into tokens, and learns from the engines how far off they
# are.
_STEP = 0.05  # so one reply, such as one to a lying header, moves a rate by about 5% at most
_LEAST_RATE, _GREATEST_RATE = 1 / 64, 64.0


class Prices:
    """One model's real tokens for each guessed token, by kind."""

    def __init__(self) -> None:
        self._rates = [1.0] * len(Kind)

    def of(self, blocks: Sequence[Block]) -> list[float]:
        rates = self._rates
        return [rates[block.kind] * block.tokens for block in blocks]

    def calibrate(self, blocks: Sequence[Block], prompt_tokens: int) -> None:
        """Each kind takes the blame for the error in proportion to its share of the price."""
        by_kind = [0.0] * len(Kind)
        for block, price in zip(blocks, self.of(blocks), strict=True):
            by_kind[block.kind] += price
        if not (guess := sum(by_kind)):
            return
        error = (prompt_tokens - guess) / max(prompt_tokens, guess)
        for kind, price in enumerate(by_kind):
            rate = self._rates[kind] * (1 + _STEP * error * price / guess)
            self._rates[kind] = min(max(rate, _LEAST_RATE), _GREATEST_RATE)


_SIZE_DECAY, _REUSE_DECAY = 0.01, 0.007
# One of several routers sees only some of the repeats, so the true share is higher than its own.
_UNSEEN_REUSE = 0.5
_NO_REUSE = 0.03  # a new router needs 500 requests with no repeat to fall this low


class Traffic:
    """Moving averages over a few hundred requests."""

    def __init__(self) -> None:
        self.prices = Prices()
        self.typical_price = 1.0  # a geometric mean, which no single request can move far
        self.reuse = 1.0  # the share of a prompt that is likely to be at its home; at first, all
        self._requests = 0
        self._log_price = 0.0
        self._seen_reuse = 1.0

    def count(self, price: float, reused_share: float) -> None:
        self._requests += 1
        self._log_price += max(_SIZE_DECAY, 1 / self._requests) * (log(1 + price) - self._log_price)
        self.typical_price = exp(self._log_price)
        self._seen_reuse += _REUSE_DECAY * (reused_share - self._seen_reuse)
        self.reuse = max(0, self._seen_reuse - _NO_REUSE) ** _UNSEEN_REUSE
