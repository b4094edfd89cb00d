"""Finds the times with which the simulated engine takes as long over each request as a real one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import exp, log
from operator import mul
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

from limpet.tools.simulator.profile import CPU_TIMES, ESTIMATE, GPU_TIMES, EngineProfile

TIMES = (*GPU_TIMES, *CPU_TIMES)
# Where the real times cannot tell two costs apart, they keep about the proportions of these.
TYPICAL = replace(
    ESTIMATE,
    admit=1e-3,
    look_up=0.3e-6,
    attention=1e-9,
    request=2e-3,
    tokenize=1e-6,
    # These four are about what `limpet check` finds for vLLM 0.32 with Qwen2.5-VL's processor.
    decode_image=6e-6,
    decode_video=20e-6,  # A real file's size is guessed from its bytes: this is 0.2 s a megabyte.
    preprocess_image=10e-6,
    preprocess_video=30e-6,
)
# How hard those pull, as a share of one real time. A CPU's times differ far less than a GPU's.
_PULLS = dict.fromkeys(GPU_TIMES, 0.1) | dict.fromkeys(CPU_TIMES, 0.5)
_OUTLIER = 0.25  # A time that is further off than this share counts less and less.
_NUDGE = 0.01
_MOST_ROUNDS = 12
_WORTHWHILE = 0.98  # A round must leave less than this share of the loss.
_LARGEST_CHANGE = log(10)  # of one cost, in one round
# A cost counts as measured if the times leave no more than this share of its variance.
_STILL_IN_DOUBT = 0.25

# Gives the simulated time for each real time.
Model = Callable[[EngineProfile], Sequence[float]]
_Matrix = list[list[float]]


class Fit(NamedTuple):
    """A profile, and how well it explains the real times."""

    profile: EngineProfile
    loss: float  # Every gap counts, so a fit is drawn towards even the farthest times.
    misfit: float  # A few wild gaps, as from a stall, count for little. This compares two fits.
    error: float  # the share by which the median time is off


def fit_times(model: Model, real: Sequence[float], start: EngineProfile) -> Fit:
    """Changes only the profile's times, by Gauss and Newton's method on their logarithms.

    A request's time is nearly a sum of costs. So each round finds what share of each time is due
    to each cost, and solves for the costs that would make those sums right.
    """
    best = judge(model, real, start)
    for _ in range(_MOST_ROUNDS):
        products, targets = _normal_equations(model, real, best.profile)
        changes = [sum(map(mul, row, targets)) for row in _inverse(products)]
        whole = min(1, _LARGEST_CHANGE / max(*map(abs, changes), _NUDGE))
        # Requests that overlap are not quite a sum, so a shorter step may do better.
        profiles = (_moved(best.profile, changes, whole * share) for share in (1, 0.5, 0.2))
        earlier = best
        best = min(
            earlier, *(judge(model, real, each) for each in profiles), key=lambda fit: fit.loss
        )
        if best.loss >= _WORTHWHILE * earlier.loss:
            break
    return best


def find_unmeasured(model: Model, real: Sequence[float], profile: EngineProfile) -> list[str]:
    """The costs that owe more to `TYPICAL` than to the real times.

    Either no request has such work, or another cost could explain the same times.
    """
    covariances = _inverse(_normal_equations(model, real, profile)[0])
    return [
        name
        for place, name in enumerate(TIMES)
        if covariances[place][place] * _PULLS[name] ** 2 > _STILL_IN_DOUBT
    ]


def _normal_equations(
    model: Model, real: Sequence[float], profile: EngineProfile
) -> tuple[_Matrix, list[float]]:
    """Those of least squares, for the change in the logarithm of each cost in `TIMES`."""
    gaps = [log(time / simulated) for time, simulated in zip(real, model(profile), strict=True)]
    # Only a time that stands out from the others is an outlier. At first, all may be far off.
    usual = median(gaps)
    weights = [_OUTLIER / max(_OUTLIER, abs(gap - usual)) for gap in gaps]
    columns = [_shares_due_to(name, model, profile) for name in TIMES]
    weighted = [list(map(mul, weights, column)) for column in columns]
    products = [[sum(map(mul, row, column)) for column in columns] for row in weighted]
    targets = [sum(map(mul, row, gaps)) for row in weighted]

    # Models and GPUs differ a hundredfold, so only the proportions of their times are typical.
    slowness = geometric_mean(getattr(profile, n) / getattr(TYPICAL, n) for n in GPU_TIMES)
    for place, name in enumerate(TIMES):
        typical = getattr(TYPICAL, name) * (slowness if name in GPU_TIMES else 1)
        products[place][place] += _PULLS[name] ** 2
        targets[place] += _PULLS[name] ** 2 * log(typical / getattr(profile, name))
    return products, targets


def _shares_due_to(name: str, model: Model, profile: EngineProfile) -> list[float]:
    """The share of each simulated time that is due to this cost."""
    nudged = model(replace(profile, **{name: getattr(profile, name) * (1 + _NUDGE)}))
    rises = ((new / old - 1) / _NUDGE for new, old in zip(nudged, model(profile), strict=True))
    # A nudge can swap the order of two requests, which says nothing about this cost.
    return [rise if -1 <= rise <= 2 else 0 for rise in rises]


def _inverse(matrix: _Matrix) -> _Matrix:
    """By Gauss and Jordan's method. A library for it would double the size of the router's image.

    The pulls make the matrix positive definite, so no pivot is zero.
    """
    size = len(matrix)
    rows = [[*row, *(float(i == j) for j in range(size))] for i, row in enumerate(matrix)]
    for place in range(size):
        pivot = [value / rows[place][place] for value in rows[place]]
        rows = [[a - row[place] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[place] = pivot
    return [row[size:] for row in rows]


def _moved(profile: EngineProfile, changes: Sequence[float], share: float) -> EngineProfile:
    factors = {name: exp(share * change) for name, change in zip(TIMES, changes, strict=True)}
    return replace(profile, **{name: getattr(profile, name) * factors[name] for name in TIMES})


def judge(model: Model, real: Sequence[float], profile: EngineProfile) -> Fit:
    ratios = [simulated / time for simulated, time in zip(model(profile), real, strict=True)]
    gaps = [abs(log(ratio)) for ratio in ratios]
    # These are Huber's loss and Cauchy's.
    loss = fmean(gap**2 if gap < _OUTLIER else _OUTLIER * (2 * gap - _OUTLIER) for gap in gaps)
    misfit = sum(log(1 + (gap / _OUTLIER) ** 2) for gap in gaps)
    return Fit(profile, loss, misfit, median(abs(ratio - 1) for ratio in ratios))
