"""From a video's bytes to the RGB frames that a player would show at chosen times."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .frames import limits
from .frames.lists import FrameList
from .frames.timeline import Timeline
from .frames.tracks import Track
from .frames.webp import AnimatedWebp, is_animated_webp
from .transparency import flatten


class _Source(Protocol):
    """One way to store a video. Its frames are numbered in the order in which they are shown."""

    size: tuple[int, int]
    timeline: Timeline

    def check(self, numbers: Collection[int]) -> None:
        """Refuses what the headers show to be too much work, or wrong."""

    def pictures(self, numbers: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        """Each of these frames once, at `size`, in RGB or RGBA."""


class Video:
    """A video at its displayed size and a constant rate. An index is a tick of its `timeline`."""

    def __init__(self, data: bytes, frame_lengths: Sequence[int] = ()) -> None:
        """`data` is one file, or image files of `frame_lengths` bytes, end to end."""
        self._source: _Source
        if frame_lengths:
            self._source = FrameList(data, frame_lengths)
        else:
            self._source = AnimatedWebp(data) if is_animated_webp(data) else Track(data)
        self.width, self.height = self._source.size
        self.timeline = self._source.timeline
        self.frame_count, self.fps = self.timeline.length, self.timeline.fps

    def check_sample(self, indices: Sequence[int]) -> None:
        """Refuse frames that would cost too much memory or time."""
        limits.check_sample_size(len(indices), self.width, self.height)
        self._source.check(set(map(self.timeline.frame_at, indices)))

    def decode(self, indices: Sequence[int]) -> NDArray[np.uint8]:
        """The frames at `indices`, as an array of frame, channel, row and column."""
        rows = defaultdict(list)
        for row, index in enumerate(indices):
            rows[self.timeline.frame_at(index)].append(row)
        sample = np.empty((len(indices), 3, self.height, self.width), np.uint8)
        for number, picture in self._source.pictures(rows.keys()):
            sample[rows[number]] = np.asarray(flatten(picture)).transpose(2, 0, 1)
        return sample
