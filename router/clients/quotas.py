"""Holds each named client to its requests at once and its tokens a minute."""

import asyncio
import math
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from ..http.errors import Refusal
from ..media.hints import Demand
from ..scheduler.record import Request


# Part: Holds a client to its tokens a minute.
class TokenBucket:
    """Holds a minute's tokens, and refills evenly. It reads no clock: callers give the time.

    A request may overdraw it, since its cost is known only at its end. The debt delays the next.
    """

    def __init__(self) -> None:
        self._per_minute: int | None = None
        self._spent = 0.0  # and not the balance, so that it means the same under a new limit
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
        self._spent, self._updated = max(0.0, self._spent - earned), now


_SHORTEST_GUESS = 256  # tokens, for an answer with no stated limit
_FADING = 0.9  # of the longest recent answer, with each one after it


@dataclass(slots=True)
class _Account:
    """What one client is using."""

    bucket: TokenBucket = field(default_factory=TokenBucket)
    # Its open requests by `id`. Those about a stored response count apart, so that background work
    # that fills the limit can still be fetched and cancelled.
    open: dict[bool, set[int]] = field(default_factory=lambda: {False: set(), True: set()})
    advances: dict[int, int] = field(default_factory=dict)  # the tokens that each has paid so far
    advanced: int = 0  # their sum
    longest_answer: float = 0  # lately
    line: asyncio.Lock = field(default_factory=asyncio.Lock)  # held by the first that waits
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    def check_tokens(self) -> None:
        """Refuses only for tokens that are surely spent: any advance may come back."""
        if wait := self.bucket.wait(time.monotonic(), refund=self.advanced):
            seconds = math.ceil(wait)
            message = f"This key is past its tokens a minute. Try again in {seconds} s."
            raise Refusal(429, "rate_limit_exceeded", message, {"Retry-After": str(seconds)})

    def guess_cost(self, demand: Demand) -> int:
        answer = demand.longest_answer or max(_SHORTEST_GUESS, round(self.longest_answer))
        return demand.prompt + demand.answers * answer


class Quotas:
    """Counts a request from `admit` to `settle`. Accounts go by name, and outlast a reload."""

    def __init__(self) -> None:
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)

    def admit(self, request: Request) -> None:
        """Raises a Refusal if the client is past a quota. It needs no body."""
        if not (client := request.client).scope:
            return
        account = self._accounts[client.name]
        account.bucket.set_limit(client.tokens_per_minute, time.monotonic())
        if request.runs_model:
            account.check_tokens()
        requests = account.open[bool(request.stored_response)]
        if client.max_concurrent and len(requests) >= client.max_concurrent:
            message = f"This key is at its limit of {client.max_concurrent} requests at once."
            raise Refusal(429, "concurrency_limit_exceeded", message, {"Retry-After": "1"})
        requests.add(id(request))

    async def take_advance(self, request: Request) -> None:
        """Charges the most that a request is likely to cost, so that a burst cannot overspend.

        While earlier advances leave no tokens, it waits for them to settle. Raises a Refusal if
        they then turn out to be spent.
        """
        if not (request.client.tokens_per_minute and request.demand and request.runs_model):
            return
        account, began = self._accounts[request.client.name], time.monotonic()
        try:
            async with account.line:
                while wait := account.bucket.wait(time.monotonic()):
                    account.check_tokens()
                    account.settled.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(wait):
                            await account.settled.wait()
                account.advances[id(request)] = advance = account.guess_cost(request.demand)
                account.advanced += advance
                account.bucket.spend(advance, time.monotonic())
        finally:
            request.queued_for += time.monotonic() - began

    def settle(self, request: Request) -> None:
        if not request.client.scope:
            return
        account = self._accounts[request.client.name]
        account.open[bool(request.stored_response)].discard(id(request))
        if (advance := account.advances.pop(id(request), None)) is None:
            return
        account.advanced -= advance
        account.bucket.spend(request.tokens - advance, time.monotonic())
        answer = request.output_tokens / (request.demand.answers if request.demand else 1)
        account.longest_answer = max(answer, _FADING * account.longest_answer)
        account.settled.set()
