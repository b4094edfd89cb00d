"""Chooses the frames of a video that the model sees."""

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from transformers.video_utils import VideoMetadata

from ..errors import MediaError
from ..media.frames.timeline import Timeline
from ..records import FrameOptions

# For a processor with no rate of its own (Qwen2-VL's), which would otherwise keep every frame.
DEFAULT_FPS = 2

_Options = Mapping[str, Any]


class Sample(NamedTuple):
    """The frames to decode, and what the model is told of the video that they come from."""

    ticks: list[int]  # on the timeline of what was sent
    places: list[int]  # of the same frames, in a video of `length` frames at `fps`
    length: int
    fps: float
    duration: float

    def metadata(self, width: int, height: int) -> VideoMetadata:
        return VideoMetadata(
            self.length, self.fps, width, height, self.duration, frames_indices=self.places
        )


class FrameSampler:
    """Asks the model's processor, and gives its options one meaning where families differ."""

    def __init__(self, video_processor: Any) -> None:
        self._processor = video_processor
        # SmolVLM always goes by a rate, and has no `max_frames`: its `num_frames` is that.
        self._needs_rate = "max_frames" not in video_processor.valid_kwargs.__annotations__

    def from_file(self, timeline: Timeline, options: _Options, asked: FrameOptions) -> Sample:
        if asked.num_frames or asked.fps:
            ticks = self._spread(timeline, options, asked)
        else:
            ticks = self._choose(timeline, options, is_sampled=False)
        ticks = self._padded(ticks, options)
        return Sample(ticks, ticks, timeline.length, timeline.fps, timeline.length / timeline.fps)

    def from_list(self, timeline: Timeline, options: _Options, asked: FrameOptions) -> Sample:
        """A client has sampled the list already, so it is thinned only if the options say so."""
        count = min(timeline.length, asked.num_frames or timeline.length)
        places = asked.frames_indices or range(count)
        if len(places) != count:
            raise MediaError(f"frames_indices has {len(places)} entries, for {count} frames")
        if (asked.total_num_frames or count) < count:
            raise MediaError(f"total_num_frames is less than the {count} frames of the list")
        length = asked.total_num_frames or max(count, max(places) + 1)
        fps = asked.fps or timeline.fps
        listed = Timeline.constant(count, fps * count / max(length, max(places) + 1))
        ticks = self._choose(listed, options, is_sampled=not asked.do_sample_frames)
        ticks = self._padded(ticks, options)
        duration = asked.duration or length / fps
        return Sample(ticks, [places[tick] for tick in ticks], length, fps, duration)

    def _spread(self, timeline: Timeline, options: _Options, asked: FrameOptions) -> list[int]:
        """Takes frames at even steps, from the first to the last, as vLLM's video loader does."""
        count = min(timeline.length, asked.num_frames or timeline.length)
        if asked.fps:
            count = min(count, int(timeline.length / timeline.fps * asked.fps))
        # A limit in the processor's options still holds, since it may be the operator's ceiling.
        if any(options.get(name) for name in ("fps", "num_frames")):
            count = min(count, len(self._choose(timeline, options, is_sampled=False)))
        count = min(count, options.get("max_frames") or count)
        ticks: list[int] = np.linspace(0, timeline.length - 1, max(count, 1), dtype=int).tolist()
        return ticks

    def _choose(self, timeline: Timeline, options: _Options, is_sampled: bool) -> list[int]:
        if options.get("do_sample_frames", True):
            return self._sample(timeline, options, is_sampled)
        return timeline.first_ticks()

    def _padded(self, ticks: list[int], options: _Options) -> list[int]:
        # Qwen-VL reads frames in pairs, and takes no fewer than one pair.
        usual = getattr(self._processor, "temporal_patch_size", 1)
        least: int = options.get("temporal_patch_size") or usual
        return ticks + ticks[-1:] * (least - len(ticks))

    def _sample(self, timeline: Timeline, options: _Options, is_sampled: bool) -> list[int]:
        fps, count = options.get("fps"), options.get("num_frames")
        if is_sampled and not (fps and fps < timeline.fps):
            ticks, fps = timeline.first_ticks(), timeline.fps
        elif self._needs_rate:
            return self._ask(timeline, options, fps, count)
        elif not fps and (count or self._processor.num_frames):
            ticks, count = list(range(timeline.length)), count or self._processor.num_frames
        else:
            ticks = self._ask(timeline, options, fps or self._processor.fps or DEFAULT_FPS, None)

        # If those are too many, the most that is allowed is spread over the video instead.
        most = min(filter(None, (count, options.get("max_frames"), len(ticks))))
        if most == len(ticks):
            return ticks
        return self._ask(timeline, options, fps if self._needs_rate else None, most)

    def _ask(
        self, timeline: Timeline, options: _Options, fps: float | None, count: int | None
    ) -> list[int]:
        length = timeline.length
        if count:  # SmolVLM makes a list of that length, however few frames there are.
            count = min(count, max(length, self._processor.num_frames or 0))
        # Qwen3-VL reads its bounds from itself, and Qwen2-VL prefers its own count to any rate.
        sampler = copy(self._processor)
        for name in ("min_frames", "max_frames"):
            if options.get(name):
                setattr(sampler, name, options[name])
        if not self._needs_rate:
            sampler.num_frames = None

        metadata = VideoMetadata(length, timeline.fps, duration=length / timeline.fps)
        try:
            ticks = sampler.sample_frames(metadata, **{**options, "fps": fps, "num_frames": count})
        except ZeroDivisionError:  # Qwen2-VL has rounded down to no frames.
            return [0]
        # Its steps are not whole numbers, and rounding can add one more, at the very end.
        return [tick for tick in ticks.tolist() if tick < length] or [0]
