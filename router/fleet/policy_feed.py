"""Tells the placement policy what the router learns of its engines."""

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
        fleet.observers.append(self._on_fleet_change)

    def _on_reading(self, engine: Engine, reading: Reading) -> None:
        self._policy.on_gauges(engine, reading.gauges if engine.name in self._warm else None)

    def _on_fleet_change(self) -> None:
        """An engine that was down has most likely restarted. If not, its keys still lead to it."""
        warm = {engine.name for engine in self._fleet.engines if engine.state not in _GONE}
        for name in self._warm - warm:
            self._policy.forget(name)
        self._warm = warm
