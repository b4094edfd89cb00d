"""All of the router's own keys at one moment, and what each entitles its holder to."""

from collections import Counter
from typing import NamedTuple

from pydantic import SecretStr

from ..config.client_keys import NamedKeys
from ..config.settings import RouterSettings
from ..placement.priority import RANKS, Priority
from .client import ANONYMOUS
from .keys import digest


class Holder(NamedTuple):
    """A client's settings. It is a plain tuple, so that thousands are quick to send to a worker."""

    name: str
    priority: Priority = Priority.NORMAL
    weight: float = 1
    models: frozenset[str] | None = None
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None
    cache_group: str | None = None


class Keyring:
    """Holds digests and no key. It never changes, so it can be built outside the event loop."""

    def __init__(self, settings: RouterSettings, named: NamedKeys | None = None) -> None:
        """`named` is None for settings that do not speak of any client."""
        entries = named or {}
        self.asks_for_key = bool(settings.api_key) or named is not None
        self.names = [entry.name for entry in entries.values()]
        self.holders = {_digest(key): Holder(ANONYMOUS.name) for key in settings.api_key}
        for key, entry in entries.items():
            self.holders[_digest(key)] = Holder(*(getattr(entry, each) for each in Holder._fields))

        operators = [key for key in (settings.admin_key, settings.metrics_key) if key]
        self.admin = _digest(settings.admin_key) if settings.admin_key else None
        self.operators = set(map(_digest, operators))
        self.lengths = set(map(len, [*settings.api_key, *entries, *operators]))

        groups = {each.cache_group or f"client {each.name}" for each in entries.values()}
        self.has_one_group = len(groups) + bool(settings.api_key) <= 1
        self._priorities = Counter(each.priority for each in set(self.holders.values()))

    def has_rivals(self, priority: Priority) -> bool:
        """Whether a client of that priority is not the only one who has it or a higher one."""
        counts = self._priorities.items()
        return sum(count for each, count in counts if RANKS[each] <= RANKS[priority]) > 1


def _digest(key: SecretStr) -> bytes:
    return digest(key.get_secret_value())
