"""One stay of a request on one engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..placement.gauges import Gauges
from ..upstream.call import Call

RetryCause = Literal["unreachable", "died", "busy", "error", "cache_miss", "silent"]


@dataclass(slots=True, eq=False)
class Attempt:
    """What the judge watches while it lasts, and what the access log keeps of it."""

    engine: str
    reason: str
    sent: float
    is_streamed: bool
    in_flight: int  # this router's other requests on the engine, when it was sent
    gauges: Gauges | None  # the engine's latest reading then
    may_move: Callable[[], bool] | None = None
    call: Call | None = None  # while it lasts
    is_answered: bool = False  # part of its reply may have been relayed
    is_recalled: bool = False
    retry_cause: RetryCause | None = None

    @property
    def output(self) -> int:
        return max(0, self.call.events - self.call.opening_events) if self.call else 0

    @property
    def is_backed_up(self) -> bool:
        return bool(self.is_answered and self.call and self.call.content.is_paused)

    def recall(self) -> None:
        if self.call and self.may_move and (self.is_answered or self.may_move()):
            self.is_recalled = True
            self.call.time_out()
