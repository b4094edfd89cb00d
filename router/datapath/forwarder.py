"""Moves one request's bytes: reads its body, sends it where the scheduler says, and relays."""

import re
import time
from collections.abc import Callable, Mapping
from typing import Generic

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from ..config.settings import RouterSettings
from ..http.answers import BUSY, as_refusal, is_cache_miss, is_earned, is_too_long
from ..http.headers import REQUEST_ID
from ..http.routes import EVENT_PATHS
from ..http.usage import UsageReader
from ..messages import Contents, Fault, Handle, Offer, Order, Relayed, Scheduling
from ..placement.priority import Priority
from ..upstream.call import Call, Outgoing
from ..upstream.errors import Died, Symptom, Unreachable
from ..upstream.pool import Pool
from ..upstream.true_status import true_status
from . import headers
from .body_reader import BodyReader
from .copies import Copies
from .exchange import Exchange
from .inspection import Inspector
from .keep_alive import KeepAlive
from .relay import WENT_SILENT, relay
from .spool import Spool

_ID_FIELD = re.compile(rb'"id"\s*:\s*"([\w-]+)"')  # the first is the response's own
_ID_IS_WITHIN = 4096


class Forwarder(Generic[Handle]):
    """It decides nothing. A request can be sent again until a byte of a reply is relayed."""

    def __init__(
        self,
        settings: RouterSettings,
        scheduler: Scheduling[Handle],
        pool: Pool,
        aliases_now: Callable[[], Mapping[str, str]],
    ) -> None:
        self.copies = Copies(scheduler, pool)
        self._scheduler, self._pool, self._timeout = scheduler, pool, settings.request_timeout
        self._reader, self._inspector = BodyReader(settings), Inspector(settings)
        self._spool, self._aliases_now = Spool(), aliases_now

    async def forward(
        self,
        exchange: Exchange,
        handle: Handle,
        given: CIMultiDict[str],
        aliases: Mapping[str, str] | None,
    ) -> web.StreamResponse:
        """`given` are the headers for the engine. `aliases` is None while they are moving."""
        scheduler, request = self._scheduler, exchange.request
        query = exchange.query
        outgoing = Outgoing(request.method, exchange.path + (query and f"?{query}"), given)
        room, keep_alive = scheduler.room_for(handle), None
        try:
            contents = await self._read(exchange, handle, outgoing, aliases)
            if (hints := contents.hints).is_streamed and exchange.route in EVENT_PATHS:
                keep_alive = KeepAlive(exchange)
            if room.is_in_demand and await scheduler.may_spool(handle, hints.model, outgoing.size):
                outgoing.body = await self._spool.move(outgoing.body, room)
            order = await scheduler.place(handle, contents)
            while True:
                sent = time.monotonic()
                with self._call(exchange, order, outgoing, contents) as call:
                    status, fault = await _begin(exchange, call, sent)
                    if not (fault and await scheduler.failed(handle, fault)):
                        scheduler.answered(handle, status, _response_id(exchange, call))
                        if order.wants_copy and status < 400:
                            seconds = time.monotonic() - sent
                            offer = Offer(hints.model, hints.is_streamed, seconds, contents.opening)
                            self.copies.offer(offer, outgoing)
                        if keep_alive:
                            keep_alive.stop()
                        outgoing.body = ()  # no retry can follow, and the reply may stream for long
                        room.shrink_to(0)
                        return await _answer(exchange, call, status, hints.is_streamed)
                exchange.order = exchange.call = None
                order = await scheduler.move(handle)
        finally:
            outgoing.body = ()  # or a traceback would keep it until the next collection
            if keep_alive:
                keep_alive.stop()

    async def _read(
        self,
        exchange: Exchange,
        handle: Handle,
        outgoing: Outgoing,
        aliases: Mapping[str, str] | None,
    ) -> Contents:
        """Gives `outgoing` its body: the client's own bytes, or else those scoped to the client."""
        request, scope = exchange.request, exchange.client.scope
        room = self._scheduler.room_for(handle)
        body, given = await self._reader.read(request, room), request.headers
        if aliases is None:
            hints = await self._inspector.read_hints(given, body, room)
            aliases = await self._wait_for_aliases(exchange, handle, hints.is_streamed)
        if aliases and (renamed := await self._inspector.rename(given, body, room, aliases)):
            headers.describe_plain_body(outgoing.headers)
            body, given = renamed, headers.without_coding(given)
        if scope and body:
            scoped = await self._inspector.scope(given, body, room, exchange.route, scope)
            hints, demand, adapters, opening, outgoing.body = scoped
            headers.describe_scoped_body(outgoing.headers, is_form=bool(opening.delimiter))
            contents = Contents(hints, room.size, demand, opening, tuple(adapters))
        else:
            outgoing.body = (body,)
            hints = await self._inspector.read_hints(given, body, room)
            contents = Contents(hints, room.size)

        if hints.is_background and exchange.route == "/v1/responses":
            outgoing.at_most_once = exchange.is_background = True
        if (own_id := hints.request_id) and REQUEST_ID not in request.headers:
            # vLLM prefers the header, so the one that the router made up would replace this id.
            del outgoing.headers[REQUEST_ID]
            exchange.id = own_id if own_id.isascii() and own_id.isprintable() else exchange.id
        return contents

    async def _wait_for_aliases(
        self, exchange: Exchange, handle: Handle, is_streamed: bool
    ) -> Mapping[str, str]:
        keep_alive = KeepAlive(exchange) if is_streamed and exchange.route in EVENT_PATHS else None
        try:
            await self._scheduler.wait_for_aliases(handle)
        finally:
            if keep_alive:
                keep_alive.stop()
        return self._aliases_now()

    def _call(
        self, exchange: Exchange, order: Order, outgoing: Outgoing, contents: Contents
    ) -> Call:
        if exchange.priority is not Priority.NORMAL and not contents.hints.has_priority:
            headers.pass_on_priority(outgoing.headers, exchange, order.turn)
        outgoing.opening, exchange.order, exchange.is_recalled = order.opening, order, False
        call = exchange.call = Call(self._pool, order, outgoing, self._timeout)
        return call


async def _begin(exchange: Exchange, call: Call, sent: float) -> tuple[int, Fault | None]:
    """Reads until it knows the status that the reply stands for, and what is amiss with it."""
    has_begun = False
    try:
        await call.begin()
        has_begun = True
        # A background or stored response may be cancelled, and that is its answer.
        is_final = exchange.is_background or exchange.stored_response
        status = call.status if is_final else await true_status(call)
    except Unreachable as error:
        return 0, Fault("unreachable", cause=str(error))
    except Died:
        return 0, Fault("cut" if has_begun else "died")
    except aiohttp.SocketTimeoutError:
        return 0, Fault("recalled" if exchange.is_recalled else "timeout")

    if status < 400:
        has_only_comments = call.start.startswith(b":") and b"data:" not in call.start
        return status, Fault("comments", status) if has_only_comments else None
    if is_cache_miss(call.start):
        return status, Fault("cache_miss", status)
    if is_too_long(status, call.start):
        return status, Fault("too_long", status)
    is_busy = status == BUSY and not is_earned(call.start, time.monotonic() - sent)
    return status, Fault("busy" if is_busy or status == 429 else "error", status)


def _response_id(exchange: Exchange, call: Call) -> str | None:
    found = exchange.route == "/v1/responses" and _ID_FIELD.search(call.start, 0, _ID_IS_WITHIN)
    return found[1].decode() if found else None


async def _answer(
    exchange: Exchange, call: Call, status: int, is_streamed: bool
) -> web.StreamResponse:
    if exchange.opened is not None and not call.has_events:
        raise as_refusal(status, call.start)
    exchange.is_answered = True
    passed = headers.for_client(call.headers)
    headers.describe(passed, exchange)
    reader, fault, is_over = UsageReader(is_stream=is_streamed), None, False
    try:
        response, fault = await relay(exchange.request, call, passed, reader, exchange.opened)
        exchange.status, is_over = fault.status if fault else status, True
        return response
    finally:
        symptom = None
        if fault or call.failure:
            symptom = Symptom.STALLS if fault is WENT_SILENT else Symptom.CUTS
        is_whole = not symptom and (is_over or call.saw_last_event)
        exchange.status = status if is_whole else call.failure or exchange.status
        usage = reader.finish()
        exchange.relayed = Relayed(
            usage, is_whole, call.events, reader.size, call.saw_last_event, symptom
        )
