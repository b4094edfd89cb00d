"""Decides whether a request may leave the queue, and for which engines."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from .policy import Candidate, Plan
from .priority import Priority
from .window import Window

# How far past an engine's limit a request may go. So an urgent one need not wait for a slot, and a
# router with urgent work makes the engine's queue stand, until routers with other work give way.
RESERVES: dict[Priority, float] = {Priority.HIGH: 2, Priority.NORMAL: 1, Priority.LOW: 0}


class Windowed(Candidate, Protocol):
    """An engine, with this router's limit for it."""

    @property
    def window(self) -> Window: ...

    @property
    def capacity(self) -> float: ...


W = TypeVar("W", bound=Windowed)


def admitting(plan: Plan, engines: Sequence[W], reserve: float) -> Sequence[W]:
    """Those of `engines` that the request may go to now. With none, it waits.

    In a saturated fleet the next free slot is on a random engine. To take it would lose the caches
    just when they matter most, so a request waits for its own engine while no other is hungry.
    """
    usable = [e for e in engines if e.capacity > e.in_flight < e.window.limit + reserve]
    if len(usable) in (0, len(engines)) or any(e.window.is_hungry(e.in_flight) for e in usable):
        return usable
    serving = [engine for engine in engines if engine.in_flight < engine.capacity]
    return () if plan.is_worth_waiting(serving, usable) else usable
