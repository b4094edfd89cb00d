"""Tells a server that has restarted from one that was only out of reach."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

from ..dialects.metrics import Exposition
from ..fleet.engine import Engine
from .broadcast import READING_TIMEOUT, Caller


class Restarts:
    """Follows the start time in each server's metrics, and calls `listeners` when it changes."""

    def __init__(self, caller: Caller) -> None:
        self.listeners: list[Callable[[Engine], None]] = []
        self._caller = replace(caller, timeout=READING_TIMEOUT)
        self._start_times = WeakKeyDictionary[Engine, bytes]()

    def started_at(self, server: Engine) -> float | None:
        """Returns when its process began, in seconds since 1970 by its own clock."""
        with suppress(KeyError, ValueError):
            return float(self._start_times[server])
        return None

    def on_start_time(self, server: Engine, start_time: bytes | None) -> None:
        if start_time:
            if self._start_times.get(server, start_time) != start_time:
                self.assume(server)
            self._start_times[server] = start_time

    async def check(self, server: Engine, *, was_away: bool = False) -> None:
        """Asks it now. One that was away has restarted, unless its start time shows otherwise."""
        result = await self._caller.call(server, "GET", "/metrics")
        text = "" if result.error else str(result.body)
        start_time = Exposition(text.encode()).reading().started
        if was_away and not (start_time and server in self._start_times):
            self.assume(server)
        self.on_start_time(server, start_time)

    def assume(self, server: Engine) -> None:
        """Takes it to have restarted."""
        self._start_times.pop(server, None)
        for listen in self.listeners:
            listen(server)
