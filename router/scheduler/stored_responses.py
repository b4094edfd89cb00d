"""Keeps track of the responses that engines store, for the Responses API.

Only the engine that made a response has it, and every other answers 404. An engine also goes on
computing a background response after it has replied, so that still counts as its load.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec
from multidict import CIMultiDict

from ..dialects.usage import Usage, read_usage
from ..fleet.engine import Engine, State
from ..http.headers import for_lookup
from ..http.routes import RESPONSE_ID
from ..media.digest import digest_text
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import ConnectionPool

_OWNERS_KEPT = 65_536
_LOOKUP_TIMEOUT = 10
_UNFINISHED = ("queued", "in_progress")


class _Response(msgspec.Struct):
    """All that is read of a stored response, beside its usage."""

    status: str


class StoredResponses:
    """Remembers the latest responses' engines, and asks the fleet about any other.

    It polls a background response every `interval` seconds, for `timeout` seconds at most.
    """

    def __init__(self, connections: ConnectionPool, interval: float, timeout: float) -> None:
        self._connections = connections
        self._interval = interval
        self._timeout = timeout
        self._owners: OrderedDict[int, str] = OrderedDict()
        self._followers: set[asyncio.Task[Usage | None]] = set()

    async def aclose(self) -> None:
        for task in self._followers:
            task.cancel()
        await asyncio.gather(*self._followers, return_exceptions=True)

    def learn_owner(self, response_id: str, engine: Engine) -> None:
        self._owners[digest_text("response", response_id)] = engine.name
        if len(self._owners) > _OWNERS_KEPT:
            self._owners.popitem(last=False)

    async def find_owner(
        self, response_id: str, engines: Sequence[Engine], headers: CIMultiDict[str]
    ) -> str | None:
        """Returns the owner's name, or None if every engine that is up denies having it."""
        if name := self._owners.get(digest_text("response", response_id)):
            return name
        if not RESPONSE_ID.fullmatch(response_id):  # It is about to become part of a path.
            return None

        async def ask(engine: Engine) -> tuple[Engine, int | None]:
            with suppress(Unreachable, Died, TimeoutError):
                return engine, (await self._look_up(engine, response_id, headers))[0]
            return engine, None

        lookups = [asyncio.create_task(ask(each)) for each in engines if each.state is State.UP]
        undecided = None  # An engine that gave no clear answer may be the owner.
        try:
            for lookup in asyncio.as_completed(lookups):
                engine, status = await lookup
                if status == 200:
                    self.learn_owner(response_id, engine)
                    return engine.name
                if status != 404:
                    undecided = engine.name
        finally:
            for each in lookups:
                each.cancel()
        return undecided

    def follow(
        self,
        engine: Engine,
        response_id: str,
        headers: CIMultiDict[str],
        on_end: Callable[[Usage | None], None],
    ) -> None:
        """Calls `on_end` exactly once, when the response is over, with its usage if it has any."""
        task = asyncio.create_task(self._until_ended(engine, response_id, headers))
        self._followers.add(task)
        task.add_done_callback(self._followers.discard)
        task.add_done_callback(
            lambda _: on_end(None if task.cancelled() or task.exception() else task.result())
        )

    async def _until_ended(
        self, engine: Engine, response_id: str, headers: CIMultiDict[str]
    ) -> Usage | None:
        with suppress(TimeoutError, Unreachable):  # If the engine has gone, its work went with it.
            async with asyncio.timeout(self._timeout):
                while True:
                    await asyncio.sleep(self._interval)
                    with suppress(Died, TimeoutError, msgspec.DecodeError):
                        status, body = await self._look_up(engine, response_id, headers)
                        if status == 404:
                            return None
                        if msgspec.json.decode(body, type=_Response).status not in _UNFINISHED:
                            return read_usage(body)
        return None

    async def _look_up(
        self, engine: Engine, response_id: str, headers: CIMultiDict[str]
    ) -> tuple[int, bytes]:
        path = f"/v1/responses/{response_id}"
        return await fetch(self._connections, engine, path, _LOOKUP_TIMEOUT, for_lookup(headers))
