"""What came of a run."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Run:
    """What any run reports. Times are on the engines' clock."""

    case: str
    routers: int
    failures: Sequence[str]  # the cause of each
    delay: float | None = None  # p90, from a stand-in's answer to its client


@dataclass(frozen=True, kw_only=True)
class QuestionsRun(Run):
    """How people and a batch job fared side by side."""

    first_tokens: Sequence[float]  # each answered question's wait, in the order of asking
    batch_rate: float  # requests a second


@dataclass(frozen=True, kw_only=True)
class ApartRun(Run):
    """The median wait for a page and for a text: when new, from another client, and again."""

    first_tokens: dict[str, dict[str, float]]


@dataclass(frozen=True, kw_only=True)
class ThroughputRun(Run):
    """A load's requests a second, by the way in which it was sent."""

    rates: dict[str, float]


@dataclass(frozen=True)
class Share:
    """What one client got, and for how much of the time it wanted more."""

    sockets: int
    tokens_per_second: float  # of prompts and answers
    running: float  # the mean number of its answers being written
    time_waiting: float  # in a router or on an engine
    time_waiting_in_router: float


@dataclass(frozen=True, kw_only=True)
class EqualClientsRun(Run):
    """How two clients with equal rights and unequal sockets fared side by side."""

    setup: str
    many: Share
    few: Share

    @property
    def token_ratio(self) -> float | None:
        few = self.few.tokens_per_second
        return self.many.tokens_per_second / few if few else None
