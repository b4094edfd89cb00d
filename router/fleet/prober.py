"""Keeps the fleet's idea of each server's health and models fresh."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf

from ..config.settings import RouterSettings
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Pool
from .dialects import OWNERS
from .engine import Engine, Listing
from .fleet import PROBE_TIMED_OUT, Fleet
from .supervisor import Supervisor, supervise

_PATIENCE = 20  # a busy engine may be slow to answer
_RELIST_AFTER, _RELIST_WITHIN = 0.25, 2
_WANTS_A_KEY, _NO_SUCH_ROUTE = (401, 403), (404, 405, 501)


class _WrongKeyError(Exception):
    """The engine would refuse every request, for lack of the right key."""


class Prober:
    """Probes each server in a task of its own, and tells the fleet what it finds."""

    def __init__(
        self,
        fleet: Fleet,
        pool: Pool,
        settings: RouterSettings,
        keeps_clients_keys: Callable[[], bool],
        last_work: Callable[[Engine], float],
    ) -> None:
        self._fleet = fleet
        self._pool = pool
        self._path = settings.health_path
        self._interval = settings.health_interval
        self._keeps_clients_keys = keeps_clients_keys
        self._last_work = last_work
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
        servers = [ranks for ranks in self._fleet.servers.values() if ranks[0].healthy]
        questions = (self._list(ranks, _RELIST_WITHIN) for ranks in servers)
        await asyncio.gather(*questions, return_exceptions=True)

    async def _watch(self, ranks: Sequence[Engine]) -> None:
        while True:
            if cause := await self._probe(ranks):
                with self._fleet.one_change():
                    for engine in ranks:
                        self._fleet.mark_down(engine, cause)
            await asyncio.sleep(self._interval)

    async def _probe(self, ranks: Sequence[Engine]) -> str | None:
        """Returns why the server is down, if it is."""
        asked, received = time.monotonic(), self._pool.bytes_received(ranks[0].endpoint)
        try:
            status = await self._ask_health(ranks, asked)
            if status == 200:
                await self._list_healthy(ranks)
            elif status in (*_WANTS_A_KEY, *_NO_SUCH_ROUTE):  # then /v1/models stands in for it
                status = await self._list(ranks, _PATIENCE)
        except TimeoutError:
            has_replied = self._pool.bytes_received(ranks[0].endpoint) > received
            is_only_busy = has_replied or any(self._last_work(each) > asked for each in ranks)
            return None if is_only_busy else PROBE_TIMED_OUT
        except (Unreachable, Died, _WrongKeyError) as error:
            return str(error)
        return None if status in (200, 429) else f"its health check answered {status}"

    async def _ask_health(self, ranks: Sequence[Engine], now: float) -> int:
        for engine in ranks:
            engine.probed_at = now
        try:
            status, _ = await fetch(self._pool, ranks[0], self._path, _PATIENCE)
        finally:
            for engine in ranks:
                engine.probed_at = inf
        return status

    async def _list_healthy(self, ranks: Sequence[Engine]) -> None:
        with self._fleet.one_change():
            for engine in ranks:
                self._fleet.mark_alive(engine)
        status = None
        with suppress(TimeoutError, Died):
            status = await self._list(ranks, _PATIENCE)
        if status != 200:
            self._record(ranks, Listing() if status in _NO_SUCH_ROUTE else ranks[0].listing)

    async def _list(self, ranks: Sequence[Engine], patience: float) -> int:
        """Returns 200 if it learned what the server serves, or else the server's status."""
        status, body = await fetch(self._pool, ranks[0], "/v1/models", patience)
        if status == 200:
            self._record(ranks, read_listing(body))
        elif status not in _WANTS_A_KEY:
            return status
        elif "Authorization" in ranks[0].headers:
            raise _WrongKeyError("it refuses the router's key")
        elif self._keeps_clients_keys():
            raise _WrongKeyError("it wants a key; set --engine-api-key")
        else:
            self._record(ranks, Listing(needs_clients_key=True))
        return 200

    def _record(self, ranks: Sequence[Engine], listing: Listing | None) -> None:
        with self._fleet.one_change():
            for engine in ranks:
                self._fleet.mark_listed(engine, listing)


def read_listing(body: bytes) -> Listing:
    try:
        cards = json.loads(body)["data"]
        by_name = {card["id"]: card for card in cards if isinstance(card["id"], str)}
        owner = next((str(card.get("owned_by")) for card in by_name.values()), "")
        return Listing(by_name, kind=OWNERS.get(owner))
    except (ValueError, TypeError, KeyError, RecursionError):
        return Listing()
