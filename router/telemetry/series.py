"""The counters and histograms that every request adds to, in Prometheus's text format.

The ones in prometheus_client take a lock for each value, and build several objects for each bucket
at a scrape. With 200 engines they would stall the scheduler for 0.2 s, ten times as long as these.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Self

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)
_BOUNDS = (*map(str, _SECONDS), "+Inf")
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class Histogram:
    """How many durations fell into each bucket, and their sum."""

    __slots__ = ("counts", "sum")

    def __init__(self) -> None:
        self.counts = [0] * len(_BOUNDS)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_SECONDS, seconds)] += 1
        self.sum += seconds

    @classmethod
    def merged(cls, parts: Iterable[Self]) -> Self:
        whole = cls()
        for part in parts:
            whole.counts = [a + b for a, b in zip(whole.counts, part.counts, strict=True)]
            whole.sum += part.sum
        return whole


class Counters:
    """A family of counters, keyed by the values of its labels."""

    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        self.series: defaultdict[tuple[str | int, ...], int] = defaultdict(int)
        self._name = f"limpet_{name}_total"
        self._meaning = meaning
        self._labels = labels

    def lines(self) -> Iterator[str]:
        yield _heading(self._name, self._meaning, "counter")
        for values, count in self.series.items():
            labels = ",".join(sorted(map(_label, self._labels, values)))
            yield f"{self._name}{{{labels}}} {count}.0\n"


class Histograms:
    """A family of histograms of seconds, keyed by the value of its one label if it has any."""

    def __init__(self, name: str, meaning: str, label: str | None = None) -> None:
        self.series: defaultdict[str, Histogram] = defaultdict(Histogram)
        self._name = f"limpet_{name}_seconds"
        self._meaning = meaning
        self._label = label

    def lines(self) -> Iterator[str]:
        name = self._name
        yield _heading(name, self._meaning, "histogram")
        for value, histogram in self.series.items():
            label = self._label and _label(self._label, value)
            alone = f"{{{label}}}" if label else ""
            first = f"{label}," if label else ""
            for bound, count in zip(_BOUNDS, accumulate(histogram.counts), strict=True):
                yield f'{name}_bucket{{{first}le="{bound}"}} {count}.0\n'
            yield f"{name}_count{alone} {count}.0\n{name}_sum{alone} {histogram.sum}\n"


def _heading(name: str, meaning: str, kind: str) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"


def _label(name: str, value: str | int) -> str:
    return f'{name}="{str(value).translate(_ESCAPES)}"'
