"""Weighs what a request would cost on each engine, and keeps account of it once it is sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, sqrt
from operator import attrgetter
from typing import cast

from ..media.blocks import Block
from .affinity import LONG_TEXT, Affinity
from .load import EngineLoad, FleetLoad
from .policy import Candidate, Choice, E, Plan, Reason, why_passed_over
from .prefixes import PrefixIndex
from .rendezvous import first_ranked
from .traffic import Traffic

# Costs are in tokens of prefill that the request waits behind. A miss costs more than its own
# tokens: it also slows every answer that is running, and pushes something else out of the cache.
_MISS = 4
_RUNNING_REQUEST = 0.1  # of a typical request's price
_UNSEEN_PROGRESS = 0.5  # of a prompt whose first token will not be seen, this much counts as queued
_MOST_QUEUED = 16  # typical prices for one request, whatever its headers claim
_ANY_ORDER = 6  # an image that hits in any later prompt is worth this much more at its home
_WORTH_WAITING = 0.25  # of its price, saved by waiting for an engine that is at its limit
_LEAST_SLACK = 3  # requests over its share that an engine with no gauges may always have
_SHORTLIST = 12  # the best of these is nearly the best of hundreds, and routers overflow alike
_NAME, _IN_FLIGHT, _WEIGHT = map(attrgetter, ("name", "in_flight", "weight"))


@dataclass(slots=True)
class Quote:
    """A request's price, and what each engine is believed to hold of it."""

    blocks: Sequence[Block]
    prices: Sequence[float]
    at_stake: float  # the tokens after the common prefix
    held: dict[str, float]  # of those, by engine
    at_home: float  # of those, assumed to be at its home although this router never sent them
    lone_image: int | None  # the key of its only image, in a first turn with no session
    is_streamed: bool
    now: int


class LeastCost(Plan):
    """Chooses the least of: tokens queued + requests running + tokens missed, each weighted."""

    def __init__(
        self,
        affinity: Affinity,
        quote: Quote,
        traffic: Traffic,
        loads: FleetLoad,
        prefixes: PrefixIndex,
    ) -> None:
        self._affinity, self._quote = affinity, quote
        self._traffic, self._loads, self._prefixes = traffic, loads, prefixes
        self._engine: str | None = None  # of the latest attempt
        self._queued_on: EngineLoad | None = None
        self._queued = 0.0
        self._ranked: object = None  # the key and the engines that `_home` is for
        self._home: object = None
        self._sent_blocks: Sequence[Block] = ()

    @property
    def key(self) -> int:
        return self._affinity.key

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E]:
        quote = self._quote
        # An image's home is a promise, so an idle fleet keeps it whatever this router remembers.
        goes_home = quote.lone_image is not None and self._are_idle(usable)
        if goes_home and quote.lone_image and self._affinity.reason is not Reason.HOME:
            self._affinity = Affinity(quote.lone_image, Reason.HOME, self._affinity.images)
        key, follow = self._affinity.key, self._affinity.follow

        candidates = first_ranked(key, usable, _SHORTLIST)
        home = candidates[0] if len(usable) == len(engines) else self._home_among(engines)
        if len(candidates) < len(usable):
            candidates += self._beyond_shortlist(candidates, usable)
        wanted = candidates[0]
        if follow and self._loads.hits_out_of_order(follow):
            wanted = next((engine for engine in candidates if engine.name == follow), wanted)

        engine = wanted if goes_home else self._cheapest(candidates, wanted)
        reason = self._explain(engine, home, wanted)
        self._account(engine.name, reason, is_first=not engine.in_flight)
        return Choice(engine, reason)

    def worth_waiting_for(self, engines: Sequence[E], usable: Sequence[E]) -> E | None:
        quote, least_gain = self._quote, _WORTH_WAITING * sum(self._quote.prices)
        home = self._home_among(engines) if quote.at_home > least_gain else None

        def cached(engine: E) -> float:
            return max(quote.held.get(engine.name, 0), quote.at_home if engine is home else 0)

        holders = [engine for engine in engines if engine.name in quote.held] if quote.held else []
        holder = max([*holders, home] if home else holders, key=cached, default=None)
        return holder if holder and cached(holder) - max(map(cached, usable)) > least_gain else None

    def on_answer(self) -> None:
        if self._engine is not None and (load := self._queued_on):
            self._prefixes.settle(self._engine, self._sent_blocks, is_computed=True)
            self._prefixes.trim(self._engine, load.kv_tokens)
        self._sent_blocks = ()
        self.on_release()

    def on_usage(self, prompt_tokens: int) -> None:
        self._traffic.prices.calibrate(self._quote.blocks, prompt_tokens)

    def on_release(self) -> None:
        if self._engine is not None and (load := self._queued_on):
            load.queued_tokens = max(0, load.queued_tokens - self._queued)
            self._prefixes.settle(self._engine, self._sent_blocks, is_computed=False)
            self._queued_on = None

    def _home_among(self, engines: Sequence[E]) -> E:
        """A request that waits asks several times, and each answer hashes every engine's name."""
        if self._ranked != (ranked := (self._affinity.key, engines)):
            self._ranked, self._home = ranked, first_ranked(*ranked, 1)[0]
        return cast(E, self._home)

    def _beyond_shortlist(self, shortlist: Sequence[E], usable: Sequence[E]) -> list[E]:
        """Those that hold the prompt, and the quietest, so that a hot key can fill any fleet."""
        holders = self._quote.held.keys() - map(_NAME, shortlist)
        others = [engine for engine in usable if engine.name in holders] if holders else []
        if all(map(_IN_FLIGHT, shortlist)):
            others.append(min(usable, key=_IN_FLIGHT))
        return others

    def _are_idle(self, engines: Sequence[E]) -> bool:
        if any(map(_IN_FLIGHT, engines)):
            return False
        loads = (self._loads[engine.name] for engine in engines)
        return all(load.others_running + load.others_waiting < 1 for load in loads)

    def _cheapest(self, candidates: Sequence[E], wanted: E) -> E:
        """Of those that tie, the first, and so the home."""
        mean = sum(map(_IN_FLIGHT, candidates)) / sum(map(_WEIGHT, candidates))
        cheapest, least = wanted, inf
        for engine in candidates:
            load = self._loads[engine.name]
            # With no gauges, its count of requests is all that can show trouble.
            if not load.is_read and _is_piling_up(engine.in_flight, mean * engine.weight):
                continue
            if (cost := self._cost(engine, load, is_home=engine is wanted)) < least:
                cheapest, least = engine, cost
        return cheapest

    def _cost(self, engine: Candidate, load: EngineLoad, *, is_home: bool) -> float:
        quote, typical = self._quote, self._traffic.typical_price
        cached = quote.held.get(engine.name, 0)
        if is_home:
            cached = max(cached, quote.at_home * (_ANY_ORDER if load.hits_out_of_order else 1))
        queued = (load.queued_tokens if engine.in_flight else 0) + typical * load.extra_waiting
        running = _RUNNING_REQUEST * typical * (engine.in_flight + load.extra_running)
        missed = _MISS * (quote.at_stake - cached)
        return (queued + running) / engine.weight + missed

    def _explain(self, engine: E, home: E, wanted: E) -> Reason:
        held, images = self._quote.held, self._affinity.images
        if engine is home or self._affinity.reason is Reason.LEAST_LOADED:
            return self._affinity.reason
        if self._engine is not None:
            return Reason.FAILOVER
        if engine.name == self._affinity.follow and engine is wanted:
            return Reason.FOLLOWED
        if not home.healthy:
            return why_passed_over(home)
        if held.get(engine.name, 0) > max(held.get(home.name, 0), self._quote.at_home):
            return Reason.FOLLOWED
        is_new = bool(images) and all(image.engine is None for image in images)
        return Reason.SPREAD if is_new and not self._quote.at_home else Reason.SPILLED

    def _account(self, engine: str, reason: Reason, *, is_first: bool) -> None:
        if self._queued_on:
            self.on_release()
        quote, load = self._quote, self._loads[engine]
        blocks = quote.blocks
        if blocks and blocks[-1].media is None and blocks[-1].tokens < LONG_TEXT:
            blocks = blocks[:-1]  # a last short question is not worth the memory
        first_new = len(blocks)
        if blocks:
            first_new -= self._prefixes.add(engine, blocks, quote.prices, quote.now)
        uncached = min(sum(quote.prices[first_new:]), sum(quote.prices) - quote.held.get(engine, 0))
        typical = self._traffic.typical_price
        self._queued = min(uncached, _MOST_QUEUED * typical)
        if quote.is_streamed:  # while it waits, it is likely to be behind another router's prompt
            self._queued += typical * (1 - (self._loads.own_share or 1))
        else:
            self._queued *= _UNSEEN_PROGRESS
        load.queued_tokens = self._queued + (0 if is_first else load.queued_tokens)
        self._engine, self._queued_on, self._sent_blocks = engine, load, blocks
        for image in self._affinity.images:
            image.engine = engine
            if reason is Reason.SPREAD:
                image.spread_at = quote.now


def _is_piling_up(requests: int, share: float) -> bool:
    """Random arrivals vary a load by about its square root. Only more is a real overload."""
    return requests > share + _LEAST_SLACK and requests > share + 2 * sqrt(share)
