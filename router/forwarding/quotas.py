"""Holds each named client to its requests at once and its tokens a minute."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from ..clients.client import ANONYMOUS
from ..clients.token_bucket import TokenBucket
from ..http.errors import Refusal
from ..http.routes import NO_MODEL_PATHS
from .exchange import Exchange
from .observer import Observer

_ANSWER_GUESS = 256  # tokens, or a burst of tiny prompts would cost next to nothing until it ended


@dataclass(slots=True)
class _Account:
    """What one client is using."""

    bucket: TokenBucket = field(default_factory=TokenBucket)
    # Its open requests by `id`, with the tokens that each has paid in advance.
    advances: dict[int, int] = field(default_factory=dict)


class Quotas(Observer):
    """Counts a request from `admit` to `on_finish`. Accounts go by name, and outlast a reload."""

    def __init__(self) -> None:
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)

    def admit(self, exchange: Exchange) -> None:
        """Raises a Refusal if the client is past a quota. It needs no body."""
        if (client := exchange.client) is ANONYMOUS:
            return
        account, now = self._accounts[client.name], time.monotonic()
        account.bucket.set_limit(client.tokens_per_minute, now)
        if _runs_a_model(exchange) and (wait := account.bucket.wait(now)):
            raise _out_of_tokens(wait)
        if client.max_concurrent and len(account.advances) >= client.max_concurrent:
            message = f"This key is at its limit of {client.max_concurrent} requests at once."
            raise Refusal(429, "concurrency_limit_exceeded", message, {"Retry-After": "1"})
        account.advances[id(exchange)] = 0

    def on_hints(self, exchange: Exchange) -> None:
        """Checks again, since a whole burst is admitted before any of it has a known size."""
        if not (exchange.client.tokens_per_minute and exchange.hints and _runs_a_model(exchange)):
            return
        account, now = self._accounts[exchange.client.name], time.monotonic()
        if wait := account.bucket.wait(now):
            raise _out_of_tokens(wait)
        account.advances[id(exchange)] = advance = exchange.hints.tokens + _ANSWER_GUESS
        account.bucket.spend(advance, now)

    def on_finish(self, exchange: Exchange) -> None:
        if exchange.client is ANONYMOUS:
            return
        account = self._accounts[exchange.client.name]
        if advance := account.advances.pop(id(exchange), 0):
            account.bucket.spend(exchange.tokens - advance, time.monotonic())


def _runs_a_model(exchange: Exchange) -> bool:
    """Fetching or cancelling a stored response has no body, and repeats a usage that is paid."""
    return exchange.request.body_exists and exchange.route not in NO_MODEL_PATHS


def _out_of_tokens(wait: float) -> Refusal:
    seconds = math.ceil(wait)
    message = f"This key is past its tokens a minute. Try again in {seconds} s."
    return Refusal(429, "rate_limit_exceeded", message, {"Retry-After": str(seconds)})
