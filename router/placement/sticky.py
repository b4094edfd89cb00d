"""The policies that an operator can choose. The default, `Sticky`, weighs caches against load."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, get_args

from ..media.blocks import Block, chain_of_media
from ..media.hints import RoutingHints
from ..media.parts import Media
from .affinity import LONG_TEXT, Affinity, ImageHistory, find_affinity
from .least_cost import LeastCost, Quote
from .load import FleetLoad
from .plans import LeastLoaded, PinnedToKey, RoundRobin
from .policy import Candidate, Gauges, Plan, Policy, Reason
from .prefixes import Prefix, PrefixIndex
from .traffic import Traffic

PolicyName = Literal["sticky", "round-robin", "least-loaded"]
POLICY_NAMES: tuple[PolicyName, ...] = get_args(PolicyName)
_MOST_MODELS = 1024


def make_policy(name: PolicyName) -> Policy:
    """Builds a policy. Each pins a `uuid` with no payload, since other engines would refuse it."""
    if name == "sticky":
        return Sticky()
    return _SamePlan(RoundRobin() if name == "round-robin" else LeastLoaded())


class Sticky(Policy):
    """Remembers what was sent where, and uses that to give each request a `LeastCost` plan."""

    def __init__(self) -> None:
        self._history = ImageHistory()
        self._prefixes = PrefixIndex()
        self._loads = FleetLoad()
        self._traffic: dict[str | None, Traffic] = {}
        self._least_loaded = LeastLoaded()

    @property
    def is_alone(self) -> bool:
        return self._loads.is_alone

    def __call__(self, hints: RoutingHints, fleet_size: int) -> Plan:
        if hints.uuid is not None:
            return PinnedToKey(hints.uuid)
        history = self._history
        history.tick(fleet_size)
        blocks = hints.blocks or chain_of_media(list(map(Media, hints.media)), hints.model)
        known = self._prefixes.use(blocks, history.now, history.window)
        common = 0  # blocks that every engine soon holds, such as a system prompt's
        while common < len(known) and history.is_common(known[common].uses):
            common += 1
        affinity = find_affinity(hints, history, blocks[common:], common < len(known))
        if affinity is None and not blocks:
            return self._least_loaded
        # With no key, any ranking serves to break ties.
        affinity = affinity or Affinity(history.now, Reason.LEAST_LOADED)

        traffic = self._traffic.get(hints.model) or self._new_traffic(hints.model)
        prices = traffic.prices.of(blocks)
        at_stake = sum(prices[common:])
        held: dict[str, float] = {}
        if common < len(known) or affinity.images:
            held = self._find_held(blocks[common:], prices[common:], known[common:], affinity)
        reused = max(held.values()) if held else 0
        traffic.count(sum(prices), min(1, reused / at_stake) if at_stake else 1)

        # With no other router, a conversation's history is where this one last sent it.
        is_traced = hints.is_follow_up and reused > 0 and self.is_alone
        at_home = 0 if is_traced else self._assume_at_home(affinity, traffic, at_stake, reused)
        is_lone = len(hints.media) == 1 and not hints.is_follow_up and hints.session is None
        lone_image = hints.media[0] if is_lone else None
        quote = Quote(
            blocks, prices, at_stake, held, at_home, lone_image, hints.is_streamed, history.now
        )
        return LeastCost(affinity, quote, traffic, self._loads, self._prefixes)

    def on_gauges(self, engine: Candidate, gauges: Gauges | None) -> None:
        if gauges:
            self._loads.read(engine.name, gauges, engine.in_flight)
        else:
            self._loads.unread(engine.name)

    def forget(self, name: str) -> None:
        self._loads.unread(name)
        self._loads.pop(name, None)
        self._prefixes.forget(name)

    def _new_traffic(self, model: str | None) -> Traffic:
        if len(self._traffic) >= _MOST_MODELS:  # clients can make up any number of names
            del self._traffic[next(iter(self._traffic))]
        return self._traffic.setdefault(model, Traffic())

    def _find_held(
        self,
        blocks: Sequence[Block],
        prices: Sequence[float],
        known: Sequence[Prefix],
        affinity: Affinity,
    ) -> dict[str, float]:
        """How many of these tokens each engine holds, by this router's memory."""
        held: dict[str, float] = {}
        is_worthwhile = False
        for block, tokens, prefix in zip(blocks, accumulate(prices), known, strict=False):
            if is_worthwhile := is_worthwhile or block.media is not None or tokens >= LONG_TEXT:
                for name in prefix.holders:
                    held[name] = tokens
        last_sent = {image.key: image.engine for image in affinity.images}
        in_any_order: dict[str, float] = {}
        for block, price in zip(blocks, prices, strict=True):
            engine = last_sent.get(block.media) if block.media is not None else None
            if engine and self._loads.hits_out_of_order(engine):
                in_any_order[engine] = in_any_order.get(engine, 0) + price
                held[engine] = max(held.get(engine, 0), in_any_order[engine])
        return held

    def _assume_at_home(
        self, affinity: Affinity, traffic: Traffic, at_stake: float, reused: float
    ) -> float:
        """The tokens that a request's home may hold although this router never sent them there."""
        if affinity.reason is Reason.SESSION:  # a session id says that the prompt is at its home
            return max(at_stake, traffic.typical_price)
        if affinity.reason is Reason.LEAST_LOADED:
            return 0
        if not self._prefixes.is_short_of_room:
            if self._loads.is_alone:
                return 0
            # This continues a conversation that we placed, so no engine holds more than we know of.
            if affinity.follow and not self._loads.hits_out_of_order(affinity.follow):
                return reused
        return max(reused, traffic.reuse * at_stake)


class _SamePlan(Policy):
    """Gives every request the same plan, whatever it holds."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __call__(self, hints: RoutingHints, fleet_size: int) -> Plan:
        return self._plan if hints.uuid is None else PinnedToKey(hints.uuid)
