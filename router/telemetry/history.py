"""The last hour, a minute at a time, for the page's charts."""

import time
from collections import Counter, defaultdict, deque
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ..scheduler.record import Request
from .cache_stats import cached_share
from .sliding_counter import SlidingCounter

# Part: How recent requests ended, for the fleet and for each engine.
Outcome = Literal["served", "failed", "refused", "abandoned", "retried"]


@dataclass
class Tally:
    """Requests by how they ended, and attempts that were given up for another."""

    served: int = 0
    failed: int = 0
    refused: int = 0
    abandoned: int = 0
    retried: int = 0

    @property
    def failed_share(self) -> float | None:
        """Leaves out what clients brought on themselves, so bad requests cannot hide failures."""
        judged = self.served + self.failed
        return self.failed / judged if judged else None

    def document(self) -> dict[str, float | None]:
        return asdict(self) | {"failed_share": self.failed_share}


class Outcomes:
    """Counts each request once, under the engine that it ended on, or "" if there was none."""

    def __init__(self) -> None:
        self._counters = {outcome: SlidingCounter() for outcome in asdict(Tally())}

    def add(self, outcome: Outcome, engine: str) -> None:
        self._counters[outcome].add(engine)

    def of_fleet(self) -> Tally:
        return Tally(**{name: each.totals().total() for name, each in self._counters.items()})

    def by_engine(self) -> defaultdict[str, Tally]:
        tallies = defaultdict[str, Tally](Tally)
        for outcome, counter in self._counters.items():
            for engine, count in counter.totals().items():
                setattr(tallies[engine], outcome, count)
        return tallies


STEP, STEPS = 60, 60


@dataclass(slots=True)
class _Minute:
    """The requests that ended in it, and the prompt tokens that engines counted."""

    requests: int = 0
    failed: int = 0
    given_up: int = 0
    waits: int = 0
    waited: float = 0.0
    longest_wait: float = 0.0
    cached_share: float | None = None


class History:
    """Owns the minutes. Only `look` turns to the next, so that a request just adds to one."""

    def __init__(self, cache_totals: Counter[str]) -> None:
        self._minutes = deque([_Minute()], maxlen=STEPS)
        self._began = time.monotonic()  # the latest minute
        self._totals, self._totals_before = cache_totals, cache_totals.copy()

    def add(self, request: Request, outcome: Outcome, now: float, *, has_given_up: bool) -> None:
        minute = self._minutes[-1]
        minute.requests += 1
        minute.failed += outcome == "failed"
        minute.given_up += has_given_up
        if outcome != "refused":  # which is at once, and would hide the waits of the rest
            wait = request.first_byte_after or now - request.arrived
            minute.waits += 1
            minute.waited += wait
            minute.longest_wait = max(minute.longest_wait, wait)

    def look(self, now: float, longest_wait: float) -> None:
        """Takes the longest wait that is not yet over, since requests that hang never end."""
        minute = self._minutes[-1]
        minute.longest_wait = max(minute.longest_wait, longest_wait)
        minute.cached_share = cached_share(self._totals - self._totals_before)
        if passed := int((now - self._began) // STEP):
            self._minutes.extend(_Minute() for _ in range(min(passed, STEPS)))
            self._began += passed * STEP
            self._totals_before = self._totals.copy()

    def document(self) -> dict[str, Any]:
        minutes = self._minutes
        return {
            "step_seconds": STEP,
            "latest_since": int(time.time() - time.monotonic() + self._began),
            "requests": [each.requests for each in minutes],
            "failed": [each.failed for each in minutes],
            "given_up": [each.given_up for each in minutes],
            "mean_wait_seconds": [
                round(each.waited / each.waits, 3) if each.waits else None for each in minutes
            ],
            "longest_wait_seconds": [round(each.longest_wait, 3) for each in minutes],
            "cached_share": [each.cached_share and round(each.cached_share, 4) for each in minutes],
        }
