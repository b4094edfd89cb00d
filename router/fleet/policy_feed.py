"""Tells the placement policy and the windows what the router learns of its engines."""

from ..placement.gauges import Gauges
from ..placement.policy import Policy
from .engine import Engine, State
from .exposition import Reading
from .fleet import Fleet
from .scraper import Scraper

_GONE = (State.DOWN, State.STARTING)


class PolicyFeed:
    """Passes on each reading's gauges, and names each engine that has lost its caches."""

    def __init__(self, policy: Policy, fleet: Fleet, scraper: Scraper) -> None:
        self._policy = policy
        self._fleet = fleet
        self._warm: set[str] = set()
        scraper.listeners.append(self._on_reading)
        scraper.on_silence = lambda engine: self._pass_on(engine, None)
        fleet.observers.append(self._on_fleet_change)

    def _on_reading(self, engine: Engine, reading: Reading) -> None:
        if reading.running is None or engine.name not in self._warm:
            self._pass_on(engine, None)
            return
        gauges = Gauges(
            running=reading.running,
            waiting=reading.waiting or 0,
            kv_usage=reading.kv_usage,
            kv_tokens=reading.kv_tokens,
            hits_out_of_order=reading.mm_cache == "encoder",
        )
        self._pass_on(engine, gauges)

    def _pass_on(self, engine: Engine, gauges: Gauges | None) -> None:
        self._policy.on_gauges(engine, gauges)
        self._fleet.read_gauges(engine, gauges)

    def _on_fleet_change(self) -> None:
        """An engine that was down has most likely restarted. If not, its keys still lead to it."""
        warm = {engine.name for engine in self._fleet.engines if engine.state not in _GONE}
        for name in self._warm - warm:
            self._policy.forget(name)
        self._warm = warm
