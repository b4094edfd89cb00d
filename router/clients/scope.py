"""Derives a client's own cache salts, media uuids and response ids, which keep clients apart.

Each is a cryptographic digest of the client's name or group and of what the client sent. So all
routers agree on it, a new key changes nothing, and no client can produce another client's value.
The values are no secret: if a client sends one, the router digests it again.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from secrets import token_hex

from blake3 import blake3

from ..http.errors import Refusal
from ..http.headers import Priority
from ..media.skeleton import Piece, chunks_of

# The one cache group that uses the engines' caches as they are, with no salt.
UNSCOPED = "unscoped"
# The best vLLM `priority` that a key may send: the lowest goes first. A `high` key may send any.
_BEST_PRIORITY = {Priority.NORMAL: 0, Priority.LOW: 1}


@dataclass(frozen=True)
class Scope:
    """What the router must know of one client to keep its requests apart from other clients'."""

    client: str
    cache_group: str | None
    priority: Priority
    is_alone: bool  # Its cache group is the only one, so there is nobody to hide its media from.
    models: frozenset[str] | None = None  # None allows any model.

    @property
    def needs_salt(self) -> bool:
        return self.cache_group != UNSCOPED

    @property
    def needs_isolation(self) -> bool:
        """Whether it must avoid caches that ignore the salt, since another group shares them."""
        return self.needs_salt and not self.is_alone

    @cached_property
    def salt(self) -> str | None:
        """The cache salt for a request that brings none of its own."""
        return self.name("salt", ()) if self.needs_salt else None

    def name(self, kind: str, content: Iterable[Piece]) -> str:
        """Returns the name by which engines know this cache group's salt, uuid or file."""
        return _digest(f"{kind} of {self._group}", content)

    def preamble(self, kind: str) -> bytes:
        """What `name` hashes before the content, for a caller that will hash that later."""
        return _preamble(f"{kind} of {self._group}")

    @property
    def _group(self) -> str:
        return f"group {self.cache_group}" if self.cache_group else f"client {self.client}"

    def has_unlisted_tag(self, names: Iterable[str | None]) -> bool:
        """Whether any name ends in `:latest` while the key does not list it with that tag."""
        tagged = {name for name in names if name and name.endswith(":latest")}
        return self.models is not None and not tagged <= self.models

    def cap_priority(self, asked: object) -> object:
        """Caps a body's vLLM `priority` at the key's. Engines read "-5" and -5.0 as -5 too."""
        best = _BEST_PRIORITY.get(self.priority)
        if best is None:
            return asked
        try:
            return max(int(asked), best) if isinstance(asked, int | float | str) else best
        except (ValueError, OverflowError):
            return best

    def new_response_id(self, model: str | None, chosen: str | None) -> str:
        """Returns an id that encodes the client and model, so any router can check its owner."""
        own_part = _digest("response", chunks_of(chosen))[:32] if chosen else token_hex(16)
        return self._start_of_ids(model or "") + own_part

    def for_model(self, response_id: str, model: str) -> str:
        """Returns the id that the same response has if another model makes it."""
        start = self._start_of_ids(model)
        return start + response_id[len(start) :]

    def owns_response(self, response_id: str, models: Collection[str] | None) -> bool:
        """Whether this client made the response, and with one of `models` if any are given."""
        if models is None:
            return response_id.startswith(self._start_of_all_ids)
        return response_id.startswith(tuple(map(self._start_of_ids, models)))

    @cached_property
    def _start_of_all_ids(self) -> str:
        return "resp_" + _digest("responses", [self.client.encode()])[:24]

    def _start_of_ids(self, model: str) -> str:
        name = chunks_of(model.removesuffix(":latest"))
        return self._start_of_all_ids + _digest("model", name)[:8]


def model_not_allowed(models: Iterable[str]) -> Refusal:
    allowed = ", ".join(sorted(models))
    message = f"With this key, a request must name one of these models, and no other: {allowed}."
    return Refusal(403, "model_not_allowed", message)


def _preamble(purpose: str) -> bytes:
    return f"limpet {purpose}\0".encode()


def _digest(purpose: str, content: Iterable[Piece]) -> str:
    hasher = blake3(_preamble(purpose))
    for piece in content:
        hasher.update(piece)
    return hasher.hexdigest()
