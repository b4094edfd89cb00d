"""Finds how many engines keep the p90 wait for a first token under a target."""

from collections.abc import Callable
from dataclasses import dataclass

from limpet.tools.reporting.statistics import percentile

from .playing import LIMPET, PLAIN_BALANCER, Router
from .scenario import Scenario
from .settings import MOST_ENGINES

_IDLE = 0.02  # Where prompts take less of the engines' time than this, more engines cannot help.
_SHORTER = 0.95


@dataclass(frozen=True)
class Trial:
    """The wait with one number of engines."""

    engines: int
    p90_wait_seconds: float
    is_overloaded: bool


@dataclass(frozen=True)
class Need:
    """The fewest engines that meet the target behind one router, or None if no number does."""

    engines: int | None
    trials: list[Trial]  # each number that was tried, the smallest first


@dataclass(frozen=True)
class Capacity:
    """What one fleet needs."""

    models: list[str]
    least_loaded: Need
    sticky: Need


def find_capacity(scenario: Scenario, target: float, on_run: Callable[[], None]) -> Capacity:
    needs = (_find_need(scenario, router, target, on_run) for router in (PLAIN_BALANCER, LIMPET))
    return Capacity(sorted(scenario.fleet.models), *needs)


def _find_need(
    scenario: Scenario, router: Router, target: float, on_run: Callable[[], None]
) -> Need:
    """Doubles the engines until they meet the target, and then halves the gap."""
    trials: dict[int, Trial] = {}
    busy_shares: dict[int, float] = {}

    def meets_target(engines: int) -> bool:
        run = scenario.play(router, engines)
        on_run()
        trial = trials[engines] = Trial(engines, percentile(run.waits, 90), run.is_overloaded)
        busy_shares[engines] = (sum(run.work) + run.cpu_seconds) / engines / run.seconds
        return trial.p90_wait_seconds <= target and not trial.is_overloaded

    def is_hopeless(engines: int) -> bool:
        """Whether the wait is as short as it gets: what a prompt takes on an idle engine."""
        if engines == 1:
            return False
        wait, with_half = trials[engines].p90_wait_seconds, trials[engines // 2].p90_wait_seconds
        return busy_shares[engines] < _IDLE and wait > _SHORTER * with_half

    def need(engines: int | None) -> Need:
        return Need(engines, [trials[number] for number in sorted(trials)])

    enough = 1
    while not meets_target(enough):
        if enough >= MOST_ENGINES or is_hopeless(enough):
            return need(None)
        enough *= 2
    too_few = enough // 2
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if meets_target(middle) else (middle, enough)
    return need(enough)
