"""Keeps a stream that has no answer yet from being cut by a proxy, as most are after a minute."""

import asyncio
from contextlib import suppress

from aiohttp import web
from multidict import CIMultiDict

from ..http.errors import Refusal
from ..http.headers import NO_BUFFERING, REQUEST_ID
from ..http.sse import COMMENT, COMMENT_INTERVAL, EventSplitter
from .exchange import Exchange
from .relay import start_stream

# The first comment costs the reply its status and its engine's name, so it comes late.
_FIRST_AFTER = 25


class KeepAlive:
    """Writes comments, which clients skip, while its block lasts. The request can still move."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._pending: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        if self._exchange.is_event_stream:
            self._pending = asyncio.get_running_loop().call_later(_FIRST_AFTER, self._begin)

    def __exit__(self, *_: object) -> None:
        if self._pending:
            self._pending.cancel()

    def _begin(self) -> None:
        self._pending = asyncio.create_task(self._keep_commenting())

    async def _keep_commenting(self) -> None:
        exchange = self._exchange
        headers = CIMultiDict({"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        headers.extend({REQUEST_ID: exchange.id, **NO_BUFFERING, **(exchange.permissions or {})})
        with suppress(ConnectionError):  # the request's own task hears of that too
            exchange.opened = await start_stream(exchange.request, 200, headers)
            while True:
                await exchange.opened.write(COMMENT)
                await asyncio.sleep(COMMENT_INTERVAL)


async def end_with(refusal: Refusal, exchange: Exchange, opened: web.StreamResponse) -> None:
    """It is too late for a status. With no last chunk, even a client that reads no events fails."""
    with suppress(ConnectionError):
        await opened.write(EventSplitter().error_event(refusal))
    if transport := exchange.request.transport:
        transport.close()
