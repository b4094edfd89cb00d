"""Vision-encoder outputs, kept under a byte budget."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ..metrics import Metrics
from ..records import EncodedMedia


class EncoderCache:
    """Evicts the least recently used item that is not pinned. For use from one thread."""

    def __init__(self, capacity: int, metrics: Metrics) -> None:
        self._capacity = capacity
        self._metrics = metrics
        self._items: OrderedDict[bytes, EncodedMedia] = OrderedDict()
        self._pins: Counter[bytes] = Counter()
        self._size = 0
        metrics.cache_capacity.set(capacity)
        metrics.cache_bytes.set_function(lambda: self._size)
        metrics.cache_items.set_function(lambda: len(self._items))

    def get(self, key: bytes) -> EncodedMedia | None:
        if key in self._items:
            self._items.move_to_end(key)
        return self._items.get(key)

    def put(self, item: EncodedMedia) -> None:
        """Keep `item` if room can be made for it. If not, nothing is evicted."""
        if item.key in self._items:
            return
        victims = self._victims(self._size + item.nbytes - self._capacity)
        if victims is None:
            return
        for key in victims:
            self._size -= self._items.pop(key).nbytes
        self._metrics.cache_evictions.inc(len(victims))
        self._items[item.key] = item
        self._size += item.nbytes

    def clear(self) -> None:
        self._items.clear()
        self._size = 0

    @contextmanager
    def pinned(self, keys: Iterable[bytes]) -> Iterator[None]:
        """Shield `keys` from eviction, whether they are here now or arrive later."""
        pins = Counter(keys)
        self._pins += pins
        try:
            yield
        finally:
            self._pins -= pins

    def _victims(self, excess: int) -> list[bytes] | None:
        """The oldest unpinned keys that free `excess` bytes, or None if they cannot."""
        victims = []
        for key, item in self._items.items():
            if excess <= 0:
                break
            if key not in self._pins:
                victims.append(key)
                excess -= item.nbytes
        return victims if excess <= 0 else None
