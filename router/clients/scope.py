"""The names under which engines know one client's things.

Each is a cryptographic digest of the client's name or group and of what the client sent. So all
routers agree on it, a new key changes nothing, and no value that a client can send leads to
another's. None of these names is a secret, since a client that sends one gets it digested again.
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
# In vLLM's terms, where the least goes first and the default is 0. A `high` key has no bound.
_FOREMOST = {Priority.NORMAL: 0, Priority.LOW: 1}


@dataclass(frozen=True)
class Scope:
    """One client's place among the others."""

    client: str
    cache_group: str | None
    priority: Priority
    is_alone: bool  # its cache group is the only one, so there is nobody to hide its media from
    models: frozenset[str] | None = None  # None allows any

    @property
    def needs_salt(self) -> bool:
        return self.cache_group != UNSCOPED

    @property
    def needs_isolation(self) -> bool:
        """Whether its requests must stay out of the caches that no salt reaches.

        Those can serve one group without a leak, but not two.
        """
        return self.needs_salt and not self.is_alone

    @cached_property
    def salt(self) -> str | None:
        """For a request that brings none of its own."""
        return self.name("salt", ()) if self.needs_salt else None

    def name(self, kind: str, content: Iterable[Piece]) -> str:
        """Its group's name for a salt, a uuid or a file."""
        group = f"group {self.cache_group}" if self.cache_group else f"client {self.client}"
        return _digest(f"{kind} of {group}", content)

    def has_unlisted_tag(self, names: Iterable[str | None]) -> bool:
        """Whether any of them ends in `:latest`, and is not among its models in just that form."""
        tagged = {name for name in names if name and name.endswith(":latest")}
        return self.models is not None and not tagged <= self.models

    def cap_priority(self, asked: object) -> object:
        """What is left of a request's own vLLM priority. Engines read "-5" and -5.0 as -5 too."""
        if (foremost := _FOREMOST.get(self.priority)) is None:
            return asked
        try:
            return max(int(asked), foremost) if isinstance(asked, int | float | str) else foremost
        except (ValueError, OverflowError):
            return foremost

    def new_response_id(self, model: str | None, chosen: str | None) -> str:
        """The id says whose response it is, so that any router can tell, with nothing stored."""
        own_part = _digest("response", chunks_of(chosen))[:32] if chosen else token_hex(16)
        return self._start_of_ids(model or "") + own_part

    def for_model(self, response_id: str, model: str) -> str:
        """The id that the same response has if another model makes it."""
        start = self._start_of_ids(model)
        return start + response_id[len(start) :]

    def owns_response(self, response_id: str, models: Collection[str] | None) -> bool:
        """With `models`, only the responses that one of those has made."""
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


def _digest(purpose: str, content: Iterable[Piece]) -> str:
    hasher = blake3(f"limpet {purpose}\0".encode())
    for piece in content:
        hasher.update(piece)
    return hasher.hexdigest()
