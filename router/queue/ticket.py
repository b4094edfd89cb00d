"""One request's claim on the fleet."""

from dataclasses import dataclass, field
from typing import Generic

from ..placement.policy import Choice, E, Plan
from ..placement.priority import Priority
from .turns import Flow


@dataclass(eq=False, slots=True)
class Ticket(Generic[E]):
    """All that the queue knows of a request. It is kept across the request's attempts."""

    plan: Plan
    model: str | None
    issued: float = 0.0
    size: int = 0  # bytes of the budget
    tokens: int = 0  # a guess at its cost
    client: str = "anonymous"
    weight: float = 1
    priority: Priority = Priority.NORMAL
    has_rivals: bool = False  # another request could be entitled to go before it
    runs_model: bool = True

    busy: set[E] = field(default_factory=set)  # they answered 429 or 503: skipped until a back-off
    shunned: set[E] = field(default_factory=set)  # they failed it: skipped if there are others
    missed: set[E] = field(default_factory=set)  # they lack what it needs: never tried again
    awaited: E | None = None  # the one engine that can answer it, or that holds its prompt

    choice: Choice[E] | None = None  # while it has a slot
    turn: Priority = Priority.NORMAL  # whose turn it took: its own priority's, or a higher one's
    charged: Flow | None = None

    waited: float = 0.0  # in all
    unserved: float = 0.0  # the part of that which counts towards `--queue-timeout`
    back_offs: int = 0
