"""How a run on GPU engines is judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from limpet.tools.reporting.statistics import percentile
from limpet.tools.simulator.gpu_engine import GpuEngine
from limpet.tools.simulator.world import Timing

from ..contenders import BenchError


@dataclass(frozen=True)
class Score:
    """Timed traffic has only a wait, since its rate is set. Other traffic has only a rate."""

    p90_wait: float | None  # for a first token, over the last two thirds of the requests
    requests_per_second: float | None  # over the middle 80%
    cached_share: float  # of prompt tokens, which were therefore not computed

    @classmethod
    def of(cls, timings: Sequence[Timing], engines: Sequence[GpuEngine], is_timed: bool) -> Self:
        """`timings` are in the order of sending."""
        cached = sum(each.hits for each in engines) / sum(each.queries for each in engines)
        if is_timed:
            waits = [timing.first_token - timing.sent for timing in timings[len(timings) // 3 :]]
            return cls(percentile(waits, 90), None, cached)
        ends = sorted(timing.ended for timing in timings)
        first, last = len(ends) // 10, len(ends) * 9 // 10
        if ends[last] == ends[first]:
            raise BenchError(f"too few requests to measure a rate: {len(ends)}")
        return cls(None, (last - first) / (ends[last] - ends[first]), cached)

    @property
    def merit(self) -> float:
        """More is better, so one score over another is a lead."""
        return 1 / self.p90_wait if self.p90_wait else self.requests_per_second or 0
