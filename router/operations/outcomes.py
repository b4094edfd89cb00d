"""How recent requests ended, for the fleet and for each engine."""

from collections import defaultdict
from dataclasses import asdict, dataclass

from ..forwarding.attempt import RetryCause
from ..forwarding.exchange import CLIENT_LEFT, Exchange
from ..forwarding.observer import Observer
from .sliding_counter import SlidingCounter

_LATELY = 20  # seconds, so that a verdict recovers long before the whole window has passed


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


class Outcomes(Observer):
    """Counts each request once, under the engine that it ended on, or "" if there was none."""

    def __init__(self) -> None:
        self._counters = {outcome: SlidingCounter() for outcome in asdict(Tally())}
        self._failed_in_a_row = 0

    def on_retry(self, exchange: Exchange, cause: RetryCause) -> None:
        self._counters["retried"].add(exchange.engine)

    def on_finish(self, exchange: Exchange) -> None:
        if exchange.status < 400:
            outcome, self._failed_in_a_row = "served", 0
        elif exchange.status >= 500:
            outcome = "failed"
            self._failed_in_a_row += 1
        else:
            outcome = "abandoned" if exchange.status == CLIENT_LEFT else "refused"
        self._counters[outcome].add(exchange.engine)

    def of_fleet(self) -> Tally:
        return Tally(**{name: each.totals().total() for name, each in self._counters.items()})

    def by_engine(self) -> defaultdict[str, Tally]:
        tallies = defaultdict[str, Tally](Tally)
        for outcome, counter in self._counters.items():
            for engine, count in counter.totals().items():
                setattr(tallies[engine], outcome, count)
        return tallies

    def latest(self) -> Tally:
        """Those served or failed just now. A lull is no recovery: the last failures then stand."""
        served, failed = self._counters["served"], self._counters["failed"]
        tally = Tally(served.totals(_LATELY).total(), failed.totals(_LATELY).total())
        if tally.failed_share is None:
            tally.failed = min(self._failed_in_a_row, failed.totals().total())
        return tally
