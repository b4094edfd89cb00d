"""Holds each named client to its requests at once and its tokens a minute."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from ..http.errors import Refusal
from ..media.hints import Demand
from .client import Client

_SHORTEST_GUESS = 256  # tokens, for an answer that states no limit
_FADING = 0.9  # The longest recent answer counts this much less with each answer after it.


class TokenBucket:
    """Holds a minute's tokens, and refills evenly. It reads no clock: callers give the time.

    A request may overdraw it, since its cost is known only at its end. The debt delays the next.
    """

    def __init__(self) -> None:
        self._per_minute: int | None = None
        self._spent = 0.0  # Unlike a balance, this means the same under a new limit.
        self._updated = 0.0

    def set_limit(self, per_minute: int | None, now: float) -> None:
        self._refill(now)
        self._per_minute = per_minute

    def spend(self, tokens: int, now: float) -> None:
        """A negative number gives tokens back."""
        self._refill(now)
        self._spent = max(0.0, self._spent + tokens) if self._per_minute else 0.0

    def wait(self, now: float, refund: int = 0) -> float:
        """Seconds until it holds a token, or would if `refund` tokens came back."""
        if not self._per_minute:
            return 0.0
        self._refill(now)
        return max(0.0, self._spent - refund + 1 - self._per_minute) * 60 / self._per_minute

    def _refill(self, now: float) -> None:
        earned = (now - self._updated) * (self._per_minute or 0) / 60
        self._spent = max(0.0, self._spent - earned)
        self._updated = now


@dataclass(slots=True)
class _Account:
    """What one client is using."""

    bucket: TokenBucket = field(default_factory=TokenBucket)
    # Its open requests, by whether they are about a stored response. Those count apart, so that
    # background work which fills the limit can still be fetched and cancelled.
    open: Counter[bool] = field(default_factory=Counter)
    advanced: int = 0  # tokens that open requests have paid in advance
    longest_answer: float = 0
    line: asyncio.Lock = field(default_factory=asyncio.Lock)  # held by the first that waits
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    def check_tokens(self) -> None:
        """Refuses only for tokens that are surely spent, since any advance may come back."""
        if wait := self.bucket.wait(time.monotonic(), refund=self.advanced):
            seconds = math.ceil(wait)
            message = f"This key is past its tokens a minute. Try again in {seconds} s."
            raise Refusal(429, "rate_limit_exceeded", message, {"Retry-After": str(seconds)})


class Charge:
    """One request's part of its client's quotas. It must be settled exactly once."""

    def __init__(self, account: _Account, is_about_stored: bool) -> None:
        self._account = account
        self._is_about_stored = is_about_stored
        self._demand: Demand | None = None
        self._advance = 0
        account.open[is_about_stored] += 1

    async def pay_advance(self, demand: Demand) -> None:
        """Charges the most that the request is likely to cost, so that a burst cannot overspend.

        While earlier advances leave no tokens, it waits for them to be settled. Raises a Refusal
        if they then turn out to be spent.
        """
        account = self._account
        async with account.line:
            while wait := account.bucket.wait(time.monotonic()):
                account.check_tokens()
                account.settled.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        await account.settled.wait()
            answer = demand.longest_answer or max(_SHORTEST_GUESS, round(account.longest_answer))
            self._demand = demand
            self._advance = demand.prompt + demand.answers * answer
            account.advanced += self._advance
            account.bucket.spend(self._advance, time.monotonic())

    def settle(self, tokens: int, output_tokens: int) -> None:
        account = self._account
        account.open[self._is_about_stored] -= 1
        if self._demand is None:
            return
        account.advanced -= self._advance
        account.bucket.spend(tokens - self._advance, time.monotonic())
        answer = output_tokens / self._demand.answers
        account.longest_answer = max(answer, _FADING * account.longest_answer)
        account.settled.set()


class Quotas:
    """Accounts go by a client's name, and so outlast a reload of the config."""

    def __init__(self) -> None:
        self._accounts = defaultdict[str, _Account](_Account)

    def admit(self, client: Client, *, runs_model: bool, is_about_stored: bool) -> Charge:
        """Raises a Refusal if the client is past a quota. It needs no body."""
        account = self._accounts[client.name]
        account.bucket.set_limit(client.tokens_per_minute, time.monotonic())
        if runs_model:
            account.check_tokens()
        if client.max_concurrent and account.open[is_about_stored] >= client.max_concurrent:
            message = f"This key is at its limit of {client.max_concurrent} requests at once."
            raise Refusal(429, "concurrency_limit_exceeded", message, {"Retry-After": "1"})
        return Charge(account, is_about_stored)
