"""Sends a request to the engine where it costs least, and counts it there until it is answered.

The cost is `(queued + running) / weight + missed`, in tokens of prefill. `LeastCost._cost` explains
each term. A "price" is the estimated tokens of a prompt, or of one of its blocks.
"""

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

# A missed token costs this many queued ones, since computing it also slows every running answer and
# pushes something else out of the cache.
_MISS = 4
# While an engine is idle, a miss there slows nobody. It still takes GPU time and room in a cache.
_MISS_WHILE_IDLE = 2
_RUNNING_REQUEST = 0.1  # the share of a typical price that each running request costs
# A reply that is not streamed hides the end of its prefill, so this share of its prompt counts as
# queued for as long as it runs.
_UNSEEN_PROGRESS = 0.5
_MOST_QUEUED = 16  # one request queues at most this many typical prices, whatever its size
# A home's assumed tokens count this many times if it reuses an image anywhere in a prompt.
_ANY_ORDER = 6
_WORTH_WAITING = 0.25  # a request waits for a full engine that saves over this share of its price
_LEAST_SLACK = 3  # an engine with no gauges may always run this many requests over its share
# Only a key's first engines are compared. That is nearly as good as comparing hundreds, and it
# makes every router overflow to the same ones.
_SHORTLIST = 12
_NAME = attrgetter("name")
_IN_FLIGHT = attrgetter("in_flight")
_WEIGHT = attrgetter("weight")


@dataclass(slots=True)
class Quote:
    """A request's price, and what each engine is believed to hold of it."""

    blocks: Sequence[Block]
    prices: Sequence[float]  # the tokens of each block
    at_stake: float  # the tokens after the common prefix, which are all that a choice can save
    held: dict[str, float]  # how many of the tokens at stake each engine is believed to hold
    at_home: float  # the tokens assumed to be at its home, as when another router sent them
    lone_image: int | None  # the key of its only image, in a first turn with no session
    is_streamed: bool
    now: int  # the number of requests that this router has placed


class LeastCost(Plan):
    """One request's plan under the sticky policy. It also records where the request went."""

    def __init__(
        self,
        affinity: Affinity,
        quote: Quote,
        traffic: Traffic,
        loads: FleetLoad,
        prefixes: PrefixIndex,
    ) -> None:
        self._affinity = affinity
        self._quote = quote
        self._traffic = traffic
        self._loads = loads
        self._prefixes = prefixes
        self._engine: str | None = None  # where the latest attempt went
        self._queued_on: EngineLoad | None = None
        self._queued = 0.0
        self._queued_hits = 0.0
        self._is_first_in_line = False
        self._held = 0.0  # the tokens that the engine of the latest attempt was believed to hold
        self._ranked: object = None  # the key and the engines that `_home` is for
        self._home: object = None
        self._sent_blocks: Sequence[Block] = ()

    @property
    def key(self) -> int:
        return self._affinity.key

    def choose(self, engines: Sequence[E], usable: Sequence[E]) -> Choice[E]:
        quote = self._quote
        # The manual promises that on an idle fleet a lone image goes home, whatever came before.
        goes_home = quote.lone_image is not None and self._are_idle(usable)
        if goes_home and quote.lone_image and self._affinity.reason is not Reason.HOME:
            self._affinity = Affinity(quote.lone_image, Reason.HOME, self._affinity.images)
        key = self._affinity.key
        follow = self._affinity.follow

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
        quote = self._quote
        least_gain = _WORTH_WAITING * sum(self._quote.prices)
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

    def on_timed(self, seconds: float) -> None:
        if self._is_first_in_line:  # Any other's time includes the prompts that were ahead of it.
            self._traffic.count_time(seconds, sum(self._quote.prices), self._held)

    def on_usage(self, prompt_tokens: int) -> None:
        self._traffic.prices.calibrate(self._quote.blocks, prompt_tokens)

    def on_release(self) -> None:
        if self._engine is not None and (load := self._queued_on):
            load.queued_tokens = max(0, load.queued_tokens - self._queued)
            load.queued_hits = max(0, load.queued_hits - self._queued_hits)
            self._prefixes.settle(self._engine, self._sent_blocks, is_computed=False)
            self._queued_on = None

    def _home_among(self, engines: Sequence[E]) -> E:
        """The key's home. It is cached, since a waiting request asks for it often."""
        ranked = (self._affinity.key, engines)
        if self._ranked != ranked:
            self._ranked = ranked
            self._home = first_ranked(*ranked, 1)[0]
        return cast(E, self._home)

    def _beyond_shortlist(self, shortlist: Sequence[E], usable: Sequence[E]) -> list[E]:
        """Adds engines that hold the prompt, and the quietest, so a hot key can use any engine."""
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
        """The candidate of least cost. A tie goes to the first, which is the nearest to home."""
        mean = sum(map(_IN_FLIGHT, candidates)) / sum(map(_WEIGHT, candidates))
        has_idle = self._loads.is_alone and not all(map(_IN_FLIGHT, candidates))
        cheapest = wanted
        least = inf
        for engine in candidates:
            load = self._loads[engine.name]
            # An engine with no gauges shows trouble only by piling up requests, so skip it then.
            if not load.is_read and _is_piling_up(engine.in_flight, mean * engine.weight):
                continue
            if (
                cost := self._cost(engine, load, is_home=engine is wanted, has_idle=has_idle)
            ) < least:
                cheapest = engine
                least = cost
        return cheapest

    def _cost(self, engine: Candidate, load: EngineLoad, *, is_home: bool, has_idle: bool) -> float:
        """The request's cost on this engine, in tokens of prefill. Only differences matter."""
        quote = self._quote
        typical = self._traffic.typical_price
        cached = quote.held.get(engine.name, 0)
        if is_home:
            cached = max(cached, quote.at_home * (_ANY_ORDER if load.hits_out_of_order else 1))
        # Queued: the prompt tokens that the engine must compute first. Each of our requests adds
        # from 0 to 17 typical prices. Other routers' waiting requests add one typical price for
        # each above the fleet's mean, and subtract for those below it, so the term can be negative.
        queued = (load.queued_tokens if engine.in_flight else 0) + typical * load.extra_waiting
        # Running: the slowdown from sharing the GPU, at a tenth of a typical price, in tokens, for
        # each request. It has no upper bound, and can be negative for the same reason.
        running = _RUNNING_REQUEST * typical * (engine.in_flight + load.extra_running)
        # Missed: the tokens that the engine must compute anew, times `_MISS`. It runs from 0, if
        # all is cached, to `_MISS * at_stake`. A home's bonus can make it negative.
        missed = _MISS * (quote.at_stake - cached)
        # Beside an idle engine, a hit is worth only the time that hits have been seen to save, and
        # those that are queued take time too. So a request does not wait for longer than a miss.
        if has_idle:
            hit_price = self._traffic.hit_price
            missed *= (1 - hit_price) * _MISS_WHILE_IDLE / _MISS
            queued += hit_price * load.queued_hits if engine.in_flight else 0
        # An engine of twice the weight clears its load twice as fast.
        return (queued + running) / engine.weight + missed

    def _explain(self, engine: E, home: E, wanted: E) -> Reason:
        held = self._quote.held
        images = self._affinity.images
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
        """Counts the request's uncached tokens as queued on the engine, and its blocks as held."""
        if self._queued_on:
            self.on_release()
        quote = self._quote
        load = self._loads[engine]
        blocks = quote.blocks
        if blocks and blocks[-1].media is None and blocks[-1].tokens < LONG_TEXT:
            blocks = blocks[:-1]  # a last short question is not worth the memory
        first_new = len(blocks)
        if blocks:
            first_new -= self._prefixes.add(engine, blocks, quote.prices, quote.now)
        uncached = min(sum(quote.prices[first_new:]), sum(quote.prices) - quote.held.get(engine, 0))
        typical = self._traffic.typical_price
        self._queued = min(uncached, _MOST_QUEUED * typical)
        self._held = sum(quote.prices) - uncached
        self._queued_hits = self._held if quote.is_streamed else _UNSEEN_PROGRESS * self._held
        # Other routers' prompts are probably ahead of it, so add their share of a typical price.
        if quote.is_streamed:
            self._queued += typical * (1 - (self._loads.own_share or 1))
        else:
            self._queued *= _UNSEEN_PROGRESS
        self._is_first_in_line = is_first or load.queued_tokens + load.queued_hits < 1
        load.queued_tokens = self._queued + (0 if is_first else load.queued_tokens)
        load.queued_hits = self._queued_hits + (0 if is_first else load.queued_hits)
        self._engine = engine
        self._queued_on = load
        self._sent_blocks = blocks
        for image in self._affinity.images:
            image.engine = engine
            if reason is Reason.SPREAD:
                image.spread_at = quote.now


def _is_piling_up(requests: int, share: float) -> bool:
    """Random arrivals vary a load by about its square root. Only more is a real overload."""
    return requests > share + _LEAST_SLACK and requests > share + 2 * sqrt(share)
