"""The models of the whole fleet that a client may use, for `/v1/models`."""

import asyncio
from collections.abc import Mapping
from typing import Any

from multidict import CIMultiDict

from ..clients.client import Client
from ..control.adapter_paths import unmarked
from ..fleet.fleet import Fleet
from ..fleet.listing import Listings
from ..http.errors import Refusal
from ..http.headers import for_question
from ..upstream.call import fetch
from ..upstream.pool import Pool

_PATIENCE = 5


async def gather_cards(
    fleet: Fleet, pool: Pool, given: CIMultiDict[str], client: Client, aliases: Mapping[str, str]
) -> dict[str, Any]:
    """Servers that hide their list from the router are asked with the client's own key."""
    cards: dict[str, Any] = {}
    for listing in dict.fromkeys(engine.listing for engine in fleet.engines if engine.listing):
        cards |= listing.cards()
    questions = [
        fetch(pool, engine, "/v1/models", _PATIENCE, for_question(given))
        for engine, *_ in fleet.servers.values()
        if engine.listing and engine.listing.needs_clients_key and engine.healthy
    ]

    statuses = set()
    for answer in await asyncio.gather(*questions, return_exceptions=True):
        if not isinstance(answer, BaseException):  # one dead engine must not break the list
            status, body = answer
            statuses.add(status)
            cards |= Listings().read(body).cards()
    if not cards and statuses & {401, 403}:
        message = "The engines refuse this key."
        raise Refusal(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})
    for card in cards.values():
        if card.get("parent") and isinstance(card.get("root"), str):
            card["root"] = unmarked(card["root"])
    allowed = {name: card for name, card in cards.items() if client.may_use(name)}
    listed = {name: card for name, card in allowed.items() if name not in aliases}
    for alias, model in aliases.items():
        if card := allowed.get(model) or allowed.get(f"{model}:latest"):
            listed[alias] = card | {"id": alias}
    return listed
