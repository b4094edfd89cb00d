"""An engine's list of models."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from ..dialects.metrics import OWNERS, EngineKind

ModelNames = frozenset[str]  # A base model is known by all of its names.


@dataclass(eq=False)
class Listing:
    """Engines that list the same models and paths share one. One that names none may serve any."""

    models: dict[str, bool] = field(default_factory=dict)  # each with whether it is an adapter
    needs_clients_key: bool = False
    kind: EngineKind | None = None
    context: int | None = None  # in tokens, for a prompt and its answer
    paths: dict[str, str] = field(default_factory=dict)  # of vLLM's adapters, by their names
    body: bytes = b""  # the latest that one of them sent

    @cached_property
    def bases(self) -> ModelNames:
        """Its models, less vLLM's adapters. vLLM refuses one that it lacks, or has it loaded."""
        is_vllm = self.kind == "vllm"
        return frozenset(name for name, adapter in self.models.items() if not (is_vllm and adapter))

    def cards(self) -> dict[str, Any]:
        """All that the engine said of each model. Only a client's question needs that."""
        cards = json.loads(self.body)["data"] if self.models else ()
        return {card["id"]: card for card in cards if isinstance(card["id"], str)}


class _Card(msgspec.Struct, gc=False):
    """The rest is skipped, since each probe may bring hundreds of adapters."""

    id: Any
    parent: Any = None
    root: Any = None
    owned_by: Any = None
    max_model_len: Any = None


class _List(msgspec.Struct):
    """The reply to `/v1/models`."""

    data: list[_Card]


class Listings:
    """Reads each list, and gives the same object for the same models."""

    def __init__(self) -> None:
        self._known = WeakValueDictionary[object, Listing]()

    def read(self, body: bytes) -> Listing:
        try:
            cards = msgspec.json.decode(body, type=_List).data
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            cards = []
        models = {card.id: bool(card.parent) for card in cards if isinstance(card.id, str)}
        kind = OWNERS.get(str(cards[0].owned_by)) if models else None
        lengths = (card.max_model_len for card in cards if type(card.max_model_len) is int)
        context = max(lengths, default=None)
        adapters = [card for card in cards if card.parent] if kind == "vllm" else []
        paths = {card.id: card.root for card in adapters if type(card.id) is type(card.root) is str}
        key = kind, context, frozenset(models.items()), frozenset(paths.items())
        new = Listing(models, kind=kind, context=context, paths=paths)
        listing = self._known.setdefault(key, new)
        listing.body = body
        return listing
