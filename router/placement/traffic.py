"""Learns one model's typical request from its traffic, so that the costs need no tuning."""

from collections.abc import Sequence
from math import exp, log

from ..media.blocks import Block
from ..media.sizes import Kind

_STEP = 0.05  # one reply moves a rate by at most 5%, even if an image's header lied
_LEAST_RATE = 1 / 64
_GREATEST_RATE = 64.0
_SIZE_DECAY = 0.01  # the weight of each request in the average price
_REUSE_DECAY = 0.007  # the weight of each request in the average reuse
# One of several routers sees only some repeats, so the share that it sees is raised to this power.
_UNSEEN_REUSE = 0.5
_TIME_DECAY = 0.2  # the weight of each timed request
_COSTLY_HIT = 0.7
_CLEAR_CASE = 0.3  # a prompt is a hit or a miss if less than this share of it is the other
_NO_REUSE = 0.03  # reuse below this counts as none; reaching it takes 500 requests with no repeat


class Traffic:
    """Moving averages of one model's prompts, over a few hundred requests."""

    def __init__(self) -> None:
        self.prices = Prices()
        self.typical_price = 1.0  # in tokens; a geometric mean, so that no request moves it far
        self.reuse = 1.0  # the share of a prompt, from 0 to 1, that its home is likely to hold
        self._requests = 0
        self._log_price = 0.0
        self._seen_reuse = 1.0
        self._log_seconds: dict[bool, float] = {}  # for a token, by whether its prompt was a hit

    @property
    def hit_price(self) -> float:
        """The time that a hit takes, as a share of a miss's. It is 0 unless that share is large.

        A hit is not always cheap: vLLM may encode an image again although it has the prefix. But
        any time also includes a step that all requests share, so a small share is no real work.
        """
        times = self._log_seconds
        share = exp(times[True] - times[False]) if len(times) == 2 else 0
        return min(1, share) if share > _COSTLY_HIT else 0

    def count_time(self, seconds: float, price: float, held: float) -> None:
        """Takes the time of a prompt of that price, of which its engine seemed to hold some."""
        is_hit = held > price / 2
        if seconds > 0 and min(held, price - held) < _CLEAR_CASE * price:
            sample = log(seconds / price)
            mean = self._log_seconds.get(is_hit, sample)
            self._log_seconds[is_hit] = mean + _TIME_DECAY * (sample - mean)

    def count(self, price: float, reused_share: float) -> None:
        self._requests += 1
        self._log_price += max(_SIZE_DECAY, 1 / self._requests) * (log(1 + price) - self._log_price)
        self.typical_price = exp(self._log_price)
        self._seen_reuse += _REUSE_DECAY * (reused_share - self._seen_reuse)
        self.reuse = max(0, self._seen_reuse - _NO_REUSE) ** _UNSEEN_REUSE


class Prices:
    """Converts estimated tokens to real ones, at a rate that it learns for each `Kind`."""

    def __init__(self) -> None:
        self._rates = [1.0] * len(Kind)

    def of(self, blocks: Sequence[Block]) -> list[float]:
        rates = self._rates
        return [rates[block.kind] * block.tokens for block in blocks]

    def calibrate(self, blocks: Sequence[Block], prompt_tokens: int) -> None:
        """Moves each kind's rate towards the engine's count, by that kind's share of the prompt."""
        by_kind = [0.0] * len(Kind)
        for block, price in zip(blocks, self.of(blocks), strict=True):
            by_kind[block.kind] += price
        if not (guess := sum(by_kind)):
            return
        error = (prompt_tokens - guess) / max(prompt_tokens, guess)
        for kind, price in enumerate(by_kind):
            rate = self._rates[kind] * (1 + _STEP * error * price / guess)
            self._rates[kind] = min(max(rate, _LEAST_RATE), _GREATEST_RATE)
