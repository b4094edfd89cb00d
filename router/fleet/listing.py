"""Reads an engine's reply to `/v1/models`."""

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
    """The models that an engine lists. An engine with an empty listing may serve any model."""

    models: dict[str, bool] = field(default_factory=dict)  # The value is True for an adapter.
    needs_clients_key: bool = False  # The engine shows its list only to a client's own key.
    kind: EngineKind | None = None
    context: int | None = None  # A prompt and its answer may have this many tokens.
    paths: dict[str, str] = field(default_factory=dict)  # Each vLLM adapter's path, by name.
    body: bytes = b""  # The latest reply from any engine that shares this listing.

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(self.models)

    @cached_property
    def bases(self) -> ModelNames:
        """The names of its base model. Other engines' adapters count too, but not vLLM's."""
        is_vllm = self.kind == "vllm"
        return frozenset(name for name, adapter in self.models.items() if not (is_vllm and adapter))

    def cards(self) -> dict[str, Any]:
        """Parses all that the engine said of each model, which only a client asks for."""
        cards = json.loads(self.body)["data"] if self.models else ()
        return {card["id"]: card for card in cards if isinstance(card["id"], str)}


class _Card(msgspec.Struct, gc=False):
    """One model. Other fields are skipped, since each list may bring hundreds of adapters."""

    id: Any
    parent: Any = None
    root: Any = None
    owned_by: Any = None
    max_model_len: Any = None


class _CardList(msgspec.Struct):
    """The reply to `/v1/models`."""

    data: list[_Card]


class Listings:
    """Parses lists. Engines that list the same models and paths get the same `Listing`."""

    def __init__(self) -> None:
        self._known = WeakValueDictionary[object, Listing]()

    def read(self, body: bytes) -> Listing:
        try:
            cards = msgspec.json.decode(body, type=_CardList).data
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
