"""The engines that a router has, and the rules by which their states change."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from math import inf

from ..placement.gauges import Gauges
from ..placement.window import TOLERATED_WAIT, Window
from .engine import Engine, Listing, State
from .location import Location

log = logging.getLogger(__name__)

PROBE_TIMED_OUT = "its health check timed out"

_SHORTEST_UNIT = 0.1  # seconds
# In the fleet's units of time.
_FIRST_EJECTION, _LONGEST_EJECTION, _FORGIVEN_AFTER = 5, 60, 120


class Fleet:
    """Owns every engine's state, and calls its `observers` after each change."""

    def __init__(self, max_in_flight: int | None, tolerated_wait: float = TOLERATED_WAIT) -> None:
        self.engines: list[Engine] = []
        self.servers: dict[str, list[Engine]] = {}  # a server's engines are its ranks
        self.observers: list[Callable[[], None]] = []
        self.on_room: Callable[[Engine], None] = lambda _: None  # its window may have grown
        self.on_trial: dict[Engine, None] = {}
        # Outlier detection counts in these. It is a second, unless the whole router is sped up.
        self.time_unit = max(_SHORTEST_UNIT, tolerated_wait)
        self._has_windows = max_in_flight is None
        self._tolerated_wait = tolerated_wait
        self._leaving: list[Engine] = []
        self._is_changing = self._has_changed = False
        self._capacities = {State.UP: max_in_flight or inf, State.ON_TRIAL: 1}

    @property
    def can_serve(self) -> bool:
        return any(engine.capacity for engine in self.engines)

    @property
    def leaving(self) -> list[Engine]:
        return [engine for engine in self._leaving if engine.in_flight]

    def become(self, locations: Iterable[Location]) -> None:
        """An engine that stays keeps its state. One that leaves finishes what it has."""
        before = self.engines
        self.servers = {location.name: self._engines_at(location) for location in locations}
        self.engines = [engine for ranks in self.servers.values() for engine in ranks]
        gone = set(before).difference(self.engines)
        self._leaving = [*self.leaving, *gone]
        with self.one_change():
            for engine in gone:
                self._move(engine, State.LEAVING)
            self._notify()

    @contextmanager
    def one_change(self) -> Iterator[None]:
        """Tells the observers once of all that the block changes, as each walks the fleet."""
        was_changing, self._is_changing = self._is_changing, True
        try:
            yield
        finally:
            self._is_changing = was_changing
            if self._has_changed:
                self._notify()

    def mark_alive(self, engine: Engine) -> None:
        if engine.state in (State.STARTING, State.DOWN):
            self._move(engine, State.LISTING)

    def mark_listed(self, engine: Engine, listing: Listing | None) -> None:
        """Records its models, or None if it would not list them.

        An ejected engine stays ejected, since it passed its probes all along.
        """
        before, engine.listing = engine.listing, listing
        engine.kind = (listing and listing.kind) or engine.kind
        if listing is None:
            self._move(engine, engine.state, "it does not list its models")
        elif engine.state in (State.STARTING, State.DOWN, State.LISTING):
            engine.record.clear(time.monotonic())
            self._bring_up(engine)
        elif before is None or before.cards.keys() != listing.cards.keys():
            self._notify()

    def mark_down(self, engine: Engine, cause: str) -> None:
        state = State.DOWN if engine.has_started else State.STARTING
        if engine.state is not State.LEAVING and (state, cause) != (engine.state, engine.trouble):
            self._move(engine, state, cause)

    def set_drained(self, engine: Engine, is_drained: bool) -> None:
        log.info("%s is %s", engine.name, "drained" if is_drained else "resumed")
        engine.is_drained = is_drained
        self._update_capacity(engine)

    def read_gauges(self, engine: Engine, gauges: Gauges | None) -> None:
        engine.record.on_gauges(time.monotonic(), gauges)
        if self._has_windows:
            engine.window.read(time.monotonic(), engine.in_flight, gauges)
            self.on_room(engine)

    def credit(self, engine: Engine, wait: float = 0.0, key: Hashable = None) -> None:
        """Records a request that it served, with the wait for the reply's first byte."""
        engine.record.on_success(time.monotonic(), wait, key)
        if engine.state is State.ON_TRIAL:
            self._bring_up(engine)

    def eject(self, engine: Engine, cause: str, pause: float | None = None) -> None:
        """Until its trial, which by default is twice as far off with each relapse."""
        now, unit = time.monotonic(), self.time_unit
        if pause is None:
            is_relapse = now - engine.last_ejected < engine.ejected_for + _FORGIVEN_AFTER * unit
            pause = max(_FIRST_EJECTION * unit, 2 * engine.ejected_for if is_relapse else 0)
            pause = min(pause, _LONGEST_EJECTION * unit)
        engine.ejections += 1
        engine.last_ejected, engine.ejected_for = now, pause
        self._move(engine, State.EJECTED, str(cause))
        engine.trial_timer = asyncio.get_running_loop().call_later(pause, self.put_on_trial, engine)

    def put_on_trial(self, engine: Engine) -> None:
        engine.record.clear(time.monotonic())
        self._move(engine, State.ON_TRIAL)

    def _bring_up(self, engine: Engine) -> None:
        if self._has_windows:
            engine.window.restart()
        self._move(engine, State.UP)

    def _engines_at(self, location: Location) -> list[Engine]:
        if known := self.servers.get(location.name):
            was = known[0].location
            if (was.url, was.ranks) == (location.url, location.ranks):
                for engine in known:
                    engine.relocate(location)
                return known
        ranks = [None] if location.ranks is None else range(location.ranks)
        engines = [Engine(location, rank) for rank in ranks]
        for engine in engines:
            engine.window = Window(self._tolerated_wait)
            if not self._has_windows:
                engine.window.limit = inf
        return engines

    def _move(self, engine: Engine, state: State, cause: str = "") -> None:
        if engine.trial_timer and state is not engine.state:
            engine.trial_timer.cancel()
        if cause and cause != engine.trouble:
            level = logging.INFO if state is State.STARTING else logging.WARNING
            log.log(level, "%s is %s: %s", engine.name, state, cause)
            engine.trouble = cause
        elif not cause and state is not State.LISTING:
            log.info("%s is %s", engine.name, state)
            if state is not State.ON_TRIAL:
                engine.trouble = ""
        if engine.state is State.UP and state is not State.UP:
            engine.since = time.monotonic()
        engine.state = state
        self.on_trial.pop(engine, None)
        if state is State.ON_TRIAL:
            self.on_trial[engine] = None
        self._update_capacity(engine)

    def _update_capacity(self, engine: Engine) -> None:
        engine.capacity = 0 if engine.is_drained else self._capacities.get(engine.state, 0)
        self._notify()

    def _notify(self) -> None:
        self._has_changed = self._is_changing
        if not self._is_changing:
            for observe in self.observers:
                observe()
