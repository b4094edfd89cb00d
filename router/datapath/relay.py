"""Passes an engine's reply on to the client, and keeps a stream alive while it is silent.

A reply that the engine cut short never looks complete to the client.
"""

import asyncio
import socket
import struct
from contextlib import suppress

from aiohttp import HttpVersion11, web
from multidict import CIMultiDict

from ..dialects.answers import as_refusal, failure_in
from ..dialects.usage import UsageReader
from ..http.errors import Refusal
from ..http.headers import NO_BUFFERING, REQUEST_ID
from ..http.sse import COMMENT, COMMENT_INTERVAL, EventSplitter
from ..messages import Relayed
from ..upstream.call import Call
from ..upstream.errors import BROKEN, Died, Symptom
from .exchange import Exchange
from .headers import describe, for_client

_WAS_CUT = Refusal(502, "stream_cut", "The engine stopped part-way through its answer.")
_WENT_SILENT = Refusal(504, "engine_timeout", "The engine went silent part-way through its answer.")
_MOST_UNSENT = 64 * 1024  # Past this, the engine is not read until the client has caught up.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # for SO_LINGER: on, for no time
# Opening a stream early costs its reply the status and the engine's name, so that comes late.
_OPEN_EARLY_AFTER = 25


async def relay(
    exchange: Exchange, call: Call, status: int, is_streamed: bool
) -> web.StreamResponse:
    """Sends the reply that stands for this status, and notes on the exchange how that went."""
    if exchange.opened is not None and not call.has_events:
        raise as_refusal(status, call.start)
    exchange.is_answered = True
    headers = for_client(call.headers)
    describe(headers, exchange)
    usage = UsageReader(is_stream=is_streamed)
    fault = None
    is_over = False
    try:
        response, fault = await _send(exchange.request, call, headers, usage, exchange.opened)
        exchange.status = fault.status if fault else status
        is_over = True
        return response
    finally:  # This also runs when the client hangs up.
        if fault or call.failure:
            exchange.symptom = Symptom.STALLS if fault is _WENT_SILENT else Symptom.CUTS
        is_whole = not exchange.symptom and (is_over or call.saw_last_event)
        exchange.status = status if is_whole else call.failure or exchange.status
        exchange.relayed = Relayed(
            usage.finish(), is_whole, call.events, usage.size, call.saw_last_event, call.headers_at
        )


async def _send(
    request: web.BaseRequest,
    call: Call,
    headers: CIMultiDict[str],
    usage: UsageReader,
    opened: web.StreamResponse | None,
) -> tuple[web.StreamResponse, Refusal | None]:
    """Returns the response, and what went wrong with it on the engine's side."""
    has_length = "content-length" in headers and opened is None
    if has_length and call.content.at_eof():
        usage.feed(call.start)
        return web.Response(status=call.status, headers=headers, body=call.start), None

    events = EventSplitter() if call.has_events and not has_length else None
    if not has_length:
        headers.update(NO_BUFFERING)
    response = await _start_stream(request, call.status, headers) if opened is None else opened
    ends_with_connection = not has_length and request.version < HttpVersion11
    if (transport := request.transport) is None:
        raise ConnectionResetError("the client has left")
    is_chunked = "transfer-encoding" in response.headers
    body = _BodyWriter(call, transport, events, usage, is_chunked=is_chunked)
    try:
        fault = await _copy(call, body, request)
    finally:
        body.close()
        # Many clients hang up as soon as they have read `[DONE]`.
        call.saw_last_event = bool(events and events.has_ended)

    if events and not fault:
        rest = events.finish(
            is_framed="transfer-encoding" in call.headers or "content-length" in call.headers
        )
        if rest is None:
            fault = _WAS_CUT
        elif rest:
            await response.write(rest)
    if fault and events:
        await response.write(events.error_event(fault))
    if fault and ends_with_connection and not events:
        _reset(transport)
    elif fault:
        transport.close()  # With no last chunk, even a client that reads no events sees a failure.
    return response, fault


async def _start_stream(
    request: web.BaseRequest, status: int, headers: CIMultiDict[str]
) -> web.StreamResponse:
    response = web.StreamResponse(status=status, headers=headers)
    if "content-length" not in headers and request.version < HttpVersion11:
        response.force_close()
    await response.prepare(request)
    return response


class _BodyWriter:
    """Writes a prepared response's body to the client's socket, and shows it to `usage`.

    `StreamResponse.write` is a coroutine, so it would take a task's turn for every token.
    """

    def __init__(
        self,
        call: Call,
        transport: asyncio.Transport,
        events: EventSplitter | None,
        usage: UsageReader,
        *,
        is_chunked: bool,
    ) -> None:
        self._call = call
        self._transport = transport
        self._events = events
        self._is_chunked = is_chunked
        self._read_usage = usage.feed
        self._has_written = True  # since the timer last looked
        self._timer: asyncio.TimerHandle | None = None
        if events:
            self._keep_alive(events)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def write(self, piece: bytes) -> bool:
        """Holds back an event that is not whole. Returns whether the client has fallen behind."""
        transport = self._transport
        self._read_usage(piece)
        if self._events:
            piece = self._events.feed(piece)
            self._call.events += piece.count(b"data:")
            if b"error" in piece:
                self._call.failure = self._call.failure or failure_in(piece)
        else:
            self._call.pieces += bool(piece)
        if transport.is_closing():
            raise ConnectionResetError("the client has left")
        if piece:  # An empty chunk would end the body.
            self._send(piece)
            self._has_written = True
        return transport.get_write_buffer_size() > _MOST_UNSENT

    def _send(self, piece: bytes) -> None:
        self._transport.write(b"%x\r\n%b\r\n" % (len(piece), piece) if self._is_chunked else piece)

    def _keep_alive(self, events: EventSplitter) -> None:
        """Puts a comment into each long silence, so that no proxy cuts the stream."""
        if not (self._has_written or events.is_inside_event or self._transport.is_closing()):
            self._send(COMMENT)
        self._has_written = False
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(COMMENT_INTERVAL, self._keep_alive, events)


async def _copy(call: Call, body: _BodyWriter, request: web.BaseRequest) -> Refusal | None:
    body.write(call.start)
    try:
        await call.content.pipe(body.write, request.writer.drain)
    except BROKEN as error:
        return _WAS_CUT if isinstance(error, Died) else _WENT_SILENT
    return None


def _reset(transport: asyncio.Transport) -> None:
    """To an HTTP/1.0 client, an orderly close would mean that the reply is whole."""
    if not transport.is_closing():
        client = transport.get_extra_info("socket")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        transport.abort()


class KeepAlive:
    """Opens a stream that has no answer yet, and writes comments while its block lasts.

    Most proxies cut a connection that is silent for a minute. The request can still move meanwhile.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._pending: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        if self._exchange.is_event_stream:
            self._pending = asyncio.get_running_loop().call_later(_OPEN_EARLY_AFTER, self._begin)

    def __exit__(self, *_: object) -> None:
        if self._pending:
            self._pending.cancel()

    def _begin(self) -> None:
        self._pending = asyncio.create_task(self._keep_commenting())

    async def _keep_commenting(self) -> None:
        exchange = self._exchange
        headers = CIMultiDict({"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        headers.extend({REQUEST_ID: exchange.id, **NO_BUFFERING, **(exchange.cors_headers or {})})
        with suppress(ConnectionError):  # The request's own task hears of that too.
            exchange.opened = await _start_stream(exchange.request, 200, headers)
            while True:
                await exchange.opened.write(COMMENT)
                await asyncio.sleep(COMMENT_INTERVAL)


async def end_with(refusal: Refusal, exchange: Exchange, opened: web.StreamResponse) -> None:
    """Ends a stream that was opened early with an error, since it is too late for a status.

    The last chunk is left out, so that even a client which reads no events sees a failure.
    """
    with suppress(ConnectionError):
        await opened.write(EventSplitter().error_event(refusal))
    if transport := exchange.request.transport:
        transport.close()
