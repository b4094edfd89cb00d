"""Asks each vLLM server what it holds, before it is admitted and for as long as it serves.

Every router does this, with an admin key or without. So a spare router keeps traffic from the same
servers as the router that a trainer uses.
"""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ..dialects.metrics import Scrape
from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet
from ..fleet.listing import Listing, ModelNames
from ..fleet.served_model import AWAY, HeldAdapters, HeldWeights, ServedModel, Server
from ..fleet.supervisor import Supervisor, supervise
from .adapters import Adapters
from .broadcast import Caller
from .ranks import Ranks
from .weights import Weights, correction

_READ_EVERY = 2  # This is in the fleet's time units.
_PEERS_TIMEOUT = 2  # This is in seconds, and so is the next.
_POLL_INTERVAL = 0.01
_NO_ROUTE = (401, 403, 404, 405, 501)


class _NoReading(Exception):
    """The server failed to answer, which says nothing of what it holds."""


class Inventory:
    """Keeps a `Server` for each server of the fleet, under its first rank, and reads it often."""

    def __init__(
        self, fleet: Fleet, caller: Caller, may_change_engines: Callable[[], bool]
    ) -> None:
        self.fleet = fleet
        self.servers: dict[Engine, Server] = {}
        self.models: dict[ModelNames, ServedModel] = {}
        self.ranks = Ranks(caller)
        self.weights = Weights(caller, self.ranks)
        self.adapters = Adapters(fleet, caller, may_change_engines)
        self._caller = caller
        self._rounds: dict[ServedModel, asyncio.Task[None]] = {}
        self._first_round: asyncio.Task[None] | None = None
        self._watchers = Supervisor(self._watch)
        fleet.observers.append(self._follow_fleet)

    def close(self) -> None:
        self._watchers.close()
        for task in filter(None, (*self._rounds.values(), self._first_round)):
            task.cancel()

    def faults(self) -> Iterator[str]:
        """Yields a sentence for each way in which servers differ with none known to be newer."""
        for model in self.models.values():
            yield from filter(None, (model.weights_fault(), model.adapters_fault()))

    def on_reading(self, engine: Engine, reading: Scrape) -> None:
        """Takes in a scrape, which shows a restart that was over between two health checks."""
        if server := self.servers.get(engine):
            server.has_sleep_gauge = reading.is_asleep is not None
            server.on_start_time(reading.started)

    async def prepare(self, engine: Engine, listing: Listing) -> bool:
        """Judges a server before its list counts. Returns whether it must be listed again."""
        server = self.servers[engine]
        was_away = any(rank.state in AWAY for rank in server.ranks)
        if was_away or not server.has_been_read or server.model.names != listing.bases:
            await self._admit(server, listing, was_away=True)
        return await self.adapters.check(server, listing)

    async def refresh(self, engine: Engine) -> None:
        """Reads a server now, since somebody may have restarted or updated it a moment ago."""
        server = self.servers.get(engine)
        if server and not server.is_away and (listing := engine.listing):
            await self._admit(server, listing, was_away=False)
            await self.adapters.check(server, engine.listing or listing)

    def _follow_fleet(self) -> None:
        """Gives each model its servers, in the fleet's order, and watches those that were read."""
        before = self.servers
        self.servers = {
            ranks[0]: before.get(ranks[0]) or Server(self.fleet, ranks)
            for ranks in self.fleet.servers.values()
        }
        for server in before.values():
            server.model.servers = []
        for server in self.servers.values():
            server.model.servers.append(server)
        self._watchers.run_for(server for server in self.servers.values() if server.has_been_read)

    def _assign_model(self, server: Server, names: ModelNames) -> None:
        if names not in self.models:
            self.models[names] = ServedModel(self.fleet, names)
        if server.model is not self.models[names]:
            server.model.servers.remove(server)
            server.model = self.models[names]
            server.weights = HeldWeights()
            server.adapters = HeldAdapters()
            self._follow_fleet()

    async def _admit(self, server: Server, listing: Listing, *, was_away: bool) -> None:
        """Finds out all that a server holds, and judges it, before it is given any request."""
        is_first = not server.has_been_read
        self._assign_model(server, listing.bases)
        may_be_vllm = listing.kind == "vllm" or listing.needs_clients_key
        server.routes = {"/weight_info", "/is_paused"} if may_be_vllm else set()
        server.has_sleep_gauge = False
        self.adapters.on_return(server, listing)
        server.pause.waits_for_peers = True
        server.update_frozen()

        model = server.model
        has_adapters = listing.paths or model.adapters.revision
        is_resting = server.engine.is_asleep or server.engine.is_frozen
        if model.is_updated or model.open_update or has_adapters or is_resting:
            await self._caller.check_for_restart(server, was_away=was_away and not is_first)
        elif was_away:
            server.on_restart()  # A restart would lose nothing, so it is not worth a question.
        await asyncio.gather(self._read_version(server), self._read_pause(server))
        server.has_been_read = True
        if is_first and (server.routes or listing.paths):
            # Servers that appear together are judged together, since any one may be the newest.
            if not self._first_round or self._first_round.done():
                self._first_round = supervise("first readings", self._wait_for_first_readings)
            await asyncio.shield(self._first_round)
        await self._judge(server)
        self._follow_fleet()

    async def _wait_for_first_readings(self) -> None:
        def is_awaited(server: Server) -> bool:
            state = server.engine.state
            is_unchecked = state is State.STARTING and not server.engine.trouble
            return not server.has_been_read and (is_unchecked or state is State.LISTING)

        with suppress(TimeoutError):
            async with asyncio.timeout(_PEERS_TIMEOUT):
                while any(map(is_awaited, self.servers.values())):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_INTERVAL)

    async def _watch(self, server: Server) -> None:
        """Reads apart from the health checks, since vLLM answers these only between its steps."""
        interval = _READ_EVERY * self.fleet.time_unit
        await asyncio.sleep(random.uniform(0, interval))  # This spreads a large fleet's readings.
        while True:
            if not server.is_away:
                await self._read_pause(server)
                await self._read_version(server)
                await self._judge(server)
                if correction(server) and not server.model.open_update:
                    await self._caller.check_for_restart(server)
                    await self.weights.correct(server)
            await asyncio.sleep(interval)

    async def _judge(self, server: Server) -> None:
        """Judges a server by its reading, and its peers too if that reading changed the newest."""
        model = server.model
        if model.needs_judging:
            # Its peers have probably taken the same update, and were read too early to show it.
            # If they were judged by those readings, this one server would get all the traffic.
            if model not in self._rounds:
                self._rounds[model] = supervise("weight versions", lambda: self._read_all(model))
            await asyncio.shield(self._rounds[model])
        server.judge()

    async def _read_all(self, model: ServedModel) -> None:
        servers = [server for server in model.present_servers if server.has_been_read]
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PEERS_TIMEOUT):
                    await asyncio.gather(*map(self._read_version, servers))
        finally:
            self._rounds.pop(model, None)
        model.judge()

    async def _read_version(self, server: Server) -> None:
        with suppress(_NoReading):
            asked = time.monotonic()
            version = await self._ask(server, "/weight_info", "weight_version", str)
            is_back_at_default = server.on_version(version, asked)
            if is_back_at_default:
                server.judge()
                await self._caller.check_for_restart(server)

    async def _read_pause(self, server: Server) -> None:
        """Follows a pause or a sleep that did not come through this router."""
        engine = server.engine
        pause = server.pause
        with suppress(_NoReading):
            asked = time.monotonic()
            is_paused = await self._ask(server, "/is_paused", "is_paused", bool)
            pause.has_route = is_paused is not None
            if not pause.open_calls and asked >= pause.known_at:
                pause.known_at = asked
                if is_paused is False:
                    pause.is_called = False
                # vLLM also pauses its scheduler in order to sleep, which the status tells apart.
                pause.is_stated = bool(is_paused) and not engine.is_asleep
            server.update_frozen()

            # With no gauge, only this route shows that a call to another router has woken it.
            if engine.is_asleep and is_paused is False and not server.has_sleep_gauge:
                server.routes.add("/is_sleeping")
                is_asleep = await self._ask(server, "/is_sleeping", "is_sleeping", bool)
                if asked > engine.sleep_called_at:
                    with self.fleet.one_change():
                        for rank in server.ranks:
                            self.fleet.set_asleep(rank, is_asleep)

    async def _ask(self, server: Server, route: str, name: str, kind: type) -> Any:
        """Returns that field of the server's reply, or None if it has no such route."""
        if route not in server.routes:
            return None
        result = await self._caller.read(server, route)
        if result.is_unreachable and server.model.is_updated:
            # It may be restarting, and could be back before a slow health check notices. Once it
            # is down, it is read again before it gets a request.
            with self.fleet.one_change():
                for rank in server.ranks:
                    self.fleet.mark_down(rank, str(result.error))
        if result.error and result.status not in _NO_ROUTE:
            raise _NoReading
        if result.error or not isinstance(result.field(name), kind):
            server.routes.discard(route)
            return None
        return result.field(name)
