"""Follows a background response, which an engine goes on computing after it has replied."""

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

# Part: Which engine holds a stored response. Every other engine answers 404 for it.
_CAPACITY = 65_536
_TIMEOUT = 10


class ResponseOwners:
    """Remembers the latest responses' engines, and asks the fleet about any other."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._names: OrderedDict[int, str] = OrderedDict()

    def learn(self, response_id: str, engine: Engine) -> None:
        self._names[digest_text("response", response_id)] = engine.name
        if len(self._names) > _CAPACITY:
            self._names.popitem(last=False)

    async def find(
        self, response_id: str, engines: Sequence[Engine], headers: CIMultiDict[str]
    ) -> str | None:
        """The owner's name, or None if every engine that is up denies having the response."""
        if name := self._names.get(digest_text("response", response_id)):
            return name
        if not RESPONSE_ID.fullmatch(response_id):  # it is about to become part of a path
            return None
        questions = [
            asyncio.create_task(self._ask(engine, response_id, for_lookup(headers)))
            for engine in engines
            if engine.state is State.UP
        ]
        undecided = None
        try:
            for answer in asyncio.as_completed(questions):
                engine, status = await answer
                if status == 200:
                    self.learn(response_id, engine)
                    return engine.name
                if status != 404:
                    undecided = engine.name
        finally:
            for question in questions:
                question.cancel()
        return undecided

    async def _ask(
        self, engine: Engine, response_id: str, headers: CIMultiDict[str]
    ) -> tuple[Engine, int | None]:
        path = f"/v1/responses/{response_id}"
        try:
            status, _ = await fetch(self._pool, engine, path, _TIMEOUT, headers)
        except (Unreachable, Died, TimeoutError):
            return engine, None
        return engine, status


_UNFINISHED = ("queued", "in_progress")


class _Response(msgspec.Struct):
    """All that is read of a stored response, beside its usage."""

    status: str


class BackgroundResponses:
    """Asks an engine about each such response, until it has ended or `timeout` has passed."""

    def __init__(self, pool: ConnectionPool, interval: float, timeout: float) -> None:
        self._pool = pool
        self._interval = interval
        self._timeout = timeout
        self._tasks: set[asyncio.Task[None]] = set()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def follow(
        self,
        engine: Engine,
        response_id: str,
        headers: CIMultiDict[str],
        on_end: Callable[[Usage | None], None],
    ) -> None:
        """Calls `on_end` exactly once, with the usage if the engine gave any."""
        usage = None

        async def watch() -> None:
            nonlocal usage
            with suppress(TimeoutError, Unreachable):  # the second: its work died with it
                async with asyncio.timeout(self._timeout):
                    usage = await self._until_ended(engine, response_id, for_lookup(headers))

        self._tasks.add(task := asyncio.create_task(watch()))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: on_end(usage))

    async def _until_ended(
        self, engine: Engine, response_id: str, headers: CIMultiDict[str]
    ) -> Usage | None:
        while True:
            await asyncio.sleep(self._interval)
            with suppress(Died, TimeoutError, msgspec.DecodeError):
                path = f"/v1/responses/{response_id}"
                status, body = await fetch(self._pool, engine, path, _TIMEOUT, headers)
                if status == 404:
                    return None
                if msgspec.json.decode(body, type=_Response).status not in _UNFINISHED:
                    return read_usage(body)
