"""Finds the times with which the simulated engine takes as long over each request as a real one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import log
from operator import mul
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

from limpet.tools.simulator.profile import CPU_TIMES, ESTIMATE, GPU_TIMES, EngineProfile

TIMES = (*GPU_TIMES, *CPU_TIMES)
# Where the real times cannot tell two costs apart, they keep about the proportions of these.
TYPICAL = replace(
    ESTIMATE,
    attention=1e-9,
    request=2e-3,
    tokenize=1e-6,
    decode_video=30e-6,  # A real file's size is guessed from its bytes: this is 0.3 s a megabyte.
    preprocess_image=20e-6,
    preprocess_video=40e-6,
)
# How hard those pull, as a share of one real time. A CPU's times differ far less than a GPU's.
_PULLS = dict.fromkeys(GPU_TIMES, 0.1) | dict.fromkeys(CPU_TIMES, 0.5)
_OUTLIER = 0.25  # A time that is further off than this share counts less and less.
_NUDGE = 0.01
_MOST_ROUNDS = 12
_WORTHWHILE = 0.98  # A round must leave less than this share of the loss.
_LARGEST_FALL = 0.1  # of one cost, in one round
_SWEEPS = 200

# Gives the simulated time for each real time.
Model = Callable[[EngineProfile], Sequence[float]]


class Fit(NamedTuple):
    """A profile, and how well it explains the real times."""

    profile: EngineProfile
    loss: float  # Every gap counts, so a fit is drawn towards even the farthest times.
    misfit: float  # A few wild gaps, as from a stall, count for little. This compares two fits.
    error: float  # the share by which the median time is off


def fit_times(model: Model, real: Sequence[float], start: EngineProfile) -> Fit:
    """Changes only the profile's times.

    A request's time is nearly a sum of costs. So each round finds what share of each time is due
    to each cost, and solves for the costs that would make those sums right.
    """
    best = _judge(model, real, start)
    for _ in range(_MOST_ROUNDS):
        factors = _solve_for_factors(model, real, best.profile)
        # Requests that overlap are not quite a sum, so a shorter step may do better.
        steps = ([factor**power for factor in factors] for power in (1, 0.5, 0.2))
        fits = [_judge(model, real, _scaled(best.profile, step)) for step in steps]
        earlier = best
        best = min(earlier, *fits, key=lambda fit: fit.loss)
        if best.loss >= _WORTHWHILE * earlier.loss:
            break
    return best


def shares_of(model: Model, profile: EngineProfile) -> dict[str, list[float]]:
    """For each cost, the share of each simulated time that is due to it."""
    times = model(profile)
    shares = {}
    for name in TIMES:
        nudged = model(replace(profile, **{name: getattr(profile, name) * (1 + _NUDGE)}))
        rises = ((new / old - 1) / _NUDGE for new, old in zip(nudged, times, strict=True))
        # A nudge can swap the order of two requests, which says nothing about this cost.
        shares[name] = [rise if -1 <= rise <= 2 else 0 for rise in rises]
    return shares


def _solve_for_factors(model: Model, real: Sequence[float], profile: EngineProfile) -> list[float]:
    """Returns what to multiply each cost by, in the order of `TIMES`."""
    gaps = [time / simulated - 1 for time, simulated in zip(real, model(profile), strict=True)]
    # Only a time that stands out from the others is an outlier. At first, all may be far off.
    usual = 1 + median(gaps)
    weights = [_OUTLIER / max(_OUTLIER, abs((1 + gap) / usual - 1)) for gap in gaps]
    columns = list(shares_of(model, profile).values())
    weighted = [list(map(mul, weights, column)) for column in columns]
    products = [[sum(map(mul, row, column)) for column in columns] for row in weighted]
    targets = [sum(map(mul, row, gaps)) for row in weighted]

    # Models and GPUs differ a hundredfold, so only the proportions of their times are typical.
    slowness = geometric_mean(getattr(profile, n) / getattr(TYPICAL, n) for n in GPU_TIMES)
    for place, name in enumerate(TIMES):
        typical = getattr(TYPICAL, name) * (slowness if name in GPU_TIMES else 1)
        products[place][place] += _PULLS[name] ** 2
        targets[place] += _PULLS[name] ** 2 * log(typical / getattr(profile, name))

    # This is least squares with a lower bound, by Gauss and Seidel's method. A library for it
    # would double the size of the router's image.
    changes = [0.0] * len(TIMES)
    for _ in range(_SWEEPS):
        for place, row in enumerate(products):
            rest = targets[place] - sum(map(mul, row, changes))
            changes[place] = max(_LARGEST_FALL - 1, changes[place] + rest / row[place])
    return [1 + change for change in changes]


def _scaled(profile: EngineProfile, factors: Sequence[float]) -> EngineProfile:
    pairs = zip(TIMES, factors, strict=True)
    return replace(profile, **{name: getattr(profile, name) * factor for name, factor in pairs})


def _judge(model: Model, real: Sequence[float], profile: EngineProfile) -> Fit:
    ratios = [simulated / time for simulated, time in zip(model(profile), real, strict=True)]
    gaps = [abs(log(ratio)) for ratio in ratios]
    # These are Huber's loss and Cauchy's.
    loss = fmean(gap**2 if gap < _OUTLIER else _OUTLIER * (2 * gap - _OUTLIER) for gap in gaps)
    misfit = fmean(log(1 + (gap / _OUTLIER) ** 2) for gap in gaps)
    return Fit(profile, loss, misfit, median(abs(ratio - 1) for ratio in ratios))
