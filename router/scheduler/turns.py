"""A request's ticket in the queue, and the rule for whose turn it is.

The highest priority goes first. Within a priority, the client goes first that has lately used the
fewest tokens for its weight, so a client gains nothing by opening more sockets.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..fleet.engine import Engine
from ..fleet.pool import ModelPool
from ..http.headers import RANKS, Priority
from ..media.hints import RoutingHints
from ..placement.policy import Choice, Plan

TURNS = 20  # A priority that others outrank still gets one turn in this many.
# No request is held back for the caches' sake for more seconds than this. SDKs give up at 600.
LONGEST_WAIT = 300
_LEAST_CHARGE = 16  # tokens, so that no request is free
# Past use fades by this factor with each turn. A client that can use only some of the engines falls
# ever further behind, and could otherwise shut the others out later for just as long.
_FADING = 0.999


class Rights(NamedTuple):
    """What decides which of an engine's limits applies to a request."""

    priority: Priority = Priority.NORMAL
    has_rivals: bool = False  # Another request could be entitled to go before this one.


@dataclass(eq=False, slots=True)
class Ticket:
    """All that the queue knows of a request. It is kept across the request's attempts."""

    plan: Plan
    model: str | None
    pool: ModelPool
    issued: float = 0.0
    size: int = 0  # bytes of the budget
    tokens: int = 0  # a guess at its cost
    client: str = "anonymous"
    weight: float = 1
    rights: Rights = field(default_factory=Rights)
    runs_model: bool = True
    hints: RoutingHints | None = None  # only if it may leave along with requests like it

    busy: set[Engine] = field(default_factory=set)  # They had no room: skipped until a back-off.
    shunned: set[Engine] = field(default_factory=set)  # They failed it: used only if none is left.
    excluded: set[Engine] = field(default_factory=set)  # They cannot answer it: never tried.
    awaited: Engine | None = None  # the one engine that can answer it, or that holds its prompt
    room_on: Engine | None = None  # where its conversation has just been given room

    choice: Choice[Engine] | None = None  # set while it has a slot
    turn: Priority = Priority.NORMAL  # whose turn it took: its own priority's, or a higher one's
    charged: "FairShare | None" = None  # which paid for that turn, if others were waiting

    waited: float = 0.0  # seconds, in all
    unserved: float = 0.0  # the part of that which counts towards `--queue-timeout`
    back_offs: int = 0

    @property
    def priority(self) -> Priority:
        return self.rights.priority


@dataclass(eq=False, slots=True)
class Level:
    """The clients of one priority that compete for the same engines."""

    priority: Priority
    shares: dict[str, "FairShare"] = field(default_factory=dict)
    passed_over: int = 0  # turns that have gone to higher priorities since its last
    passed_by: Rights = field(default_factory=lambda: Rights(Priority.HIGH, has_rivals=True))

    @property
    def is_overdue(self) -> bool:
        return self.passed_over >= TURNS - 1

    def share_of(self, client: str, weight: float) -> "FairShare":
        share = self.shares.get(client) or self.shares.setdefault(client, FairShare(self))
        share.weight = weight
        if not share.waiting:
            # A client saves nothing up by being away, or its return would shut out the others.
            others = (each.used for each in self.shares.values() if each.waiting)
            share.used = max(share.used, min(others, default=0))
        return share


@dataclass(eq=False, slots=True)
class FairShare:
    """One client at one level, and the tokens that it has lately used for its weight."""

    level: Level
    weight: float = 1
    used: float = 0
    waiting: int = 0  # its requests in the queue

    @property
    def precedence(self) -> tuple[int, float]:
        """The least goes first."""
        return -1 if self.level.is_overdue else RANKS[self.level.priority], self.used

    def take_turn(self, guess: int) -> None:
        """Charges a guess at the request's tokens, which `settle` corrects."""
        self.level.passed_over = 0
        for share in self.level.shares.values():
            share.used *= _FADING
        self.used += max(_LEAST_CHARGE, guess) / self.weight

    def settle(self, guess: int, tokens: int) -> None:
        self.used += (max(_LEAST_CHARGE, tokens) - max(_LEAST_CHARGE, guess)) / self.weight
