"""Whose turn it is: the highest priority's, and within it the client's that has used the least."""

from dataclasses import dataclass, field

from ..placement.priority import RANKS, Priority

TURNS = 20  # a priority that others outrank still has one turn in this many
_LEAST_CHARGE = 16  # tokens, so that no request is free
# With each turn. A client that could use only some of the engines falls ever further behind, and
# without this it could later shut out the others for as long.
_FADING = 0.999


@dataclass(eq=False, slots=True)
class Level:
    """The clients of one priority that compete for one pool of engines."""

    priority: Priority
    flows: dict[str, "Flow"] = field(default_factory=dict)
    passed_over: int = 0
    # The priority of the request that last passed it, and whether that one had rivals.
    passed_by: tuple[Priority, bool] = (Priority.HIGH, True)

    @property
    def is_overdue(self) -> bool:
        return self.passed_over >= TURNS - 1

    def flow_of(self, client: str, weight: float) -> "Flow":
        flow = self.flows.get(client) or self.flows.setdefault(client, Flow(self))
        flow.weight = weight
        if not flow.waiting:
            # A client saves nothing up by being away, or its return would shut out the others.
            others = (each.used for each in self.flows.values() if each.waiting)
            flow.used = max(flow.used, min(others, default=0))
        return flow


@dataclass(eq=False, slots=True)
class Flow:
    """One client at one level, and the tokens that it has lately used for its weight."""

    level: Level
    weight: float = 1
    used: float = 0
    waiting: int = 0

    @property
    def precedence(self) -> tuple[int, float]:
        """The least goes first. So a client gains nothing by opening more sockets."""
        return -1 if self.level.is_overdue else RANKS[self.level.priority], self.used

    def take_turn(self, guess: int) -> None:
        self.level.passed_over = 0
        for flow in self.level.flows.values():
            flow.used *= _FADING
        self.used += max(_LEAST_CHARGE, guess) / self.weight

    def settle(self, guess: int, tokens: int) -> None:
        self.used += (max(_LEAST_CHARGE, tokens) - max(_LEAST_CHARGE, guess)) / self.weight
