"""What the requests hold, wherever they are sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from .fleets import Fleet

# The default cache sizes run from 2**4 to 2**16 images, which covers real engines.
_SMALLEST_CACHE, _LARGEST_CACHE = 4, 16
_FEWEST_SIZES, _MOST_SIZES = 3, 8


@dataclass(frozen=True)
class Traffic:
    """Counts of the requests and their images, which no policy can change."""

    requests: int
    requests_with_images: int
    images: int
    distinct_images: int
    re_signed_images: int  # would be repeats, but for a new signature in the URL

    @classmethod
    def of(cls, fleets: Sequence[Fleet]) -> Self:
        media = [request.hints.media for fleet in fleets for request in fleet.requests]
        return cls(
            requests=len(media),
            requests_with_images=sum(map(bool, media)),
            images=sum(map(len, media)),
            distinct_images=sum(map(_count_distinct, fleets)),
            re_signed_images=sum(map(_count_re_signed, fleets)),
        )

    @property
    def repeat_rate(self) -> float:
        return 1 - self.distinct_images / self.images if self.images else 0.0

    def cache_sizes(self) -> list[int]:
        """Powers of two, from a small cache to one that holds every image."""
        holds_all = (self.distinct_images - 1).bit_length()
        largest = min(max(holds_all, _SMALLEST_CACHE + _FEWEST_SIZES - 1), _LARGEST_CACHE)
        step = 1 if largest - _SMALLEST_CACHE < _MOST_SIZES else 2
        return [2**power for power in range(_SMALLEST_CACHE, largest + step, step)]


def _count_distinct(fleet: Fleet) -> int:
    return len({key for request in fleet.requests for key in request.hints.media})


def _count_re_signed(fleet: Fleet) -> int:
    unsigned = dict(pair for request in fleet.requests for pair in request.signed)
    return len(unsigned) - len(set(unsigned.values()))
