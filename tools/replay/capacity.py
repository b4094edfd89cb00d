"""Finds how many engines keep the p90 wait for a first token under a target."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from limpet.tools.reporting.statistics import percentile

from .playing import LIMPET, PLAIN_BALANCER, Router
from .scenario import Scenario
from .settings import MOST_ENGINES

# Routers that do not see each other's requests may pick the same engine, so some must be spare.
_AMPLE = 2  # engines for each prompt in progress


@dataclass(frozen=True)
class Trial:
    """The wait with one number of engines."""

    engines: int
    p90_wait_seconds: float
    is_overloaded: bool
    has_ample_engines: bool  # More would only stand idle.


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
    is_calibrated: bool
    traffic_seconds: float | None  # how long requests keep arriving, unless clients take turns
    low_priority_left_out: int


def find_capacity(scenario: Scenario, target: float, on_trial: Callable[[str], None]) -> Capacity:
    """`on_trial` is told in words what is tried next."""
    # A job keeps a queue on purpose and takes only what is left, so its waits call for no engine.
    urgent = [each for each in scenario.stretch if not (each.stay and each.stay.is_low_priority)]
    left_out = len(scenario.stretch) - len(urgent) if urgent else 0
    if left_out:
        scenario = replace(scenario, stretch=urgent)

    def try_out(router: Router, engines: int) -> Trial:
        name = "Limpet" if router is LIMPET else router.policy
        on_trial(f"Sizing the fleet: trying {engines} behind {name}")
        run = scenario.play(router, engines)
        is_ample = engines >= _AMPLE * run.most_unanswered
        return Trial(engines, percentile(run.waits, 90), run.is_overloaded, is_ample)

    traffic = scenario.traffic
    return Capacity(
        sorted(scenario.fleet.models),
        least_loaded=_find_need(partial(try_out, PLAIN_BALANCER), target),
        sticky=_find_need(partial(try_out, LIMPET), target),
        is_calibrated=scenario.calibration.source is not None,
        traffic_seconds=None if traffic.sessions else traffic.arrivals[-1].time,
        low_priority_left_out=left_out,
    )


def _find_need(try_out: Callable[[int], Trial], target: float) -> Need:
    """Looks for a number that meets the target, and then halves the gap to one that does not."""
    trials: dict[int, Trial] = {}

    def meets_target(engines: int) -> bool:
        if engines not in trials:
            trials[engines] = try_out(engines)
        return trials[engines].p90_wait_seconds <= target and not trials[engines].is_overloaded

    if enough := next(filter(meets_target, _numbers_to_try(trials)), None):
        too_few = max((number for number in trials if number < enough), default=0)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if meets_target(middle) else (middle, enough)
    return Need(enough, [trials[number] for number in sorted(trials)])


def _numbers_to_try(trials: Mapping[int, Trial]) -> Iterator[int]:
    """Doubles the engines until they are ample.

    A wait that has stopped falling is no reason to stop: it can rise as the caches get colder, and
    then fall again. The caller adds each number's trial to `trials` before it asks for the next.
    """
    engines = 1
    while engines <= MOST_ENGINES:
        yield engines
        if trials[engines].has_ample_engines:
            break
        engines *= 2
    # Too many engines have colder caches, so the shortest wait may lie between two that were tried.
    best = min(trials, key=lambda number: trials[number].p90_wait_seconds)
    yield from (number for number in (best * 3 // 4, best * 3 // 2) if 0 < number <= MOST_ENGINES)
