"""What the simulator asks of a router."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from limpet.router.placement.policy import Gauges

from .traffic import Request


class Placement(NamedTuple):
    """A router's choice, and how to tell it what came of that."""

    engine: int
    on_first_token: Callable[[], None]
    on_end: Callable[[], None]
    left_out: frozenset[int] = frozenset()
    on_miss: Callable[[], None] = lambda: None


class RouterModel(Protocol):
    """One router. It knows only its own requests, and what engines say of themselves."""

    # The world sets this. It takes an engine, and how soon after the last reading to read it again.
    ask_for_reading: Callable[[int, float], None] = staticmethod(lambda *_: None)

    def submit(self, request: Request, send: Callable[[Placement], None]) -> None:
        """Calls `send` when the request may go, and again after each miss."""

    def on_gauges(self, engine: int, gauges: Gauges | None) -> None: ...
