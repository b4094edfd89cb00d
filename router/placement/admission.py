"""Decides whether a request may leave the queue, and for which engines."""

from collections.abc import Sequence
from math import inf
from typing import Protocol, TypeVar

from .policy import Candidate, Plan
from .priority import Priority
from .window import Window

# How far past an engine's limit a request may go. So an urgent one need not wait for a slot, and a
# router with urgent work makes the engine's queue stand, until routers with other work give way.
RESERVES: dict[Priority, float] = {Priority.HIGH: 2, Priority.NORMAL: 1, Priority.LOW: 0}
_OVERDRAFT = 32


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
    just when they matter most, so a request waits for its own engine. If another engine goes hungry
    for the requests behind it, it goes to its own ahead of time.
    """
    usable = _within(engines, reserve)
    if len(usable) in (0, len(engines)):
        return usable
    if not plan.is_worth_waiting(_within(engines, inf), usable):
        return usable
    is_any_hungry = any(engine.window.is_hungry(engine.in_flight) for engine in usable)
    return _within(engines, reserve + _OVERDRAFT) if is_any_hungry else ()


def _within(engines: Sequence[W], reserve: float) -> Sequence[W]:
    return [e for e in engines if e.capacity > e.in_flight < e.window.limit + reserve]
