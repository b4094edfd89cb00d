"""The simplest engine model: every image costs the same, and any cached image is a hit."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from .clock import Clock
from .engine import Job


class ImageCache:
    """Remembers the images used last, and counts its hits."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.hits = self.queries = 0
        self._images: OrderedDict[Hashable, None] = OrderedDict()

    def count_misses(self, images: Iterable[Hashable]) -> int:
        """Looks up one request's images, and caches those that missed."""
        images = list(images)
        misses = sum(image not in self._images for image in set(images))
        for image in images:
            self._images[image] = None
            self._images.move_to_end(image)
        while len(self._images) > self.capacity:
            self._images.popitem(last=False)
        self.queries += len(images)
        self.hits += len(images) - misses
        return misses


@dataclass(frozen=True)
class Costs:
    """The seconds that an engine's work takes. Prefills take turns, while decodes overlap."""

    prefill: float = 0.020
    per_miss: float = 0.120
    per_token: float = 0.001

    def faster(self, times: float) -> "Costs":
        return Costs(self.prefill / times, self.per_miss / times, self.per_token / times)

    def of_prefill(self, misses: int) -> float:
        return self.prefill + misses * self.per_miss


class ImageEngine:
    """An LRU of images, in front of one prefill at a time. It has no metrics.

    `hits` and `queries` count images.
    """

    def __init__(self, clock: Clock, speed: float = 1, images: int = 48) -> None:
        self.cache = ImageCache(images)
        self.work_seconds = 0.0
        self.hits = self.queries = 0
        self._clock = clock
        self._costs = Costs().faster(speed)
        self._prefilling_until = 0.0

    def submit(self, job: Job) -> None:
        images = (part.media for part in job.request.parts if part.media is not None)
        prefill = self._costs.of_prefill(self.cache.count_misses(images))
        self.hits, self.queries = self.cache.hits, self.cache.queries
        self.work_seconds += prefill
        self._prefilling_until = first_token = (
            max(self._clock.now, self._prefilling_until) + prefill
        )
        end = first_token + job.request.answer_tokens * self._costs.per_token
        self._clock.call_at(first_token, job.on_first_token)
        self._clock.call_at(end, job.on_end)

    def gauges(self) -> None:
        return None
