"""What came of one run, simulated or live."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from limpet.tools.reporting.statistics import percentile
from limpet.tools.simulator.image_engine import ImageCache


@dataclass(frozen=True)
class Outcome:
    """What one contender achieved on one traffic shape."""

    hit_rate: float
    pooled_hit_rate: float  # of one cache as large as the fleet's, on the same requests
    requests_per_second: float
    p99_first_token: float

    @classmethod
    def of(
        cls,
        caches: Sequence[ImageCache],
        pooled: ImageCache,
        first_tokens: Sequence[float],
        seconds: float,
    ) -> Self:
        return cls(
            hit_rate=sum(cache.hits for cache in caches) / pooled.queries,
            pooled_hit_rate=pooled.hits / pooled.queries,
            requests_per_second=len(first_tokens) / seconds,
            p99_first_token=percentile(first_tokens, 99),
        )

    @property
    def share_of_pooled(self) -> float | None:
        return self.hit_rate / self.pooled_hit_rate if self.pooled_hit_rate else None
