"""The engines that a router has, and the rules by which their states change."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import inf

from .engine import Engine, Location, State
from .listing import Listing

log = logging.getLogger(__name__)

HEALTH_CHECK_TIMED_OUT = "its health check timed out"
_POLL_INTERVAL = 0.02
_PASSING_CHECKS = (State.UP, State.ASLEEP, State.STALE, State.EJECTED, State.ON_TRIAL)


class Fleet:
    """Owns every engine's state, and calls its `observers` after each change."""

    def __init__(self, max_in_flight: int | None, time_unit: float = 1) -> None:
        self.engines: list[Engine] = []
        self.servers: dict[str, list[Engine]] = {}  # A server's engines are its ranks.
        self.observers: list[Callable[[], None]] = []
        self.paused_models: set[str] = set()
        self.expected_models: set[str] = set()  # Their Kubernetes Service is between two pods.
        self.on_trial: dict[Engine, None] = {}
        # The router's own timers count in this unit. It is a second, unless they are sped up.
        self.time_unit = time_unit
        self._leaving: list[Engine] = []
        self._is_changing = False
        self._has_changed = False
        self._pending_changes: list[Callable[[], None]] = []
        self._capacities = {State.UP: max_in_flight or inf, State.ON_TRIAL: 1}

    @property
    def can_serve(self) -> bool:
        return any(engine.capacity for engine in self.engines)

    @property
    def awaits_operator(self) -> bool:
        """Whether requests may be waiting for a call that resumes or wakes an engine."""
        is_resting = any(engine.is_frozen or engine.is_asleep for engine in self.engines)
        return is_resting or bool(self.paused_models)

    @property
    def leaving(self) -> list[Engine]:
        return [engine for engine in self._leaving if engine.in_flight]

    def ranks_of(self, server: Engine) -> list[Engine]:
        """Returns all engines of that engine's server, or none if the server has left."""
        return [] if server.state is State.LEAVING else self.servers[server.location.name]

    def become(self, locations: Iterable[Location]) -> None:
        """Sets the members. An engine that stays keeps its state, and one that leaves drains."""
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
        """Calls the observers once for the whole block, since each of them walks the fleet."""
        was_changing = self._is_changing
        self._is_changing = True
        try:
            yield
        finally:
            self._is_changing = was_changing
            if self._has_changed:
                self._notify()

    async def change_soon(
        self, engines: Sequence[Engine], change: Callable[[Engine], None]
    ) -> None:
        """Changes each engine, in one batch with all other changes of this turn of the loop."""
        if not self._pending_changes:
            asyncio.get_running_loop().call_soon(self._apply_pending_changes)
        self._pending_changes += (partial(change, engine) for engine in engines)
        await asyncio.sleep(0)

    def mark_alive(self, engine: Engine) -> None:
        if engine.state in (State.STARTING, State.DOWN):
            self._move(engine, State.LISTING)

    def mark_listed(self, engine: Engine, listing: Listing | None) -> None:
        """Records its models, or None if it would not list them.

        An ejected engine stays ejected, since it passed its health checks all along.
        """
        before = engine.listing
        engine.listing = listing
        engine.kind = (listing and listing.kind) or engine.kind
        if listing is None:
            self._move(engine, engine.state, "it does not list its models")
        elif engine.state in (State.STARTING, State.DOWN, State.LISTING):
            self.bring_up(engine)
        elif before is None or (before is not listing and _terms(before) != _terms(listing)):
            self._update_capacity(engine)

    def mark_down(self, engine: Engine, cause: str) -> None:
        state = State.DOWN if engine.has_started else State.STARTING
        if engine.state is not State.LEAVING and (state, cause) != (engine.state, engine.trouble):
            self._move(engine, state, cause)

    def set_drained(self, engine: Engine, is_drained: bool) -> None:
        log.info("%s is %s", engine.name, "drained" if is_drained else "resumed")
        engine.is_drained = is_drained
        self._update_capacity(engine)

    @contextmanager
    def holding(self, engines: Sequence[Engine]) -> Iterator[None]:
        """Gives the engines no new requests. A request that needs one waits with no timeout."""
        self._add_holds(engines, 1)
        try:
            yield
        finally:
            self._add_holds(engines, -1)

    def set_lack(self, server: Engine, what: str, cause: str | None) -> None:
        """Makes all of a server's ranks stale while it lacks anything. No `cause` ends a lack."""
        if server.lacks.get(what) == cause:
            return
        with self.one_change():
            for engine in self.ranks_of(server):
                engine.lacks.pop(what, None)
                if cause:
                    engine.lacks[what] = cause
                if engine.state in _PASSING_CHECKS:
                    self.bring_up(engine)

    def set_paused(self, model: str, is_paused: bool) -> None:
        """A paused model's engines take no request, as their other models share its weights."""
        (self.paused_models.add if is_paused else self.paused_models.discard)(model)
        with self.one_change():
            for engine in self.engines:
                self._update_capacity(engine)

    def set_frozen(self, server: Engine, is_frozen: bool) -> None:
        """Records whether the server itself is paused. Requests wait for it meanwhile."""
        if server.is_frozen == is_frozen:
            return
        log.info("%s is %s", server.location.name, "paused" if is_frozen else "no longer paused")
        with self.one_change():
            for engine in self.ranks_of(server):
                engine.is_frozen = is_frozen
                self._update_capacity(engine)

    def set_asleep(self, engine: Engine, is_asleep: bool | None) -> None:
        """None stands for a reading that does not say, and changes nothing."""
        if is_asleep is None or is_asleep == engine.is_asleep:
            return
        engine.is_asleep = is_asleep
        if not is_asleep:
            engine.resumed_at = time.monotonic()
        if engine.state in _PASSING_CHECKS:
            self.bring_up(engine)

    def eject(self, engine: Engine, cause: str) -> None:
        engine.ejections += 1
        self._move(engine, State.EJECTED, str(cause))

    def put_on_trial(self, engine: Engine) -> None:
        self._move(engine, State.ON_TRIAL)

    def bring_up(self, engine: Engine) -> None:
        """Puts an engine that passes its health check in the best state that it can have."""
        if engine.is_asleep:
            self._move(engine, State.ASLEEP, "it has been put to sleep")
        elif cause := next(iter(engine.lacks.values()), ""):
            self._move(engine, State.STALE, cause)
        else:
            self._move(engine, State.UP)

    def _apply_pending_changes(self) -> None:
        changes = self._pending_changes
        self._pending_changes = []
        with self.one_change():
            for change in changes:
                change()

    def _add_holds(self, engines: Sequence[Engine], count: int) -> None:
        with self.one_change():
            for engine in engines:
                engine.holds += count
                self._update_capacity(engine)

    def _engines_at(self, location: Location) -> list[Engine]:
        if known := self.servers.get(location.name):
            was = known[0].location
            if (was.url, was.ranks) == (location.url, location.ranks):
                for engine in known:
                    engine.relocate(location)
                return known
        ranks = [None] if location.ranks is None else range(location.ranks)
        return [Engine(location, rank) for rank in ranks]

    def _move(self, engine: Engine, state: State, cause: str = "") -> None:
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
        if engine.is_paused:  # This call may end that.
            engine.resumed_at = time.monotonic()
        models = engine.listing.models if engine.listing else ()
        engine.is_paused = engine.is_frozen or any(model in models for model in self.paused_models)
        engine.capacity = (
            0 if engine.is_withdrawn or engine.is_paused else self._capacities.get(engine.state, 0)
        )
        self._notify()

    def _notify(self) -> None:
        """Calls the observers now, or else at the end of the open `one_change` block."""
        self._has_changed = self._is_changing
        if not self._is_changing:
            for observe in self.observers:
                observe()


async def until_idle(engines: Sequence[Engine]) -> None:
    """This polls, since setting an event would add to the cost of every request."""
    while any(engine.in_flight for engine in engines):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_INTERVAL)


def _terms(listing: Listing) -> object:
    return listing.models, listing.context
