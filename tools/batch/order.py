"""The order in which requests reuse the most: those that share a piece run side by side.

Each request joins the group of one of its pieces, by the rule that the router's queue also uses.
This keeps a million requests' pieces in little memory. Nothing here does I/O.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from limpet.router.media.blocks import Block, read_blocks
from limpet.router.media.hints import RoutingHints, read_hints
from limpet.router.media.parts import MediaFinder
from limpet.router.media.sizes import BYTES_PER_TEXT_TOKEN, Kind
from limpet.router.media.skeleton import Skeleton
from limpet.router.placement.affinity import LONG_TEXT
from limpet.router.placement.pieces import anchor_of, pieces_of

ALONE = 0  # the group of the requests that share nothing
_BUCKETS = 64  # keys are counted a bucket at a time, or the count would outweigh all else
_LARGE_BODY = 2**15  # bytes


def hints_for_order(body: dict[str, Any], text: bytes, keys: dict[str, int]) -> RoutingHints:
    """As much of the router's hints as the order needs, which takes far less time than all of them.

    `text` is the body's JSON. `keys` has the file's key for each URL that stands in for a file, so
    that a file is one image, by path or inline.
    """
    # The router's way of hashing inline media without a copy pays only in a large body.
    is_read_whole = len(text) > _LARGE_BODY or "cache_salt" in body
    skeleton = Skeleton(text if is_read_whole else b"")
    skeleton.media_keys = keys
    if is_read_whole:
        return read_hints(skeleton)
    finder = MediaFinder(skeleton, None)
    media = finder.find_in_request(body)
    if len(text) >= LONG_TEXT * BYTES_PER_TEXT_TOKEN:
        blocks, _, _ = read_blocks(body, skeleton, finder, media)
    else:  # No text in it is long enough to be a piece, so only its size matters.
        words = Block(0, Kind.TEXT, len(text) // (2 * BYTES_PER_TEXT_TOKEN))
        blocks = (*[Block(item.key, *item.size, item.key) for item in media], words)
    hints = RoutingHints(tuple({item.key: None for item in media}), body.get("model") or None)
    hints.blocks = blocks
    if named := [item for item in media if item.has_uuid]:
        hints.uuids = tuple(item.key for item in named)
        hints.bare_uuids = tuple(item.key for item in named if not item.has_payload)
    return hints


class Order:
    """Takes the requests of a job one by one, and keeps 13 bytes for each of their pieces."""

    def __init__(self) -> None:
        self._keys, self._tokens, self._is_image = array("Q"), array("I"), bytearray()
        self._ends = array("Q", [0])  # of each request's pieces
        self._all_tokens = 0
        self.groups = array("I")  # each request's, once it is planned

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, hints: RoutingHints) -> None:
        for key, tokens, is_image in pieces_of(hints):
            self._keys.append(key)
            self._tokens.append(min(tokens, 2**31))
            self._is_image.append(is_image)
        self._ends.append(len(self._keys))
        self._all_tokens += hints.tokens

    def planned(self) -> "array[int]":
        """The requests' numbers. The largest groups go first, so that small ones even out the end.

        Groups of one size keep the order of the file, and so does a job in which nothing repeats.
        """
        uses = {key: count for each in _counts(self._keys) for key, count in each if count > 1}
        groups: dict[int, list[int]] = {}
        alone = array("I")
        for number in range(len(self)):
            if (anchor := self._anchor(number, uses)) is None:
                alone.append(number)
            else:
                groups.setdefault(anchor, []).append(number)
        order, self.groups = array("I"), array("I", [ALONE]) * len(self)
        for name, group in enumerate(sorted(groups.values(), key=len, reverse=True), ALONE + 1):
            for number in group:
                self.groups[number] = name
            order.extend(sorted(group, key=lambda number: self._shared_keys(number, uses)))
        return order + alone

    def distinct_images(self) -> int:
        images = (key for key, is_image in zip(self._keys, self._is_image, strict=True) if is_image)
        return sum(1 for each in _counts(images) for _ in each)

    def encodings(self, order: Iterable[int], held: int) -> int:
        """How many images a cache that holds so many would have to encode, in that order."""
        cache, misses = OrderedDict[int, None](), 0
        for piece in (piece for number in order for piece in self._pieces(number)):
            if self._is_image[piece]:
                misses += cache.pop(key := self._keys[piece], True) is True
                cache[key] = None
                if len(cache) > held:
                    cache.popitem(last=False)
        return misses

    def _pieces(self, number: int) -> range:
        return range(self._ends[number], self._ends[number + 1])

    def _anchor(self, number: int, uses: dict[int, int]) -> int | None:
        own = slice(self._ends[number], self._ends[number + 1])
        if own.stop - own.start == 1:  # which leaves nothing to choose
            return key if (key := self._keys[own.start]) in uses else None
        are_images = map(bool, self._is_image[own])
        pieces = zip(self._keys[own], self._tokens[own], are_images, strict=True)
        return anchor_of(pieces, lambda key: uses.get(key, 0), len(self), self._all_tokens)

    def _shared_keys(self, number: int, uses: dict[int, int]) -> bytes:
        """Sorted by these, a group's requests lie beside those that they share the most with."""
        keys = self._keys[self._ends[number] : self._ends[number + 1]]
        return array("Q", filter(uses.__contains__, keys)).tobytes()


def _counts(keys: Iterable[int]) -> Iterator[Iterable[tuple[int, int]]]:
    buckets = [array("Q") for _ in range(_BUCKETS)]
    for key in keys:
        buckets[key % _BUCKETS].append(key)
    return (Counter(bucket).items() for bucket in buckets)
