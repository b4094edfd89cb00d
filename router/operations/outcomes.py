"""How recent requests ended, for the fleet and for each engine."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Literal

from .sliding_counter import SlidingCounter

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
