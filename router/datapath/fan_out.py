"""Sends the parts of a list of prompts to several engines at once, and answers with one reply."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from aiohttp import web

from ..dialects.usage import read_usage
from ..http.errors import Refusal
from ..http.headers import REQUEST_ID
from ..media.lists import merge
from ..messages import START_OVER, Contents, Relayed, RequestEnd, RequestHandle
from ..upstream.call import Call
from ..upstream.errors import BROKEN, Died, Symptom
from . import headers
from .exchange import Exchange
from .forwarder import Forwarder
from .inspection import in_thread
from .preparation import Prepared

_TRIES = 2  # If pauses keep coming between the parts, the list goes whole.


class _PartFailed(Exception):
    """A part has failed for good, with an engine's reply or the router's refusal."""

    def __init__(self, exchange: Exchange, outcome: web.Response | Refusal) -> None:
        self.exchange = exchange
        self.outcome = outcome


class FanOut:
    """Owns the tasks and the handles of one request's parts. None outlasts `answer`."""

    def __init__(
        self,
        exchange: Exchange,
        handle: RequestHandle,
        prepared: Prepared,
        new_forwarder: Callable[[Exchange], Forwarder],
    ) -> None:
        self._exchange = exchange
        self._handle = handle
        self._prepared = prepared
        self._new_forwarder = new_forwarder
        self._failure: _PartFailed | None = None  # the first, which ends the other parts

    async def answer(self) -> web.Response | None:
        """Returns None if the list must go whole after all. Raises a part's Refusal."""
        for _ in range(_TRIES):
            try:
                return await self._try()
            except Refusal as refusal:
                if refusal.code != START_OVER:
                    raise
        return None

    async def _try(self) -> web.Response | None:
        parts = self._prepared.parts
        await self._handle.begin_parts(_copy(self._prepared.contents))
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._send(number)) for number in range(len(parts))]
        except* _PartFailed:
            pass
        if failure := self._failure:
            self._failure = None
            if isinstance(failure.outcome, Refusal):
                raise failure.outcome
            return self._as_reply(failure.exchange, failure.outcome)

        exchanges, replies = zip(*(task.result() for task in tasks), strict=True)
        places = [part.places for part in parts]
        merged = await in_thread(merge, [r.body for r in replies], places, self._exchange.route)
        if merged is None:
            return None
        return self._as_reply(exchanges[0], web.Response(body=merged, headers=replies[0].headers))

    async def _send(self, number: int) -> tuple[Exchange, web.Response]:
        """Returns one part's good reply. Its slot is free as soon as that has been read."""
        part = self._prepared.parts[number]
        exchange = replace(self._exchange)
        head = replace(self._prepared.head, headers=self._prepared.head.headers.copy())
        headers.describe_plain_body(head.headers)
        head.headers.popall("accept-encoding", None)  # The router must read the reply.
        if number:  # An engine names its prompts after this id, and may get two parts.
            head.headers[REQUEST_ID] = f"{exchange.id}-part{number}"
        forwarder = self._new_forwarder(exchange)
        handle = self._handle.open_part(forwarder)
        was_abandoned = False
        outcome: web.Response | Refusal
        try:
            # A forwarder empties its template, and a second try will need this one.
            outcome = await forwarder.forward(
                handle, head, replace(part.template), _copy(part.contents), _collect
            )
            if exchange.status < 400:
                return exchange, outcome
        except Refusal as refusal:
            exchange.status = refusal.status
            outcome = refusal
        except asyncio.CancelledError:
            was_abandoned = not self._failure  # Another part's failure says nothing of this engine.
            raise
        finally:
            ending = exchange.status, None, exchange.relayed, exchange.symptom
            handle.close(RequestEnd(*ending, was_abandoned, forwarder.output))
        self._failure = self._failure or _PartFailed(exchange, outcome)
        raise self._failure

    def _as_reply(self, part: Exchange, response: web.Response) -> web.Response:
        exchange = self._exchange
        exchange.assignment = part.assignment
        exchange.status = part.status
        headers.describe(response.headers, exchange)
        return response


async def _collect(exchange: Exchange, call: Call, status: int, _: bool) -> web.Response:
    """Reads a part's whole reply, where an ordinary request's would be relayed."""
    pieces = [call.start]
    try:
        while piece := await call.content.readany():
            pieces.append(piece)
            call.pieces += 1
    except BROKEN as error:
        exchange.symptom = Symptom.CUTS if isinstance(error, Died) else Symptom.STALLS
        raise Refusal(502, "stream_cut", "An engine stopped part-way through its answer.") from None
    body = b"".join(pieces)
    exchange.status = status
    exchange.relayed = Relayed(read_usage(body), size=len(body))
    about = headers.for_client(call.headers)
    about.popall("content-length", None)
    return web.Response(status=status, headers=about, body=body)


def _copy(contents: Contents) -> Contents:
    """The scheduler renames the model in the hints when an alias moves, but not in the body."""
    return contents._replace(hints=replace(contents.hints))
