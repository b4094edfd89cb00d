"""Reads a request's body, and turns it into what an engine will get."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from multidict import CIMultiDict

from ..config.settings import RouterSettings
from ..http.headers import RANK, REQUEST_ID
from ..http.routes import EVENT_PATHS
from ..media.hints import RoutingHints
from ..media.lists import LIST_ROUTES
from ..media.skeleton import Buffer
from ..media.template import Template
from ..messages import Contents, RequestHandle, Room
from ..upstream.call import Outgoing
from . import headers
from .body_reader import BodyReader, Spool
from .exchange import Exchange
from .inspection import Headers, Inspector


class Part(NamedTuple):
    """Some of a list's prompts, as a body of their own."""

    places: Sequence[int]  # in the client's list
    template: Template
    contents: Contents


class Prepared(NamedTuple):
    """A request's head, its body, and all that the scheduler needs to know."""

    head: Outgoing
    template: Template
    contents: Contents
    parts: Sequence[Part]  # if it has a list of prompts that several engines should share


class Preparer:
    """An engine gets the client's own bytes, but for aliases, scoping and the names of files."""

    def __init__(self, settings: RouterSettings) -> None:
        self._reader = BodyReader(settings)
        self._inspector = Inspector(settings)
        self._spool = Spool()

    async def prepare(
        self,
        exchange: Exchange,
        handle: RequestHandle,
        for_engine: CIMultiDict[str],
        aliases: Mapping[str, str],
        may_have_vllm: bool,
    ) -> Prepared:
        request = exchange.request
        room = handle.room
        target = exchange.path + (exchange.query and f"?{exchange.query}")
        outgoing = Outgoing(request.method, target, for_engine)
        given = request.headers
        body = await self._reader.read(request, room)

        alias = None
        if aliases and (renamed := await self._inspector.rename(given, body, room, aliases)):
            alias, body = renamed
            headers.describe_plain_body(for_engine)
            given = headers.without_coding(given)
        read = partial(self._read, exchange, alias, may_have_vllm)
        template, contents = await read(given, body, room)
        if contents.prefix:
            headers.describe_scoped_body(for_engine, is_form=bool(contents.prefix.delimiter))

        hints = contents.hints
        _apply_hints(hints, exchange, outgoing)
        parts: Sequence[Part] = ()
        if room.is_in_demand and await handle.may_spool(hints.model, len(template.source)):
            template.source = await self._spool.move(template.source, room)
        elif hints.may_split and _may_go_to_several(exchange, contents):
            parts = await self._split(exchange, handle, given, body, hints.model, read)
        return Prepared(outgoing, template, contents, parts)

    async def _read(
        self,
        exchange: Exchange,
        alias: str | None,
        may_have_vllm: bool,
        given: Headers,
        body: Buffer,
        room: Room,
    ) -> tuple[Template, Contents]:
        if (scope := exchange.client.scope) and body:
            scoped = await self._inspector.scope(given, body, room, exchange.route, scope)
            hints, demand, adapters, prefix, template, files = scoped
            return template, Contents(
                hints, room.size, demand, prefix, tuple(adapters), alias, files, template.fields
            )
        read = await self._inspector.read_unscoped(given, body, room, exchange.route, may_have_vllm)
        template = read.template or Template(body, ())
        fields = template.fields
        return template, Contents(
            read.hints, room.size, None, None, (), alias, read.files, fields, read.hides_names
        )

    async def _split(
        self,
        exchange: Exchange,
        handle: RequestHandle,
        given: Headers,
        body: Buffer,
        model: str | None,
        read: Callable[[Headers, Buffer, Room], Awaitable[tuple[Template, Contents]]],
    ) -> list[Part]:
        """Reads each part as if a client had sent it, so it is scoped and named as any body is."""
        if (most := await handle.count_parts(model)) < 2:
            return []
        room = handle.room
        kept = room.size
        parts = []
        if prompts := await self._inspector.split(given, body, room, exchange.route, most):
            plain = headers.without_coding(given)
            for places in prompts.parts:
                own_body = prompts.body_of(places)
                own_room = _PartOfRoom(room)
                await own_room.grow_to(len(own_body))
                parts.append(Part(places, *await read(plain, own_body, own_room)))
                kept += own_room.size
        room.shrink_to(kept)
        return parts


class _PartOfRoom(Room):
    """The bytes of a reservation beyond those that it has now.

    Parts have no reservations of their own, since the budget could leave them waiting for bytes
    that their own request holds.
    """

    def __init__(self, room: Room) -> None:
        self.expected = 0
        self._room = room
        self._start = room.size

    @property
    def size(self) -> int:
        return self._room.size - self._start

    @property
    def is_in_demand(self) -> bool:
        return self._room.is_in_demand

    async def grow_to(self, size: int) -> None:
        await self._room.grow_to(self._start + size)

    def shrink_to(self, size: int) -> None:
        self._room.shrink_to(self._start + size)


def _may_go_to_several(exchange: Exchange, contents: Contents) -> bool:
    """Media with a client's own `uuid` stay together, so that one engine can serve them again."""
    request = exchange.request
    hints = contents.hints
    is_pinned = hints.uuids or contents.hides_names or RANK in request.headers
    is_list = request.method == "POST" and exchange.route in LIST_ROUTES
    return is_list and not (hints.is_streamed or is_pinned)


def _apply_hints(hints: RoutingHints, exchange: Exchange, outgoing: Outgoing) -> None:
    if hints.is_streamed and exchange.route in EVENT_PATHS:
        exchange.is_event_stream = True
        if "accept-encoding" in outgoing.headers:
            # The router must read the events, and be able to put its own between them.
            outgoing.headers["Accept-Encoding"] = "identity"
    if hints.is_background and exchange.route == "/v1/responses":
        outgoing.at_most_once = exchange.is_background = True
    if (own_id := hints.request_id) and REQUEST_ID not in exchange.request.headers:
        # vLLM prefers the header, so the one that the router made up would replace the body's id.
        del outgoing.headers[REQUEST_ID]
        if own_id.isascii() and own_id.isprintable():
            exchange.id = own_id
