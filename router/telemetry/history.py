"""Counts how requests ended: lately for each engine, and minute by minute for the last hour."""

import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import Literal, get_args

from ..scheduler.record import Request
from ..sliding_counter import SlidingCounter
from .cache_stats import cached_share
from .status_schema import HourlyChart, RequestCounts

OutcomeKind = Literal["served", "failed", "refused", "abandoned", "retried"]

_STEP = 60  # seconds
_STEPS = 60


class RecentOutcomes:
    """Counts each request once, under the engine that it ended on, or "" if it reached none."""

    def __init__(self) -> None:
        self._counters = {kind: SlidingCounter() for kind in get_args(OutcomeKind)}

    def add(self, outcome: OutcomeKind, engine: str) -> None:
        self._counters[outcome].add(engine)

    def of_fleet(self) -> RequestCounts:
        return _counts({kind: each.totals().total() for kind, each in self._counters.items()})

    def by_engine(self) -> defaultdict[str, RequestCounts]:
        """An engine with no recent request gets zeros."""
        totals = {kind: each.totals() for kind, each in self._counters.items()}
        counts = defaultdict[str, RequestCounts](lambda: _counts(dict.fromkeys(totals, 0)))
        for engine in set().union(*totals.values()):
            counts[engine] = _counts({kind: each[engine] for kind, each in totals.items()})
        return counts


def _counts(by_kind: dict[str, int]) -> RequestCounts:
    judged = by_kind["served"] + by_kind["failed"]
    return RequestCounts(**by_kind, failed_share=by_kind["failed"] / judged if judged else None)


@dataclass(slots=True)
class _Minute:
    """The requests that ended in one minute, and how long they waited for a first byte."""

    requests: int = 0
    failed: int = 0
    given_up: int = 0
    waits: int = 0
    total_wait: float = 0.0
    longest_wait: float = 0.0
    cached_share: float | None = None


class History:
    """The last hour. A request only adds to the latest minute, and `sample` starts the next."""

    def __init__(self, cache_totals: Counter[str]) -> None:
        """`cache_totals` are the fleet's cache counters, which their owner keeps adding to."""
        self._minutes = deque([_Minute()], maxlen=_STEPS)
        self._minute_began = time.monotonic()
        self._totals = cache_totals
        self._totals_before = cache_totals.copy()

    def add(
        self, request: Request, outcome: OutcomeKind, now: float, *, has_given_up: bool
    ) -> None:
        minute = self._minutes[-1]
        minute.requests += 1
        if outcome == "failed":
            minute.failed += 1
        if has_given_up:
            minute.given_up += 1
        if outcome != "refused":  # A refusal is instant, so it would pull the mean wait down.
            wait = request.first_byte_after or now - request.arrived
            minute.waits += 1
            minute.total_wait += wait
            minute.longest_wait = max(minute.longest_wait, wait)

    def sample(self, now: float, longest_wait: float) -> None:
        """`longest_wait` is that of the open requests, since one that hangs never reaches `add`."""
        minute = self._minutes[-1]
        minute.longest_wait = max(minute.longest_wait, longest_wait)
        minute.cached_share = cached_share(self._totals - self._totals_before)
        passed = int((now - self._minute_began) // _STEP)
        if passed:
            self._minutes.extend(_Minute() for _ in range(min(passed, _STEPS)))
            self._minute_began += passed * _STEP
            self._totals_before = self._totals.copy()

    def chart(self) -> HourlyChart:
        minutes = self._minutes
        return HourlyChart(
            step_seconds=_STEP,
            latest_since=unix_time(self._minute_began),
            requests=[each.requests for each in minutes],
            failed=[each.failed for each in minutes],
            given_up=[each.given_up for each in minutes],
            mean_wait_seconds=[
                round(each.total_wait / each.waits, 3) if each.waits else None for each in minutes
            ],
            longest_wait_seconds=[round(each.longest_wait, 3) for each in minutes],
            cached_share=[each.cached_share and round(each.cached_share, 4) for each in minutes],
        )


def unix_time(monotonic: float) -> int:
    return int(time.time() - time.monotonic() + monotonic)
