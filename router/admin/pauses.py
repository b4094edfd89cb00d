"""Passes pauses and sleep on to servers, and holds requests back until the call that ends them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..fleet.fleet import Fleet, until_idle
from ..fleet.served_model import Server
from .broadcast import Caller, FleetCall, Result


@dataclass(frozen=True)
class Pauses:
    """Makes each of the four calls, and records its effect on each server."""

    fleet: Fleet
    caller: Caller

    async def pause(self, call: FleetCall, servers: list[Server]) -> list[Result]:
        """The servers count as paused from the start, since each freezes before it replies."""
        self._add_open_calls(servers, 1)
        try:
            results = await self.caller.pass_on(call, servers)
            for result in results:
                if result.is_unreachable:
                    result.server.pause.waits_for_peers = True
                elif result.status is None or not result.error:
                    # A server that gave no reply may have paused, so its next reading decides.
                    result.server.pause.is_called = True
        finally:
            self._add_open_calls(servers, -1)
        return results

    async def resume(self, call: FleetCall, servers: list[Server]) -> list[Result]:
        """A server that fails to resume stays paused, provided that it can say when that ends."""
        results = await self.caller.pass_on(call, servers)
        with self.fleet.one_change():
            for result in results:
                server = result.server
                pause = server.pause
                pause.is_stated = bool(result.error) and pause.has_route and server.engine.is_frozen
                pause.is_called = False
                pause.waits_for_peers = False
                pause.known_at = time.monotonic()
                server.update_frozen()
        return results

    async def sleep(self, call: FleetCall, servers: list[Server]) -> list[Result]:
        """vLLM aborts what it is running, so that finishes first unless the call names a `mode`."""
        engines = [engine for server in servers for engine in server.ranks]
        with self.fleet.holding(engines):
            if "mode" not in call.parameters:
                await until_idle([engine for engine in engines if not engine.is_frozen])
                if any(engine.in_flight for engine in engines):
                    # Requests that a pause froze cannot finish, so they stay frozen.
                    call = replace(call, query=f"{call.query}&mode=keep".lstrip("&"))
            results = await self.caller.pass_on(call, servers)
            with self.fleet.one_change():
                for result in results:
                    if not result.error:
                        result.server.set_asleep(True)
        return results

    async def wake_up(self, call: FleetCall, servers: list[Server]) -> list[Result]:
        """With `tags`, vLLM wakes only in part, and then says that it still sleeps."""
        results = await self.caller.pass_on(call, servers)
        with self.fleet.one_change():
            for result in results:
                if not result.error and result.field("status") != "sleeping":
                    result.server.set_asleep(False)
        return results

    def _add_open_calls(self, servers: Sequence[Server], count: int) -> None:
        for server in servers:
            server.pause.open_calls += count
            server.pause.known_at = time.monotonic()
        # A server's pause may depend on its peers' calls, so all are counted first.
        with self.fleet.one_change():
            for server in servers:
                server.update_frozen()
