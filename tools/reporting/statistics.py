"""Figures that every report works out the same way."""

from collections.abc import Sequence
from math import ceil


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is always a value that was measured."""
    return sorted(values)[ceil(len(values) * percent / 100) - 1]
