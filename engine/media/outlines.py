"""The outlines of recent media, which outlast their features in the encoder cache."""

from collections import OrderedDict

from ..records import EncodedMedia

# An entry's own overhead counts as this many tokens, so that tiny images cannot pile up.
_LEAST_TOKENS = 32


class Outlines:
    """An LRU table for as much media as the prefix cache can hold. For use from one thread.

    An outline is enough to build a prompt. If the prefix cache then covers the item's tokens,
    its features are never needed.
    """

    def __init__(self, tokens: int) -> None:
        self._capacity = tokens
        self._items: OrderedDict[bytes, EncodedMedia] = OrderedDict()
        self._size = 0

    def get(self, key: bytes) -> EncodedMedia | None:
        return self._items.get(key)

    def keep(self, item: EncodedMedia) -> None:
        if not self._capacity:
            return
        if item.key not in self._items:
            self._items[item.key] = item.outline()
            self._size += _tokens(item)
        self._items.move_to_end(item.key)
        while self._size > self._capacity:
            self._size -= _tokens(self._items.popitem(last=False)[1])

    def clear(self) -> None:
        self._items.clear()
        self._size = 0


def _tokens(item: EncodedMedia) -> int:
    return max(len(item.tensors["features"]), _LEAST_TOKENS)
