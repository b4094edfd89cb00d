"""Which key a request is placed by. Routers that have seen similar traffic choose the same."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nsmallest
from math import exp

from ..media.blocks import Block
from ..media.hints import RoutingHints
from .policy import Reason

# Part: What one router has lately seen of each image. It is bounded, private and safe to lose.
CAPACITY = 32_768
_COMMON_AT_LEAST = 12
_WINDOW_PER_ENGINE, _SHORTEST_WINDOW = 64, 512  # in requests


@dataclass(slots=True)
class ImageRecord:
    """How often one image was seen lately, beside which others, and where it went."""

    key: int
    anchor: int  # the smallest key seen in a request with it, which stands for its document
    last_seen: int = 0
    uses: float = 0.0  # recent requests that held it, decayed exponentially
    leads: float = 0.0  # the same, of requests that it was the anchor of
    engine: str | None = None  # where it was last sent
    spread_at: int | None = None  # when it was new, and sent to a quieter engine than its home


class ImageHistory:
    """An LRU of `ImageRecord`s. Its time is a count of requests, so it needs no clock."""

    def __init__(self) -> None:
        self.now = 0  # time is counted in requests
        self._records: OrderedDict[int, ImageRecord] = OrderedDict()
        self.requests = 0.0  # recent ones, decayed as every other count is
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
        """The key's record, with its counts faded to the present."""
        record = self._records.get(key)
        if record is None:
            record = self._records[key] = ImageRecord(key, anchor=key)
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


LONG_TEXT = 200  # tokens; a shorter text costs too little to decide a request's place
_IMAGES_TRACKED = 64  # of one request, so that a huge one cannot wipe the history
_SPREAD_IS_FOLLOWED_FOR = 4096  # requests


@dataclass(slots=True)
class Affinity:
    """A request's key, and the engine to prefer to that key's home, if there is one."""

    key: int
    reason: Reason
    images: Sequence[ImageRecord] = ()  # those that set it apart from other requests
    follow: str | None = None


def find_affinity(
    hints: RoutingHints, history: ImageHistory, rest: Sequence[Block], rest_is_known: bool
) -> Affinity | None:
    """`rest` is the prompt after the prefix that is common to many requests."""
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
    place, opening = len(hints.blocks) - len(rest), hints.opening_blocks
    is_in_opening = place < opening.stop and (is_known or place >= opening.start)
    if is_in_opening and rest[0].media is None and rest[0].tokens >= LONG_TEXT:
        return rest[0].key
    return None


def _by_media(hints: RoutingHints, history: ImageHistory) -> Affinity:
    seen = history.see(nsmallest(_IMAGES_TRACKED, hints.media))
    # Every engine will soon hold a logo or a start screen, so they say nothing of a place.
    images = [image for image in seen if not history.is_common(image.uses)] or seen
    affinity = Affinity(images[0].key, Reason.HOME, images)

    if hints.is_follow_up:
        if opening := [image.key for image in images if image.key in hints.opening_media]:
            affinity.key = opening[0]
        elif hints.opening_text is not None:
            affinity.key, affinity.reason = hints.opening_text, Reason.CONVERSATION
    elif len(images) > 1 and (anchor := _anchor(images, history)) != affinity.key:
        affinity.key, affinity.reason = anchor, Reason.GROUPED

    known = [image for image in images if image.engine is not None]
    if known and (len(known) < len(images) or hints.is_follow_up or _was_spread(known, history)):
        affinity.follow = Counter(image.engine for image in known).most_common(1)[0][0]
    return affinity


def _anchor(images: Sequence[ImageRecord], history: ImageHistory) -> int:
    """A key that all the pages of one document come to agree on, in every router.

    Only direct company counts, or one stray request would join two documents for good.
    """
    smallest = images[0].key
    anchor, votes = Counter(image.anchor for image in images).most_common(1)[0]
    for image in images:
        image.anchor = min(image.anchor, smallest)
    if anchor >= smallest or 2 * votes <= len(images):
        return smallest
    leader = history.touch(anchor)
    leader.leads += 1
    # Images that mix freely all end up with one anchor, and that is no document.
    return smallest if history.is_common(leader.leads) else anchor


def _was_spread(images: Sequence[ImageRecord], history: ImageHistory) -> bool:
    since = history.now - _SPREAD_IS_FOLLOWED_FOR
    return any(image.spread_at is not None and image.spread_at > since for image in images)
