"""Counts how much of one engine's KV cache its open conversations need."""

from collections.abc import Sequence
from math import exp
from typing import NamedTuple

from ..media.blocks import Block
from ..placement.policy import Gauges
from .conversations import Conversation

# While turns wait, the caches are *tight*, and only these shares of one are given out. The rest is
# for answers, other requests, and the blocks of conversations that have just left. The gap between
# the two shares keeps a conversation from being admitted only to be evicted.
_ADMIT_UP_TO = 0.78
_EVICT_ABOVE = 0.9
# Older conversations end while a new one grows. So it reserves only this much of the way to the
# mean size of its job's prompts.
_GROWTH_RESERVED = 0.5
_CALIBRATED_OVER = 4  # caches' worth of tokens


class _Claim(NamedTuple):
    """What one conversation takes."""

    blocks: Sequence[Block]  # which others may share
    own_tokens: int  # that follow those blocks
    growth: float  # the tokens that it is expected to add


class KvRoom:
    """Its figures are the router's guesses at tokens. `capacity` converts the engine's to those."""

    def __init__(self) -> None:
        self.claims: dict[Conversation, _Claim] = {}
        self.used = 0  # A prefix that several conversations share counts once.
        self._growth = 0.0
        self._holders: dict[int, int] = {}  # for each block
        self._gauges: Gauges | None = None
        self._guessed = 0.0  # a fading sum of guesses at prompts
        self._counted = 0.0  # the same sum of the engine's own counts of them
        self._unchecked = 0  # guessed tokens that the engine's next reading will have counted

    @property
    def kv_tokens(self) -> int | None:
        return self._gauges and self._gauges.kv_tokens

    @property
    def is_known(self) -> bool:
        """Whether the engine has shown its cache's size, that it hits, and how it counts tokens."""
        return bool(
            self.kv_tokens and self._gauges and self._gauges.cached_tokens and self._counted
        )

    @property
    def capacity(self) -> float:
        rate = self._guessed / self._counted if self._counted else 1
        return (self.kv_tokens or 0) * rate

    def left_with(
        self, conversation: Conversation, blocks: Sequence[Block], *, is_tight: bool
    ) -> float:
        """The tokens that would be left to give out if it came here. It fits if any are."""
        shared = sum(block.tokens for block in blocks if block.key in self._holders)
        needed = self.used + conversation.tokens - shared
        if not is_tight:
            return self.capacity - needed
        return _ADMIT_UP_TO * self.capacity - needed - self._growth - _growth_of(conversation)

    def overflows(self, *, is_tight: bool) -> bool:
        return (
            len(self.claims) > 1 and self.used > (_EVICT_ABOVE if is_tight else 1) * self.capacity
        )

    def add(self, conversation: Conversation, blocks: Sequence[Block]) -> None:
        own_tokens = conversation.tokens - sum(block.tokens for block in blocks)
        self.claims[conversation] = claim = _Claim(blocks, own_tokens, _growth_of(conversation))
        self._count(claim, 1)

    def remove(self, conversation: Conversation) -> None:
        self._count(self.claims.pop(conversation), -1)

    def on_answer(self, guess: int) -> None:
        self._unchecked += guess

    def on_usage(self, guess: int, tokens: int) -> None:
        """A reply's own count is exact, so the engine's counter is used only where none has one."""
        self._unchecked = 0
        self._calibrate(guess, tokens)

    def read(self, gauges: Gauges | None) -> None:
        before = self._gauges.prompt_tokens if self._gauges else None
        if self._unchecked and before is not None and gauges and gauges.prompt_tokens:
            self._calibrate(self._unchecked, gauges.prompt_tokens - before)
        self._unchecked = 0
        self._gauges = gauges

    def _calibrate(self, guess: int, tokens: int) -> None:
        if self.kv_tokens and tokens > 0:
            fading = exp(-tokens / (_CALIBRATED_OVER * self.kv_tokens))
            self._guessed = self._guessed * fading + guess
            self._counted = self._counted * fading + tokens

    def _count(self, claim: _Claim, change: int) -> None:
        self.used += change * claim.own_tokens
        self._growth += change * claim.growth
        for block in claim.blocks:
            before = self._holders.pop(block.key, 0)
            if before + change:
                self._holders[block.key] = before + change
            if not (before and before + change):
                self.used += change * block.tokens


def _growth_of(conversation: Conversation) -> float:
    return _GROWTH_RESERVED * max(0, conversation.job.tokens.value - conversation.tokens)
