"""Keeps traffic from a server that lacks its model's latest weight update."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from ..fleet.engine import Engine
from ..fleet.exposition import Exposition
from ..fleet.fleet import Fleet
from ..fleet.listing import Listing
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Pool
from .broadcast import ABSENT, Result

Model = frozenset[str]  # all of its names

_LACK = "weights"
_PATIENCE = 10
_RESTARTED = "it may have restarted since the last weight update, and waits for the next"
_MISSED = "it missed the last weight update, and waits for the next"


class Weights:
    """Knows only of the updates that went through this router."""

    def __init__(self, fleet: Fleet, pool: Pool) -> None:
        self._fleet, self._pool = fleet, pool
        self._updated: set[Model] = set()
        # Those that have the latest weights, each with when its process began, if it tells.
        self._holders = WeakKeyDictionary[Engine, bytes | None]()
        self._in_step: dict[Model, set[Engine]] = {}  # with an update that comes in parts

    def on_start(self, model: Model, results: Sequence[Result]) -> None:
        if began := {each.server for each in results if not each.error}:
            self._in_step[model] = began

    async def on_part(self, model: Model, results: Sequence[Result], *, is_last: bool) -> None:
        """A part that no `on_start` went before is a whole update."""
        if not (took_it := {each.server for each in results if not each.error}):
            return
        in_step = self._in_step.get(model, took_it)
        in_step &= took_it
        self._updated.add(model)
        for server in self._servers_of(model) - in_step:
            self._disown(server, _MISSED)
        if is_last or model not in self._in_step:
            self._in_step.pop(model, None)
            await asyncio.gather(*map(self.vouch_for, in_step))

    async def vouch_for(self, server: Engine) -> None:
        """Takes its weights to be the latest, until it restarts."""
        self._holders[server] = await self._started(server)
        self._fleet.set_lack(server, _LACK, None)

    def on_restart(self, server: Engine, started: bytes | None = None) -> None:
        if server in self._holders and (not started or started != self._holders[server]):
            self._disown(server, _RESTARTED)

    async def check(self, server: Engine, listing: Listing) -> None:
        """Before a server that was away takes requests. It may only have been out of reach."""
        if server.state not in ABSENT:
            return
        if listing.bases not in self._updated:
            self._fleet.set_lack(server, _LACK, None)
        elif server in self._holders:
            self.on_restart(server, await self._started(server))
        elif _LACK not in server.lacks:
            self._disown(server, _MISSED)

    def holds_update(self, model_names: Collection[str]) -> bool:
        """Whether any of these models has trained weights, which a restart would lose."""
        return any(not model.isdisjoint(model_names) for model in self._updated)

    def forget(self) -> None:
        """The operator has chosen other weights, which the engines load as they start."""
        self._updated.clear()
        self._holders.clear()
        for server, *_ in self._fleet.servers.values():
            self._fleet.set_lack(server, _LACK, None)

    def _disown(self, server: Engine, cause: str) -> None:
        self._holders.pop(server, None)
        self._fleet.set_lack(server, _LACK, cause)

    def _servers_of(self, model: Model) -> set[Engine]:
        servers = (ranks[0] for ranks in self._fleet.servers.values())
        return {each for each in servers if each.listing and each.listing.bases == model}

    async def _started(self, server: Engine) -> bytes | None:
        with suppress(Unreachable, Died, TimeoutError):
            _, metrics = await fetch(self._pool, server, "/metrics", _PATIENCE)
            return Exposition(metrics).reading().started
        return None
