"""Reads a few noisy times.

Other traffic only ever adds to a time. So one quick sample proves that a request can be quick,
while a slow one proves nothing alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .measurements import AtOnce, Sample

_JITTER = 0.01  # seconds


def best(samples: Sequence[Sample]) -> float:
    return min(sample.seconds for sample in samples)


@dataclass(frozen=True)
class Threshold:
    """The time above which a repeat did part of an image's work again."""

    seconds: float

    def all_quick(self, samples: Sequence[Sample]) -> bool:
        return all(sample.seconds <= self.seconds for sample in samples)

    def all_slow(self, samples: Sequence[Sample]) -> bool:
        return best(samples) > self.seconds


def threshold(new_images: Sequence[Sample], times: AtOnce) -> Threshold | None:
    """None if a new image and a repeat take too nearly the same time to tell them apart."""
    repeat = best([*times.same_request, *times.new_question])
    image_work = best(new_images) - repeat
    noise = max(repeat / 2, _JITTER)
    if image_work < 3 * noise:
        return None
    # The encoder can be the smaller part of that work, beside preprocessing and prefill.
    return Threshold(repeat + max(image_work / 6, noise))


def saving(new_image: Sequence[Sample], repeats: Sequence[Sample]) -> float | None:
    """The share of a new image's time that a repeat saves, or None if noise could explain it."""
    new = best(new_image)
    is_clear = best(repeats) < new / 2 or all(each.seconds < new - _JITTER for each in repeats)
    return 1 - best(repeats) / new if is_clear else None


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
