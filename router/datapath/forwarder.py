"""Moves one request's bytes: reads its body, sends it where the scheduler says, and relays."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Generic

from aiohttp import web
from multidict import CIMultiDict

from ..config.settings import RouterSettings
from ..dialects.answers import as_refusal
from ..dialects.usage import UsageReader
from ..health.trial_sender import Copies
from ..http.headers import REQUEST_ID
from ..http.routes import EVENT_PATHS
from ..media.skeleton import Piece
from ..messages import Contents, Handle, Offer, Relayed, Scheduling
from ..upstream.call import Call, Outgoing
from ..upstream.errors import Symptom
from ..upstream.pool import ConnectionPool
from . import headers
from .attempts import Attempts
from .body_reader import BodyReader, Spool
from .exchange import Exchange
from .inspection import Inspector
from .relay import WENT_SILENT, KeepAlive, relay

_ID_FIELD = re.compile(rb'"id"\s*:\s*"([\w-]+)"')  # the first is the response's own
_ID_IS_WITHIN = 4096


class Forwarder(Generic[Handle]):
    """It decides nothing. A request can be sent again until a byte of a reply is relayed."""

    def __init__(
        self, settings: RouterSettings, scheduler: Scheduling[Handle], pool: ConnectionPool
    ) -> None:
        self.copies = Copies(scheduler, pool)
        self._scheduler = scheduler
        self._new_call = partial(Call, pool, timeout=settings.request_timeout)
        self._reader = BodyReader(settings)
        self._inspector = Inspector(settings)
        self._spool = Spool()

    async def forward(
        self,
        exchange: Exchange,
        handle: Handle,
        given: CIMultiDict[str],
        aliases: Mapping[str, str],
    ) -> web.StreamResponse:
        """`given` are the headers for the engine."""
        scheduler, request = self._scheduler, exchange.request
        query = exchange.query
        outgoing = Outgoing(request.method, exchange.path + (query and f"?{query}"), given)
        room = scheduler.room_for(handle)
        contents = await self._read(exchange, handle, outgoing, aliases)
        hints = contents.hints
        attempts = Attempts(scheduler, handle, exchange, outgoing, contents, self._new_call)
        with closing(attempts):
            if room.is_in_demand and await scheduler.may_spool(handle, hints.model, outgoing.size):
                outgoing.body = await self._spool.move(outgoing.body, room)
            with KeepAlive(exchange):
                answer = await attempts.until_answered()
            order, call, status = answer.order, answer.call, answer.status
            exchange.order = order
            scheduler.answered(handle, order.attempt, status, _response_id(exchange, call))
            if order.wants_copy and status < 400:
                offer = Offer(order.model, hints.is_streamed, answer.seconds, contents.prefix)
                self.copies.offer(offer, attempts.outgoing)
            # No retry can follow, and the reply may stream for long.
            outgoing.body = attempts.outgoing.body = ()
            room.shrink_to(0)
            return await _answer(exchange, call, status, hints.is_streamed)

    async def _read(
        self,
        exchange: Exchange,
        handle: Handle,
        outgoing: Outgoing,
        aliases: Mapping[str, str],
    ) -> Contents:
        """Gives `outgoing` its body: the client's own bytes, or else those scoped to the client."""
        request, scope = exchange.request, exchange.client.scope
        room = self._scheduler.room_for(handle)
        body, given = await self._reader.read(request, room), request.headers
        alias = None
        pieces: Sequence[Piece]
        if aliases and (renamed := await self._inspector.rename(given, body, room, aliases)):
            headers.describe_plain_body(outgoing.headers)
            alias, body = renamed
            given = headers.without_coding(given)
        if scope and body:
            scoped = await self._inspector.scope(given, body, room, exchange.route, scope)
            hints, demand, adapters, prefix, pieces = scoped
            headers.describe_scoped_body(outgoing.headers, is_form=bool(prefix.delimiter))
            contents = Contents(hints, room.size, demand, prefix, tuple(adapters), alias)
        else:
            pieces = [body]
            hints = await self._inspector.read_hints(given, body, room)
            contents = Contents(hints, room.size, alias=alias)

        outgoing.body = pieces
        if hints.is_streamed and exchange.route in EVENT_PATHS:
            exchange.is_event_stream = True
            if "accept-encoding" in outgoing.headers:
                # The router must read the events, and be able to put its own between them.
                outgoing.headers["Accept-Encoding"] = "identity"
        if hints.is_background and exchange.route == "/v1/responses":
            outgoing.at_most_once = exchange.is_background = True
        if (own_id := hints.request_id) and REQUEST_ID not in request.headers:
            # vLLM prefers the header, so the one that the router made up would replace this id.
            del outgoing.headers[REQUEST_ID]
            exchange.id = own_id if own_id.isascii() and own_id.isprintable() else exchange.id
        return contents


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
