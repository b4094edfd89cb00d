"""Follows a background response, which an engine goes on computing after it has replied."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec
from multidict import CIMultiDict

from ..fleet.engine import Engine
from ..http.headers import for_question
from ..http.usage import Usage, read_usage
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Pool

_PATIENCE = 10
_UNFINISHED = ("queued", "in_progress")


class _Response(msgspec.Struct):
    """All that is read of a stored response, beside its usage."""

    status: str


class BackgroundResponses:
    """Asks an engine about each such response, until it has ended or `timeout` has passed."""

    def __init__(self, pool: Pool, interval: float, timeout: float) -> None:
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
                    usage = await self._until_ended(engine, response_id, for_question(headers))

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
                status, body = await fetch(self._pool, engine, path, _PATIENCE, headers)
                if status == 404:
                    return None
                if msgspec.json.decode(body, type=_Response).status not in _UNFINISHED:
                    return read_usage(body)
