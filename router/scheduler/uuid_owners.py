"""Which engine has the media of a `uuid`. It is a guess: on a miss, the others are tried."""

from collections import OrderedDict
from typing import NamedTuple

from ..media.hints import RoutingHints
from ..placement.pinned import PinnedToKey

_CAPACITY = 16_384
_LEARNED_AT_ONCE = 64  # so that one huge request cannot wipe the rest


class _Owner(NamedTuple):
    """The engine that last answered about a uuid, and whether another did before it."""

    engine: str
    is_shared: bool


class UuidOwners:
    """An LRU of the engines that answered requests with uuids. It is safe to lose."""

    def __init__(self) -> None:
        self._owners: OrderedDict[int, _Owner] = OrderedDict()

    def learn(self, hints: RoutingHints, engine: str) -> None:
        for key in hints.uuids[-_LEARNED_AT_ONCE:]:
            known = self._owners.pop(key, _Owner(engine, is_shared=False))
            self._owners[key] = _Owner(engine, known.is_shared or known.engine != engine)
            if len(self._owners) > _CAPACITY:
                self._owners.popitem(last=False)

    def pin(self, hints: RoutingHints) -> PinnedToKey:
        """For a request that leaves payloads out. A uuid that many engines have says least."""
        owners = {key: self._owners.get(key) for key in hints.bare_uuids}
        telling = [key for key, owner in owners.items() if not (owner and owner.is_shared)]
        # The key that would have placed the request with its payloads comes first.
        keys = sorted(telling or owners, key=lambda key: (key not in hints.opening_media, key))
        known = (owner.engine for key in keys if (owner := owners[key]))
        return PinnedToKey(keys[0], owner=next(known, None))
