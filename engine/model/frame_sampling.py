"""Chooses the frames of a video that the model sees."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from transformers.video_utils import VideoMetadata

from ..media.frames.timeline import Timeline

# For a processor with no rate of its own (Qwen2-VL's), which would otherwise keep every frame.
DEFAULT_FPS = 2

_Options = Mapping[str, Any]


class FrameSampler:
    """Asks the model's processor, and gives its options one meaning where families differ."""

    def __init__(self, video_processor: Any) -> None:
        self._processor = video_processor
        # SmolVLM always goes by a rate, and has no `max_frames`: its `num_frames` is that.
        self._needs_rate = "max_frames" not in video_processor.valid_kwargs.__annotations__

    def choose(self, timeline: Timeline, options: _Options, is_sampled: bool = False) -> list[int]:
        """Ticks of `timeline`. A video that `is_sampled` is thinned only if the options say so."""
        if options.get("do_sample_frames", True):
            ticks = self._sample(timeline, options, is_sampled)
        else:
            ticks = timeline.first_ticks()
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
