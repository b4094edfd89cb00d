"""One request's claim on the fleet."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from ..clients.client import ANONYMOUS, Client
from ..fleet.engine import Engine
from ..placement.fair_queue import Flow
from ..placement.policy import Choice, Plan
from ..placement.priority import Priority
from .exchange import Exchange

FIRST_BACK_OFF = 0.1
_LEAST_CHARGE = 16  # tokens, so that no request is free


@dataclass(eq=False, slots=True)
class Ticket:
    """What the queue knows of a request. It is kept across the request's attempts."""

    plan: Plan
    model: str | None
    size: int  # bytes of the budget
    issued: float = field(default_factory=time.monotonic)
    waiting_since: float = field(default_factory=time.monotonic)  # as `--queue-timeout` counts
    waited: float = 0.0
    busy: set[Engine] = field(default_factory=set)  # answered 429 or 503: skipped until a back-off
    shunned: set[Engine] = field(default_factory=set)  # they failed it: skipped if there are others
    back_off: float = FIRST_BACK_OFF
    choice: Choice[Engine] | None = None
    is_turned_away: bool = False
    woken: asyncio.Future[None] | None = None
    awaited: Engine | None = None  # the engine that it is pinned to
    missed: set[Engine] = field(default_factory=set)  # they lack its uuid: never tried again
    exchange: Exchange | None = None
    held_since: float | None = None  # while it waits for engines that are only busy or paused
    timer: asyncio.TimerHandle | None = None
    _flow: Flow[Any] | None = None
    _charged: int = 0

    @property
    def client(self) -> Client:
        return self.exchange.client if self.exchange else ANONYMOUS

    @property
    def priority(self) -> Priority:
        return self.exchange.priority if self.exchange else Priority.NORMAL

    @property
    def is_streamed(self) -> bool:
        return bool(self.exchange and self.exchange.hints and self.exchange.hints.is_streamed)

    @property
    def runs_model(self) -> bool:
        return self.exchange.runs_model if self.exchange else True

    def charge(self, flow: Flow[Any]) -> None:
        """Bills its client for a turn in the queue, at a guess."""
        hints = self.exchange and self.exchange.hints
        self._flow, self._charged = flow, max(_LEAST_CHARGE, hints.tokens if hints else 0)
        flow.charge(self._charged)

    def settle(self) -> None:
        """Corrects that guess, once the attempt is over."""
        if self._flow and self.exchange:
            self._flow.charge(max(_LEAST_CHARGE, self.exchange.tokens) - self._charged)
        self._flow = None
