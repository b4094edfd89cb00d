"""Reads a request's body, and turns it into what an engine will get."""

from collections.abc import Mapping

from multidict import CIMultiDict

from ..config.settings import RouterSettings
from ..http.headers import REQUEST_ID
from ..http.routes import EVENT_PATHS
from ..media.hints import RoutingHints
from ..media.template import Template
from ..messages import Contents, RequestHandle
from ..upstream.call import Outgoing
from . import headers
from .body_reader import BodyReader, Spool
from .exchange import Exchange
from .inspection import Inspector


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
    ) -> tuple[Outgoing, Template, Contents]:
        """Returns the request's head, its body, and all that the scheduler needs to know."""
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
        if (scope := exchange.client.scope) and body:
            scoped = await self._inspector.scope(given, body, room, exchange.route, scope)
            hints, demand, adapters, prefix, template, files = scoped
            headers.describe_scoped_body(for_engine, is_form=bool(prefix.delimiter))
            fields = template.fields
            contents = Contents(
                hints, room.size, demand, prefix, tuple(adapters), alias, files, fields
            )
        else:
            read = await self._inspector.read_unscoped(
                given, body, room, exchange.route, may_have_vllm
            )
            hints = read.hints
            template = read.template or Template(body, ())
            contents = Contents(
                hints,
                room.size,
                None,
                None,
                (),
                alias,
                read.files,
                template.fields,
                read.hides_names,
            )

        _apply_hints(hints, exchange, outgoing)
        if room.is_in_demand and await handle.may_spool(hints.model, len(template.source)):
            template.source = await self._spool.move(template.source, room)
        return outgoing, template, contents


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
