"""Figures over the steady part of a run on stand-ins."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from limpet.tools.reporting.statistics import percentile

from ..placement.gpu_stand_in import Visit
from .results import Share

# An idle engine, too, takes a step or two to a first token, and a socket takes a moment.
_NOT_YET_A_WAIT = 1.0

Span = tuple[float, float]


@dataclass(frozen=True)
class Window:
    """A stretch of the model's clock. A request counts in the one that its answer arrives in."""

    start: float
    end: float

    def rate(self, visits: Sequence[Visit]) -> float:
        return len(self._answered(visits)) / self._length

    def delay(self, visits: Iterable[Visit]) -> float | None:
        """The p90 of the way back. The way there cannot be told from a wait in a router."""
        delays = [visit.end_seen - visit.ended for visit in self._answered(visits)]
        return percentile(delays, 90) if delays else None

    def share(self, sockets: int, visits: Sequence[Visit]) -> Share:
        requests = [visit.request for visit in self._answered(visits)]
        tokens = sum(each.prompt_tokens + each.answer_tokens for each in requests)
        writing = self._clipped((visit.first_token, visit.ended) for visit in visits)
        return Share(
            sockets,
            tokens_per_second=tokens / self._length,
            running=sum(end - start for start, end in writing) / self._length,
            time_waiting=self._covered(
                (visit.sent + _NOT_YET_A_WAIT, visit.first_token) for visit in visits
            ),
            time_waiting_in_router=self._covered(
                (visit.sent + _NOT_YET_A_WAIT, visit.received) for visit in visits
            ),
        )

    @property
    def _length(self) -> float:
        return self.end - self.start

    def _answered(self, visits: Iterable[Visit]) -> list[Visit]:
        return [visit for visit in visits if self.start <= visit.end_seen < self.end]

    def _clipped(self, spans: Iterable[Span]) -> list[Span]:
        clipped = ((max(start, self.start), min(end, self.end)) for start, end in spans)
        return [(start, end) for start, end in clipped if start < end]

    def _covered(self, spans: Iterable[Span]) -> float:
        """The part of the window that lies in at least one span."""
        covered, reached = 0.0, self.start
        for start, end in sorted(self._clipped(spans)):
            covered += max(0, end - max(start, reached))
            reached = max(reached, end)
        return covered / self._length
