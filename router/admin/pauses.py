"""Holds requests back from servers that are paused or asleep, until the call that ends that."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import parse_qs
from weakref import WeakKeyDictionary

from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet, until_idle
from ..fleet.listing import Model
from .broadcast import ABSENT, Caller, FleetCall, Result
from .restarts import Restarts

ROUTES = ("/pause", "/resume", "/sleep", "/wake_up")


@dataclass
class _Pause:
    """Why one server counts as paused. Any one of the reasons is enough."""

    model: Model
    is_called: bool = False  # It took a `/pause` through this router.
    is_stated: bool = False  # It says so itself.
    # It joined or restarted during a `/pause` of its peers, so the trainer takes it to be paused.
    waits_for_peers: bool = False
    open_calls: int = 0
    known_at: float = 0  # A reading that was asked for before this time is out of date.
    has_route: bool = False  # It has answered `/is_paused`.


class Pauses:
    """Passes pauses and sleep on, and also follows those that reach a server by another way."""

    def __init__(self, fleet: Fleet, caller: Caller, restarts: Restarts) -> None:
        self._fleet = fleet
        self._caller = caller
        self._pauses = WeakKeyDictionary[Engine, _Pause]()
        restarts.listeners.append(self._on_restart)

    async def make(self, call: FleetCall, servers: list[Engine]) -> list[Result]:
        if call.route == "/pause":
            return await self._pause(call, servers)
        if call.route == "/sleep":
            return await self._sleep(call, servers)
        results = await self._caller.pass_on(call, servers)
        with self._fleet.one_change():
            for result in results:
                if call.route == "/resume":
                    self._on_resumed(result)
                elif not (result.error or _still_sleeps(result)):
                    self._set_asleep(result.server, False)
        return results

    def on_return(self, server: Engine, model: Model) -> None:
        """Notes that it has joined or was away, before it is given any request."""
        pause = self._pauses.setdefault(server, _Pause(model))
        pause.model = model
        pause.waits_for_peers = True
        self._apply(server)

    def on_statement(self, server: Engine, is_paused: bool | None, asked: float) -> None:
        """Takes in a reading, which is None if the server has no such route."""
        pause = self._pauses[server]
        pause.has_route = is_paused is not None
        if not pause.open_calls and asked >= pause.known_at:
            pause.known_at = asked
            pause.is_called &= is_paused is not False
            # vLLM also pauses its scheduler in order to sleep, which the status tells apart.
            pause.is_stated = bool(is_paused) and not server.is_asleep
        self._apply(server)

    def on_sleep_statement(self, server: Engine, is_asleep: bool | None, asked: float) -> None:
        if asked > server.sleep_called_at:
            with self._fleet.one_change():
                for engine in self._fleet.ranks_of(server):
                    self._fleet.set_asleep(engine, is_asleep)

    async def _pause(self, call: FleetCall, servers: list[Engine]) -> list[Result]:
        """The servers count as paused from the start, since each freezes before it replies."""
        pauses = [self._pauses[server] for server in servers]
        self._add_open_calls(servers, 1)
        try:
            results = await self._caller.pass_on(call, servers)
            for result, pause in zip(results, pauses, strict=True):
                # One that gave no reply may have paused, so its next reading decides.
                is_unknown = result.status is None and not result.is_unreachable
                pause.is_called |= not result.error or is_unknown
                pause.waits_for_peers |= result.is_unreachable
        finally:
            self._add_open_calls(servers, -1)
        return results

    async def _sleep(self, call: FleetCall, servers: list[Engine]) -> list[Result]:
        """vLLM aborts what it is running, so that finishes first unless the call names a `mode`."""
        engines = [engine for server in servers for engine in self._fleet.ranks_of(server)]
        with self._fleet.holding(engines):
            if "mode" not in parse_qs(call.query):
                await until_idle([engine for engine in engines if not engine.is_frozen])
                if any(engine.in_flight for engine in engines):
                    # Requests that a pause froze cannot finish, so they stay frozen.
                    call = replace(call, query=f"{call.query}&mode=keep".lstrip("&"))
            results = await self._caller.pass_on(call, servers)
            with self._fleet.one_change():
                for result in results:
                    if not result.error:
                        self._set_asleep(result.server, True)
        return results

    def _on_resumed(self, result: Result) -> None:
        """One that failed to resume stays paused, provided that it can say when that ends."""
        pause = self._pauses[result.server]
        pause.is_stated = bool(result.error) and pause.has_route and result.server.is_frozen
        pause.is_called = False
        pause.waits_for_peers = False
        pause.known_at = time.monotonic()
        self._apply(result.server)

    def _on_restart(self, server: Engine) -> None:
        if pause := self._pauses.get(server):
            pause.is_called = False
            pause.waits_for_peers = True
            self._set_asleep(server, False)

    def _set_asleep(self, server: Engine, is_asleep: bool) -> None:
        # What it said of a pause until now may only have been its sleep.
        self._pauses[server].is_stated = False
        self._pauses[server].known_at = time.monotonic()
        self._apply(server)
        for engine in self._fleet.ranks_of(server):
            engine.sleep_called_at = time.monotonic()
            self._fleet.set_asleep(engine, is_asleep)

    def _add_open_calls(self, servers: Sequence[Engine], count: int) -> None:
        with self._fleet.one_change():
            for server in servers:
                self._pauses[server].open_calls += count
                self._pauses[server].known_at = time.monotonic()
            for server in servers:
                self._apply(server)

    def _apply(self, server: Engine) -> None:
        pause = self._pauses[server]
        if pause.waits_for_peers:
            pause.waits_for_peers = any(
                (other.is_called or other.open_calls)
                and other.model == pause.model
                and peer.state not in (*ABSENT, State.LEAVING)
                and peer is not server
                for peer, other in self._pauses.items()
            )
        reasons = pause.is_called, pause.is_stated, pause.waits_for_peers, pause.open_calls
        self._fleet.set_frozen(server, any(reasons))


def _still_sleeps(result: Result) -> bool:
    """With `tags`, vLLM wakes only in part."""
    return isinstance(result.body, dict) and result.body.get("status") == "sleeping"
