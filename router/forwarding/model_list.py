"""Answers `/v1/models` with the models of the whole fleet that the client may use."""

import asyncio
from typing import Any

from aiohttp import web
from multidict import CIMultiDict

from ..clients.client import Client
from ..fleet.fleet import Fleet
from ..fleet.prober import read_listing
from ..http.errors import Refusal
from ..upstream.call import fetch
from ..upstream.pool import Pool
from . import headers

_PATIENCE = 5


async def list_models(
    fleet: Fleet, pool: Pool, given: CIMultiDict[str], client: Client
) -> web.Response:
    cards = await _gather_cards(fleet, pool, given, client)
    return web.json_response({"object": "list", "data": list(cards.values())})


async def show_model(
    fleet: Fleet, pool: Pool, given: CIMultiDict[str], name: str, client: Client
) -> web.Response:
    cards = await _gather_cards(fleet, pool, given, client)
    if card := cards.get(name) or cards.get(f"{name}:latest"):
        return web.json_response(card)
    raise Refusal(404, "model_not_found", f"No engine lists the model {name[:200]!r}.")


async def _gather_cards(
    fleet: Fleet, pool: Pool, given: CIMultiDict[str], client: Client
) -> dict[str, Any]:
    """Servers that hide their list from the router are asked with the client's own key."""
    cards: dict[str, Any] = {}
    questions = []
    for engine, *_ in fleet.servers.values():
        if engine.listing:
            cards |= engine.listing.cards
            if engine.listing.needs_clients_key and engine.healthy:
                asked = headers.for_question(given)
                questions.append(fetch(pool, engine, "/v1/models", _PATIENCE, asked))

    statuses = set()
    for answer in await asyncio.gather(*questions, return_exceptions=True):
        if not isinstance(answer, BaseException):  # one dead engine must not break the list
            status, body = answer
            statuses.add(status)
            cards |= read_listing(body).cards
    if not cards and statuses & {401, 403}:
        message = "The engines refuse this key."
        raise Refusal(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})
    return {name: card for name, card in cards.items() if client.may_use(name)}
