"""Counts over the last few minutes."""

import time
from collections import Counter, deque

WINDOW = 300  # seconds
_BUCKET = 10  # seconds


class SlidingCounter:
    """Named counts over the last `WINDOW` seconds, which it keeps in buckets of ten seconds."""

    def __init__(self) -> None:
        self._buckets: deque[tuple[float, Counter[str]]] = deque(maxlen=WINDOW // _BUCKET + 1)

    def add(self, name: str, amount: int = 1) -> None:
        now = time.monotonic()
        if not self._buckets or now >= self._buckets[-1][0] + _BUCKET:
            self._buckets.append((now, Counter()))
        self._buckets[-1][1][name] += amount

    def totals(self) -> Counter[str]:
        since = time.monotonic() - WINDOW
        totals = Counter[str]()
        for began, counts in self._buckets:
            if began > since:
                totals.update(counts)
        return totals
