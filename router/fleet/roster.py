"""The engines that a router knows, and what it believes about each."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from enum import StrEnum
from math import inf

from .address import EngineAddress

log = logging.getLogger(__name__)

_STRIKES = 3


class State(StrEnum):
    STARTING = "starting"  # never yet seen up
    UP = "up"
    DOWN = "down"
    EJECTED = "ejected"  # it passes its health check, but not requests
    ON_TRIAL = "on-trial"  # after an ejection: one request at a time, until one succeeds


class Engine:
    def __init__(self, address: EngineAddress) -> None:
        self.address = address
        self.name = address.name
        self.weight = address.weight
        self.state = State.STARTING
        self.capacity: float = 0
        self.in_flight = 0
        self.strikes = 0
        self.ejections = 0
        self.last_success = -inf
        self.trial_timer: asyncio.TimerHandle | None = None
        self.base_path = address.url.raw_path.rstrip("/")
        self.headers = address.headers

    @property
    def healthy(self) -> bool:
        return self.state is State.UP

    @property
    def has_started(self) -> bool:
        return self.state is not State.STARTING


class Fleet:
    def __init__(self, addresses: Iterable[EngineAddress], max_in_flight: int | None) -> None:
        self.engines = [Engine(address) for address in addresses]
        self.on_change: Callable[[], None] = lambda: None
        self._capacities = {State.UP: max_in_flight or inf, State.ON_TRIAL: 1}

    @property
    def can_serve(self) -> bool:
        return any(engine.capacity for engine in self.engines)

    def mark_up(self, engine: Engine) -> None:
        """A health check cannot end an ejection, but a restart does."""
        if engine.state in (State.STARTING, State.DOWN):
            engine.strikes = 0
            self._move(engine, State.UP)

    def mark_down(self, engine: Engine, cause: str) -> None:
        if engine.state not in (State.STARTING, State.DOWN):
            self._move(engine, State.DOWN, cause)

    def credit(self, engine: Engine) -> None:
        engine.last_success, engine.strikes = time.monotonic(), 0
        if engine.state is State.ON_TRIAL:
            self._move(engine, State.UP)

    def blame(self, engine: Engine, cause: str, *, sent: float, pause: float) -> None:
        """Counts a failed request against an engine, unless it has served another since."""
        if engine.last_success > sent or not engine.capacity:
            return
        engine.strikes += 1
        if engine.strikes >= _STRIKES:
            engine.ejections += 1
            self._move(engine, State.EJECTED, cause)
            loop = asyncio.get_running_loop()
            engine.trial_timer = loop.call_later(pause, self._move, engine, State.ON_TRIAL)

    def _move(self, engine: Engine, state: State, cause: str = "") -> None:
        if engine.trial_timer:
            engine.trial_timer.cancel()
        if cause:
            log.warning("%s is %s: %s", engine.name, state, cause)
        else:
            log.info("%s is %s", engine.name, state)
        engine.state, engine.capacity = state, self._capacities.get(state, 0)
        self.on_change()
