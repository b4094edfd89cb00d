"""When each frame of a video is on screen."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from math import ceil

from ...errors import MediaError
from . import limits

# A rate counts as constant if it puts no frame further than this from its time, in seconds.
_JITTER = 0.05
# Matroska and FLV round times to milliseconds.
_ROUNDING = 0.001
# Ticks a second, when the rate varies. Prompts give times to a tenth of a second.
_SLOWEST, _FASTEST = 10, 240
_YEAR = 365 * 24 * 3600


class Timeline:
    """A video as `length` even ticks, `fps` to a second, which is all that a processor knows of.

    At a constant rate a tick is a frame. Otherwise a frame covers as many ticks as it lasts, so
    that even steps in ticks are even steps in time, and a tick over `fps` is a true timestamp.
    """

    def __init__(self, starts: Sequence[float], end: float, declared_fps: float = 0) -> None:
        """`starts` are the frames' times in seconds, in order, from 0."""
        if not _ROUNDING / 2 < end < _YEAR:
            raise MediaError("the video's timestamps are damaged")
        self._starts, end = starts, round(end, 9)  # Sums of durations gather rounding errors.
        rates = (fps for fps in (declared_fps, len(starts) / end) if _fits(fps, [*starts, end]))
        self.fps = next(rates, 0.0)
        self.length = len(starts)
        self._is_constant = bool(self.fps)
        if not self._is_constant:
            shortest = min(b - a for a, b in pairwise([*starts, end]) if b > a)
            enough = max(round(min(1 / shortest, _FASTEST)), _SLOWEST)
            self.fps = min(enough, limits.MAX_FRAMES / end)
            self.length = self._tick_from(end)

    @classmethod
    def constant(cls, count: int, fps: float) -> "Timeline":
        return cls([number / fps for number in range(count)], count / fps, fps)

    def frame_at(self, tick: int) -> int:
        if self._is_constant:
            return tick
        return bisect_right(self._starts, tick / self.fps + _ROUNDING) - 1

    def first_ticks(self) -> list[int]:
        """One tick for each frame: that at which it appears."""
        if self._is_constant:
            return list(range(self.length))
        return sorted({min(self._tick_from(start), self.length - 1) for start in self._starts})

    def _tick_from(self, time: float) -> int:
        return max(ceil((time - _ROUNDING / 2) * self.fps), 0)


def _fits(fps: float, times: Sequence[float]) -> bool:
    return fps > 0 and all(abs(time - n / fps) <= _JITTER for n, time in enumerate(times))
