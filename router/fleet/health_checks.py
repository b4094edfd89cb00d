"""Asks each server, again and again, whether it is up and which models it serves.

A server is always given as the list of its ranks. The first rank is asked on behalf of all.
"""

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
from .fleet import HEALTH_CHECK_TIMED_OUT, Fleet
from .listing import Listing, Listings
from .supervisor import Supervisor, supervise

# All times are in seconds.
_TIMEOUT = 20  # A busy engine may be slow to answer.
_STAGGER = 0.002  # Servers start this far apart, or a large fleet's replies would come at once.
_RELIST_DELAY = 0.25  # A flood of unknown names within this time shares one round of questions.
_RELIST_TIMEOUT = 2
_WANTS_A_KEY = (401, 403)
_NO_SUCH_ROUTE = (404, 405, 501)


class _WrongKeyError(Exception):
    """The engine would refuse every request, for lack of the right key."""


class HealthChecker:
    """Checks each server in a task of its own, and marks it up or down in the fleet.

    `last_sign_of_life` tells when an engine last replied or made progress. A server that has done
    so since a check was sent is only busy, and stays up even if the check times out.
    """

    def __init__(
        self,
        fleet: Fleet,
        pool: ConnectionPool,
        settings: RouterSettings,
        lister: "ModelLister",
        last_sign_of_life: Callable[[Engine], float],
    ) -> None:
        self._fleet = fleet
        self._pool = pool
        self._path = settings.health_path
        self._interval = settings.health_interval
        self._lister = lister
        self._last_sign_of_life = last_sign_of_life
        self._next_start = 0.0
        self._watchers = Supervisor(self._watch)
        fleet.observers.append(lambda: self._watchers.run_for(map(tuple, fleet.servers.values())))

    def close(self) -> None:
        self._watchers.close()

    async def _watch(self, ranks: Sequence[Engine]) -> None:
        now = time.monotonic()
        start = max(now, self._next_start)
        self._next_start = start + _STAGGER
        await asyncio.sleep(start - now)
        while True:
            if cause := await self._check(ranks):
                await self._fleet.change_soon(ranks, partial(self._fleet.mark_down, cause=cause))
            await asyncio.sleep(self._interval)

    async def _check(self, ranks: Sequence[Engine]) -> str | None:
        """Returns why the server is down, or None if it is up."""
        asked = time.monotonic()
        try:
            status = await self._ask_health(ranks, asked)
            if status == 200:
                await self._fleet.change_soon(ranks, self._fleet.mark_alive)
                await self._lister.list_or_assume(ranks)
            elif status in (*_WANTS_A_KEY, *_NO_SUCH_ROUTE):
                # The server has no health route that the router may use, so its list stands in.
                status = await self._lister.list_models(ranks)
        except TimeoutError:
            is_only_busy = any(self._last_sign_of_life(each) > asked for each in ranks)
            return None if is_only_busy else HEALTH_CHECK_TIMED_OUT
        except (Unreachable, Died, _WrongKeyError) as error:
            return str(error)
        return None if status in (200, 429) else f"its health check answered {status}"

    async def _ask_health(self, ranks: Sequence[Engine], now: float) -> int:
        for engine in ranks:
            engine.check_sent_at = now
        try:
            status, _ = await fetch(self._pool, ranks[0], self._path, _TIMEOUT)
        finally:
            for engine in ranks:
                engine.check_sent_at = inf
        return status


class ModelLister:
    """Reads servers' lists of models, and records them in the fleet.

    A server's first list brings it up, so `prepare` is called with each list before it is recorded.
    If `prepare` returns True, it has changed the server, which is then listed again.
    """

    def __init__(
        self,
        fleet: Fleet,
        pool: ConnectionPool,
        keeps_clients_keys: Callable[[], bool],
        prepare: Callable[[Engine, Listing], Awaitable[bool]],
    ) -> None:
        self._fleet = fleet
        self._pool = pool
        self._keeps_clients_keys = keeps_clients_keys
        self._prepare = prepare
        self._listings = Listings()
        self._relisting: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self._relisting:
            self._relisting.cancel()

    async def relist(self) -> None:
        """Asks every server again, since an adapter may have been loaded a moment ago."""
        self._relisting = self._relisting or supervise("relist", self._relist_all)
        await asyncio.shield(self._relisting)

    async def list_or_assume(self, ranks: Sequence[Engine]) -> None:
        """Lists a healthy server. If that fails, the server keeps the list that it had."""
        status = None
        with suppress(TimeoutError, Died):
            status = await self.list_models(ranks)
        if status != 200:
            # A server with no such route gets an empty list, and so may serve any model.
            listing = Listing() if status in _NO_SUCH_ROUTE else ranks[0].listing
            if listing:
                await self._prepare(ranks[0], listing)
            await self._record(ranks, listing)

    async def list_models(
        self, ranks: Sequence[Engine], timeout: float = _TIMEOUT, *, may_prepare: bool = True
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
            return await self.list_models(ranks, timeout, may_prepare=False)
        await self._record(ranks, listing)
        return 200

    async def _relist_all(self) -> None:
        await asyncio.sleep(_RELIST_DELAY)
        self._relisting = None
        servers = [ranks for ranks in self._fleet.servers.values() if ranks[0].is_reachable]
        lists = (self.list_models(ranks, _RELIST_TIMEOUT, may_prepare=False) for ranks in servers)
        await asyncio.gather(*lists, return_exceptions=True)

    async def _record(self, ranks: Sequence[Engine], listing: Listing | None) -> None:
        await self._fleet.change_soon(ranks, partial(self._fleet.mark_listed, listing=listing))
