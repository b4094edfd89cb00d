"""Asks each vLLM server what it holds, before it is admitted and for as long as it serves.

Every router does this, with an admin key or without. So a spare keeps traffic from the same
servers as the router that a trainer uses.
"""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from ..dialects.metrics import Scrape
from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet
from ..fleet.listing import Listing, Model
from ..fleet.supervisor import Supervisor, supervise
from .adapters import Adapters
from .broadcast import ABSENT, READING_TIMEOUT, Caller
from .pauses import Pauses
from .restarts import Restarts
from .updates import Updates
from .weights import Weights

_READ_EVERY = 2  # This is in the fleet's time units.
_WAIT_FOR_PEERS = 2  # This is in seconds.
_LOOK_EVERY = 0.01
_NO_ROUTE = (401, 403, 404, 405, 501)


class _NoReading(Exception):
    """The server failed to answer, which says nothing of what it holds."""


@dataclass
class _Server:
    """How one server is read."""

    model: Model
    # Only vLLM has these routes, and only in its development mode. A server that lacks one is
    # not asked again until it has been away.
    routes: set[str]
    has_sleep_gauge: bool = False


class Inventory:
    """Owns the readings, and the parts that act on them."""

    def __init__(
        self, fleet: Fleet, caller: Caller, may_change_engines: Callable[[], bool]
    ) -> None:
        self.restarts = Restarts(caller)
        self.weights = Weights(fleet, caller, self.restarts)
        self.updates = Updates(caller, self.weights, self.restarts)
        self.adapters = Adapters(fleet, caller, self.restarts, may_change_engines)
        self.pauses = Pauses(fleet, caller, self.restarts)
        self._fleet = fleet
        self._reader = replace(caller, timeout=READING_TIMEOUT)
        self._servers = WeakKeyDictionary[Engine, _Server]()
        self._rounds: dict[Model, asyncio.Task[None]] = {}
        self._first_round: asyncio.Task[None] | None = None
        self._watchers = Supervisor(self._watch)
        fleet.observers.append(self._follow)

    def close(self) -> None:
        self._watchers.close()
        for task in filter(None, (*self._rounds.values(), self._first_round)):
            task.cancel()

    def faults(self) -> Iterator[str]:
        """Yields a sentence for each way in which servers differ with none known to be newer."""
        yield from self.weights.faults()
        yield from self.adapters.faults()

    def on_reading(self, engine: Engine, reading: Scrape) -> None:
        """Takes in a scrape, which shows a restart that was over between two probes."""
        if known := self._servers.get(engine):
            known.has_sleep_gauge = reading.is_asleep is not None
            self.restarts.on_start_time(engine, reading.started)

    async def prepare(self, server: Engine, listing: Listing) -> bool:
        """Hears each list before it counts. Returns whether the server must be listed again."""
        known = self._servers.get(server)
        is_away = any(rank.state in ABSENT for rank in self._fleet.ranks_of(server))
        if is_away or not known or known.model != listing.bases:
            await self._admit(server, listing)
        return await self.adapters.check(server, listing)

    async def refresh(self, server: Engine) -> None:
        """Reads it now, since the operator may have restarted it a moment ago."""
        if server.state not in ABSENT and server.listing:
            await self._admit(server, server.listing, was_away=False)
            await self.adapters.check(server, server.listing)

    async def _admit(self, server: Engine, listing: Listing, *, was_away: bool = True) -> None:
        model = listing.bases
        is_updated = self.weights.is_updated(model)
        may_be_vllm = listing.kind == "vllm" or listing.needs_clients_key
        routes = {"/weight_info", "/is_paused"} if may_be_vllm else set()
        is_first = server not in self._servers
        self.weights.on_return(server, model)
        self.adapters.on_return(server, listing)
        self.pauses.on_return(server, model)
        known = _Server(model, routes)
        has_adapters = listing.paths or self.adapters.has_history(model)
        is_changing = self.updates.is_open(model) or server.is_asleep or server.is_frozen
        if is_updated or has_adapters or is_changing:
            await self.restarts.check(server, was_away=was_away and not is_first)
        elif was_away:
            self.restarts.assume(server)  # Nothing depends on it, so it is not worth a question.
        await asyncio.gather(self._read_version(server, known), self._read_pause(server, known))
        self._servers[server] = known
        if is_first and (known.routes or listing.paths):
            await self._wait_for_first_readings()
        await self._settle(server)
        self._follow()

    async def _wait_for_first_readings(self) -> None:
        """Servers that appear together are judged together, since any one may be the newest."""

        def is_awaited(server: Engine) -> bool:
            is_first_probe = server.state is State.STARTING and not server.trouble
            return server not in self._servers and (is_first_probe or server.state is State.LISTING)

        async def wait() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_FOR_PEERS):
                    while any(is_awaited(ranks[0]) for ranks in self._fleet.servers.values()):  # noqa: ASYNC110
                        await asyncio.sleep(_LOOK_EVERY)

        if not self._first_round or self._first_round.done():
            self._first_round = supervise("first readings", wait)
        await asyncio.shield(self._first_round)

    def _follow(self) -> None:
        servers = (ranks[0] for ranks in self._fleet.servers.values())
        self._watchers.run_for(server for server in servers if server in self._servers)

    async def _watch(self, server: Engine) -> None:
        """Reads apart from the health checks, since vLLM answers these only between its steps."""
        interval = _READ_EVERY * self._fleet.time_unit
        await asyncio.sleep(random.uniform(0, interval))  # This spreads a large fleet's readings.
        while True:
            if server.state not in ABSENT:
                known = self._servers[server]
                await self._read_pause(server, known)
                await self._read_version(server, known)
                await self._settle(server)
                if self.weights.correction(server) and not self.updates.is_open(known.model):
                    await self.restarts.check(server)
                    await self.weights.restate(server)
            await asyncio.sleep(interval)

    async def _settle(self, server: Engine) -> None:
        """Acts on a server's reading, and on what that means for its peers."""
        model = self._servers[server].model
        if self.weights.has_news(model):
            # Its peers have probably taken the same update, and were read too early to show it.
            # If they were judged by those readings, this one server would get all the traffic.
            if model not in self._rounds:
                self._rounds[model] = supervise("weight versions", lambda: self._read_all(model))
            await asyncio.shield(self._rounds[model])
        self.weights.judge_server(server)

    async def _read_all(self, model: Model) -> None:
        peers = [
            self._read_version(server, known)
            for server, known in self._servers.items()
            if known.model == model and server.state not in (*ABSENT, State.LEAVING)
        ]
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_FOR_PEERS):
                    await asyncio.gather(*peers)
        finally:
            self._rounds.pop(model, None)
        self.weights.judge(model)

    async def _read_version(self, server: Engine, known: _Server) -> None:
        asked = time.monotonic()
        try:
            version = await self._ask(server, known, "/weight_info", "weight_version", str)
        except _NoReading:
            return
        if self.weights.on_statement(server, version, asked):
            self.weights.judge_server(server)
            await self.restarts.check(server)

    async def _read_pause(self, server: Engine, known: _Server) -> None:
        with suppress(_NoReading):
            asked = time.monotonic()
            is_paused = await self._ask(server, known, "/is_paused", "is_paused", bool)
            self.pauses.on_statement(server, is_paused, asked)
            # With no gauge, only this shows that a call to another router has woken it.
            if server.is_asleep and is_paused is False and not known.has_sleep_gauge:
                known.routes.add("/is_sleeping")
                is_asleep = await self._ask(server, known, "/is_sleeping", "is_sleeping", bool)
                self.pauses.on_sleep_statement(server, is_asleep, asked)

    async def _ask(self, server: Engine, known: _Server, route: str, name: str, kind: type) -> Any:
        """Returns that field of its reply, or None if it has no such route."""
        if route not in known.routes:
            return None
        result = await self._reader.call(server, "GET", route)
        if result.is_unreachable and self.weights.is_updated(known.model):
            # It may be restarting, and could be back before a slow health check notices. Once it
            # is down, it is read again before it gets a request.
            with self._fleet.one_change():
                for rank in self._fleet.ranks_of(server):
                    self._fleet.mark_down(rank, str(result.error))
        if result.error and result.status not in _NO_ROUTE:
            raise _NoReading
        value = result.body.get(name) if isinstance(result.body, dict) else None
        if result.error or not isinstance(value, kind):
            known.routes.discard(route)
            return None
        return value
