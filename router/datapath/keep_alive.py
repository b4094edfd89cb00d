"""Keeps a stream that has no answer yet from being cut by a proxy, as most are after a minute."""

import asyncio
from contextlib import suppress

from aiohttp import web
from multidict import CIMultiDict

from ..http.errors import Refusal
from ..http.headers import NO_BUFFERING, REQUEST_ID
from ..http.sse import EventSplitter
from .exchange import Exchange
from .relay import start_stream

# The first comment costs the reply its status and its engine's name, so it comes late.
_FIRST_AFTER, _THEN_EVERY = 25, 15
_COMMENT = b": waiting\n\n"


class KeepAlive:
    """Until `stop`, it writes comments, which clients skip. The request can still move."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._loop = asyncio.get_running_loop()
        self._pending: asyncio.TimerHandle | asyncio.Task[None]
        self._pending = self._loop.call_later(_FIRST_AFTER, self._begin)

    def stop(self) -> None:
        self._pending.cancel()

    def _begin(self) -> None:
        self._pending = self._loop.create_task(self._keep_commenting())

    async def _keep_commenting(self) -> None:
        exchange = self._exchange
        headers = CIMultiDict({"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        headers.extend({REQUEST_ID: exchange.id, **NO_BUFFERING, **(exchange.permissions or {})})
        with suppress(ConnectionError):  # the request's own task hears of that too
            if exchange.opened is None:  # or else an earlier wait has opened it
                exchange.opened = await start_stream(exchange.request, 200, headers)
            while True:
                await exchange.opened.write(_COMMENT)
                await asyncio.sleep(_THEN_EVERY)


async def end_with(refusal: Refusal, exchange: Exchange, opened: web.StreamResponse) -> None:
    """It is too late for a status. With no last chunk, even a client that reads no events fails."""
    with suppress(ConnectionError):
        await opened.write(EventSplitter().error_event(refusal))
    if transport := exchange.request.transport:
        transport.close()
