"""Chooses the key that decides a request's home engine: its session, text or one of its images.

The choice uses a bounded history of recent images, which is safe to lose. Routers that have seen
similar traffic choose the same key.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nsmallest
from math import exp

from ..media.blocks import Block
from ..media.hints import RoutingHints
from .policy import Reason

CAPACITY = 32_768  # images in the history
_COMMON_AT_LEAST = 12  # recent uses, below which nothing counts as common
_WINDOW_PER_ENGINE = 64  # in requests
_SHORTEST_WINDOW = 512  # in requests
LONG_TEXT = 200  # tokens; a shorter text costs too little to decide a request's place
_IMAGES_TRACKED = 64  # per request, so that a huge request cannot wipe the history
_SPREAD_IS_FOLLOWED_FOR = 4096  # requests


@dataclass(slots=True)
class ImageRecord:
    """How often one image was seen lately, beside which others, and where it went."""

    key: int
    anchor: int  # the smallest key seen in a request with it, which stands for its document
    last_seen: int = 0
    uses: float = 0.0  # recent requests that held it, decayed exponentially
    leads: float = 0.0  # recent requests that it was the anchor of, decayed likewise
    engine: str | None = None  # where it was last sent
    spread_at: int | None = None  # when it was first seen, if it then went away from its home


class ImageHistory:
    """An LRU of `ImageRecord`s. Its time is a count of requests, so it needs no clock."""

    def __init__(self) -> None:
        self.now = 0
        self._records: OrderedDict[int, ImageRecord] = OrderedDict()
        self.requests = 0.0  # the number of recent requests, decayed like an image's `uses`
        self.window = _SHORTEST_WINDOW
        self._common_from = float(_COMMON_AT_LEAST)

    def tick(self, fleet_size: int) -> None:
        """Counts one request."""
        self.now += 1
        self.window = max(_SHORTEST_WINDOW, _WINDOW_PER_ENGINE * fleet_size)
        self.requests = self.requests * exp(-1 / self.window) + 1
        self._common_from = max(_COMMON_AT_LEAST, self.requests / (2 * fleet_size))

    def see(self, keys: Sequence[int]) -> list[ImageRecord]:
        """Counts the current request's images."""
        records = [self.touch(key) for key in keys]
        for record in records:
            record.uses += 1
        return records

    def touch(self, key: int) -> ImageRecord:
        """Finds or makes the key's record, and decays its counts to the present."""
        record = self._records.get(key)
        if record is None:
            record = ImageRecord(key, anchor=key)
            self._records[key] = record
            if len(self._records) > CAPACITY:
                self._records.popitem(last=False)
        else:
            self._records.move_to_end(key)
            fading = exp((record.last_seen - self.now) / self.window)
            record.uses *= fading
            record.leads *= fading
        record.last_seen = self.now
        return record

    def is_common(self, count: float) -> bool:
        """Whether this many recent requests are over half of an engine's fair share."""
        return count > self._common_from


@dataclass(slots=True)
class Affinity:
    """A request's key, and the engine to prefer to that key's home, if there is one."""

    key: int
    reason: Reason
    images: Sequence[ImageRecord] = ()  # its images, less those that many requests share
    follow: str | None = None  # the engine that most of its images were last sent to


def find_affinity(
    hints: RoutingHints, history: ImageHistory, rest: Sequence[Block], rest_is_known: bool
) -> Affinity | None:
    """Returns the request's key, or None if it has nothing to be placed by.

    `rest` is the prompt after the prefix that many requests share, and `rest_is_known` says whether
    this router has sent its first block before.
    """
    if hints.session is not None:
        return Affinity(hints.session, Reason.SESSION)
    long_text = _opening_long_text(hints, rest, rest_is_known)
    if hints.media:
        affinity = _by_media(hints, history)
        # A text that is seen only once must not take an image from its home.
        if long_text is not None and rest_is_known:
            return Affinity(long_text, Reason.CONVERSATION, affinity.images)
        return affinity
    if hints.cache_key is not None:
        return Affinity(hints.cache_key, Reason.SESSION)
    key = hints.opening_text if long_text is None else long_text
    return None if key is None else Affinity(key, Reason.CONVERSATION)


def _opening_long_text(hints: RoutingHints, rest: Sequence[Block], is_known: bool) -> int | None:
    """The key of a manual, a few-shot prompt or a long question that comes before any image.

    A system prompt must have been seen before, since it may hold the time or be everyone's.
    """
    place = len(hints.blocks) - len(rest)
    opening = hints.opening_blocks
    is_in_opening = place < opening.stop and (is_known or place >= opening.start)
    if is_in_opening and rest[0].media is None and rest[0].tokens >= LONG_TEXT:
        return rest[0].key
    return None


def _by_media(hints: RoutingHints, history: ImageHistory) -> Affinity:
    seen = history.see(nsmallest(_IMAGES_TRACKED, hints.media))
    # Ignore very common images, such as a logo, since every engine will soon have them cached.
    images = [image for image in seen if not history.is_common(image.uses)] or seen
    affinity = Affinity(images[0].key, Reason.HOME, images)

    if hints.is_follow_up:
        if opening := [image.key for image in images if image.key in hints.opening_media]:
            affinity.key = opening[0]
        elif hints.opening_text is not None:
            affinity.key = hints.opening_text
            affinity.reason = Reason.CONVERSATION
    elif len(images) > 1 and (anchor := _anchor(images, history)) != affinity.key:
        affinity.key = anchor
        affinity.reason = Reason.GROUPED

    known = [image for image in images if image.engine is not None]
    if known and (len(known) < len(images) or hints.is_follow_up or _was_spread(known, history)):
        affinity.follow = Counter(image.engine for image in known).most_common(1)[0][0]
    return affinity


def _anchor(images: Sequence[ImageRecord], history: ImageHistory) -> int:
    """Returns a key that all the pages of one document come to share, in every router.

    An image's anchor is the smallest key that it has shared a request with. Anchors are not passed
    on from image to image, or one stray request would join two documents for good.
    """
    smallest = images[0].key
    anchor, votes = Counter(image.anchor for image in images).most_common(1)[0]
    for image in images:
        image.anchor = min(image.anchor, smallest)
    if anchor >= smallest or 2 * votes <= len(images):
        return smallest
    leader = history.touch(anchor)
    leader.leads += 1
    # An anchor that leads very many requests joins unrelated images, so it is not a document.
    return smallest if history.is_common(leader.leads) else anchor


def _was_spread(images: Sequence[ImageRecord], history: ImageHistory) -> bool:
    since = history.now - _SPREAD_IS_FOLLOWED_FOR
    return any(image.spread_at is not None and image.spread_at > since for image in images)
