"""Keeps the fleet's idea of each server's health and models fresh."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf

from ..config.settings import RouterSettings
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import ConnectionPool
from .engine import Engine
from .fleet import PROBE_TIMED_OUT, Fleet
from .listing import Listing, Listings
from .supervisor import Supervisor, supervise

_TIMEOUT = 20  # a busy engine may be slow to answer
_STAGGER = 0.002  # between servers, or a large fleet's replies would all come at once
_RELIST_AFTER, _RELIST_WITHIN = 0.25, 2
_WANTS_A_KEY, _NO_SUCH_ROUTE = (401, 403), (404, 405, 501)


class _WrongKeyError(Exception):
    """The engine would refuse every request, for lack of the right key."""


class Prober:
    """Probes each server in a task of its own, and tells the fleet what it finds."""

    def __init__(
        self,
        fleet: Fleet,
        pool: ConnectionPool,
        settings: RouterSettings,
        keeps_clients_keys: Callable[[], bool],
        last_sign_of_life: Callable[[Engine], float],
        prepare: Callable[[Engine, Listing], Awaitable[bool]],
    ) -> None:
        """`prepare` gets a server's first rank and its list, before that list counts.

        It returns True if it changed the server, which is then listed again.
        """
        self._prepare = prepare
        self._fleet = fleet
        self._pool = pool
        self._path = settings.health_path
        self._interval = settings.health_interval
        self._keeps_clients_keys = keeps_clients_keys
        self._last_sign_of_life = last_sign_of_life
        self._listings, self._next_start = Listings(), 0.0
        self._changes: list[Callable[[], None]] = []
        self._relisting: asyncio.Task[None] | None = None
        self._watchers = Supervisor(self._watch)
        fleet.observers.append(lambda: self._watchers.run_for(map(tuple, fleet.servers.values())))

    def close(self) -> None:
        self._watchers.close()
        if self._relisting:
            self._relisting.cancel()

    async def relist(self) -> None:
        """Asks every server again, since an adapter may have been loaded a moment ago."""
        self._relisting = self._relisting or supervise("relist", self._relist_all)
        await asyncio.shield(self._relisting)

    async def _relist_all(self) -> None:
        await asyncio.sleep(_RELIST_AFTER)  # so that a flood of wrong names shares one round
        self._relisting = None
        servers = [ranks for ranks in self._fleet.servers.values() if ranks[0].is_reachable]
        questions = (self._list(ranks, _RELIST_WITHIN) for ranks in servers)
        await asyncio.gather(*questions, return_exceptions=True)

    async def _watch(self, ranks: Sequence[Engine]) -> None:
        now = time.monotonic()
        self._next_start = (start := max(now, self._next_start)) + _STAGGER
        await asyncio.sleep(start - now)
        while True:
            if cause := await self._probe(ranks):
                await self._change(ranks, partial(self._fleet.mark_down, cause=cause))
            await asyncio.sleep(self._interval)

    async def _probe(self, ranks: Sequence[Engine]) -> str | None:
        """Returns why the server is down, if it is."""
        asked = time.monotonic()
        try:
            status = await self._ask_health(ranks, asked)
            if status == 200:
                await self._list_healthy(ranks)
            elif status in (*_WANTS_A_KEY, *_NO_SUCH_ROUTE):  # then /v1/models stands in for it
                status = await self._list(ranks, _TIMEOUT, may_prepare=True)
        except TimeoutError:
            is_only_busy = any(self._last_sign_of_life(each) > asked for each in ranks)
            return None if is_only_busy else PROBE_TIMED_OUT
        except (Unreachable, Died, _WrongKeyError) as error:
            return str(error)
        return None if status in (200, 429) else f"its health check answered {status}"

    async def _ask_health(self, ranks: Sequence[Engine], now: float) -> int:
        for engine in ranks:
            engine.probed_at = now
        try:
            status, _ = await fetch(self._pool, ranks[0], self._path, _TIMEOUT)
        finally:
            for engine in ranks:
                engine.probed_at = inf
        return status

    async def _list_healthy(self, ranks: Sequence[Engine]) -> None:
        await self._change(ranks, self._fleet.mark_alive)
        status = None
        with suppress(TimeoutError, Died):
            status = await self._list(ranks, _TIMEOUT, may_prepare=True)
        if status != 200:
            listing = Listing() if status in _NO_SUCH_ROUTE else ranks[0].listing
            if listing:
                await self._prepare(ranks[0], listing)
            await self._record(ranks, listing)

    async def _list(
        self, ranks: Sequence[Engine], timeout: float, *, may_prepare: bool = False
    ) -> int:
        """Returns 200 if it learned what the server serves, or else the server's status."""
        status, body = await fetch(self._pool, ranks[0], "/v1/models", timeout)
        if status == 200:
            listing = self._listings.read(body)
        elif status not in _WANTS_A_KEY:
            return status
        elif "Authorization" in ranks[0].headers:
            raise _WrongKeyError("it refuses the router's key")
        elif self._keeps_clients_keys():
            raise _WrongKeyError("it wants a key; set --engine-api-key")
        else:
            listing = Listing(needs_clients_key=True)
        if may_prepare and await self._prepare(ranks[0], listing):
            return await self._list(ranks, timeout)
        await self._record(ranks, listing)
        return 200

    async def _record(self, ranks: Sequence[Engine], listing: Listing | None) -> None:
        await self._change(ranks, partial(self._fleet.mark_listed, listing=listing))

    async def _change(self, ranks: Sequence[Engine], change: Callable[[Engine], None]) -> None:
        """Each change of the fleet walks all of it, so those of one turn of the loop go as one."""
        if not self._changes:
            asyncio.get_running_loop().call_soon(self._apply_changes)
        self._changes += (partial(change, engine) for engine in ranks)
        await asyncio.sleep(0)

    def _apply_changes(self) -> None:
        changes, self._changes = self._changes, []
        with self._fleet.one_change():
            for change in changes:
                change()
