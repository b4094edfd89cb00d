"""Published rules to compare with. They are told every first token, and every exact size."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from limpet.router.placement.policy import Gauges

from .routers import Placement, RouterModel
from .traffic import Part, Request

_LLM_D_AFFINITY = 0.8


@dataclass(slots=True)
class Ledger:
    """What one router has sent to one engine."""

    open_requests: int = 0
    queued_tokens: int = 0  # uncached, of the requests that have no first token yet
    prefixes: OrderedDict[int, int] = field(default_factory=OrderedDict)
    prefix_tokens: int = 0

    def uncached(self, parts: Sequence[Part], total: int) -> int:
        for part in parts:
            if part.prefix not in self.prefixes:
                break
            total -= part.tokens
        return total

    def remember(self, parts: Sequence[Part], capacity: int) -> None:
        for part in reversed(parts):
            self.prefix_tokens += part.tokens - self.prefixes.pop(part.prefix, 0)
            self.prefixes[part.prefix] = part.tokens
        while self.prefix_tokens > capacity:
            self.prefix_tokens -= self.prefixes.popitem(last=False)[1]


# From an engine's ledger, and a request's uncached and total tokens: a score, of which least wins.
Rule = Callable[[Ledger, int, int], tuple[int, ...]]


def least_loaded(ledger: Ledger, uncached: int, total: int) -> tuple[int, ...]:
    return (ledger.open_requests,)


def lmetric(ledger: Ledger, uncached: int, total: int) -> tuple[int, ...]:
    return ((ledger.queued_tokens + uncached) * (ledger.open_requests + 1),)


def llm_d(ledger: Ledger, uncached: int, total: int) -> tuple[int, ...]:
    return total - uncached < _LLM_D_AFFINITY * total, ledger.queued_tokens + uncached


RULES: dict[str, Rule] = {"lmetric": lmetric, "llm-d": llm_d}


class RivalRouter(RouterModel):
    """Applies a rule. Of engines that tie, it takes one at random."""

    def __init__(self, rule: Rule, engines: int, kv_tokens: int, rng: Random) -> None:
        self._rule = rule
        self._ledgers = [Ledger() for _ in range(engines)]
        self._kv_tokens = kv_tokens
        self._rng = rng

    def submit(self, request: Request, send: Callable[[Placement], None]) -> None:
        ledgers, total = self._ledgers, request.prompt_tokens
        uncached = [ledger.uncached(request.parts, total) for ledger in ledgers]
        order = self._rng.sample(range(len(ledgers)), len(ledgers))
        engine = min(order, key=lambda each: self._rule(ledgers[each], uncached[each], total))
        ledger, tokens = ledgers[engine], uncached[engine]
        ledger.open_requests += 1
        ledger.queued_tokens += tokens
        ledger.remember(request.parts, self._kv_tokens)

        def on_first_token() -> None:
            ledger.queued_tokens -= tokens

        def on_end() -> None:
            ledger.open_requests -= 1

        send(Placement(engine, on_first_token, on_end))

    def on_gauges(self, engine: int, gauges: Gauges | None) -> None:
        """These rules go by the router's own counts."""
