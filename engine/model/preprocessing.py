"""From a file to the vision encoder's input, and what that will cost, known beforehand."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from ..errors import MediaError, StartupError, one_line
from ..media.frames.timeline import Timeline
from ..media.image_formats.lazy_image import MAX_PIXELS
from ..media.images import decode_image, image_size
from ..media.sources import FrameFiles
from ..media.videos import Video
from ..records import FrameOptions, Kind, MediaFile, PreparedMedia
from .frame_sampling import FrameSampler, Sample
from .loading import LoadedModel
from .processor_options import options_by_kind

_TEXT_OUTPUTS = {
    "attention_mask",
    "input_ids",
    "mm_token_type_ids",
    "text_replacement_offsets",
    "token_type_ids",
}

_Options = dict[str, Any]


@dataclass(frozen=True)
class TokenBounds:
    """How many tokens an item will take in a prompt."""

    least: int
    most: int

    @classmethod
    def around(cls, features: int, frames: int = 1) -> "TokenBounds":
        """A processor predicts feature tokens only, so `most` allows for markers and captions."""
        return cls(features, 2 * features + 32 * frames + 96)


class Preprocessor:
    """Runs the model's processor on one item at a time, so that any request can reuse a result."""

    def __init__(self, model: LoadedModel) -> None:
        self._processor = model.processor
        self.options = options_by_kind(model.processor, model.family.kinds, model.processor_kwargs)
        self._try_options()

    def measure(self, file: MediaFile) -> TokenBounds:
        """Refuse or size up a file by its headers, and by no more than a video's first frame."""
        options = self._options_of(file)
        if file.kind == "image":
            return self._measure_image(*image_size(file.data), options)
        video, sample = self._sample(file, options)
        return self._measure_video(sample.metadata(video.width, video.height), options)

    def prepare(self, file: MediaFile) -> PreparedMedia:
        options = self._options_of(file)
        if file.kind == "image":
            output = self._process_image(decode_image(file.data), options)
        else:
            video, sample = self._sample(file, options)
            frames = torch.from_numpy(video.decode(sample.ticks))
            metadata = sample.metadata(video.width, video.height)
            output = self._process_video(frames, metadata, options)
        [[placeholder]] = output["text_replacement_offsets"]
        inputs = {name: torch.as_tensor(output[name]) for name in output.keys() - _TEXT_OUTPUTS}
        return PreparedMedia(file.key, file.kind, placeholder["replacement"], inputs)

    def _options_of(self, file: MediaFile) -> _Options:
        return dict(self.options[file.kind] if file.options is None else file.options)

    def _measure_image(self, width: int, height: int, options: _Options) -> TokenBounds:
        # Scaling by the short side alone (LLaVA's way) makes gigabytes of a thin strip.
        size = self._processor.image_processor._merge_and_standardize_kwargs(**options)["size"]
        short_side = 0 if size.longest_edge else size.shortest_edge or 0
        if short_side**2 * max(width, height) > MAX_PIXELS * min(width, height):
            raise MediaError(
                "the model cannot take this image "
                f"(its aspect ratio must be under {MAX_PIXELS // short_side**2})"
            )
        with _blaming("image"):
            [features] = self._processor._get_num_multimodal_tokens(
                image_sizes=[(height, width)], images_kwargs=options
            ).num_image_tokens
        # Gemma 3 leaves its optional crops out of the count.
        crops = options.get("pan_and_scan_max_num_crops", 4) * bool(options.get("do_pan_and_scan"))
        return TokenBounds(features, TokenBounds.around(features).most * (1 + crops))

    def _measure_video(self, metadata: VideoMetadata, options: _Options) -> TokenBounds:
        frames = len(metadata.frames_indices or [])
        with _blaming("video"):
            [features] = self._processor._get_num_multimodal_tokens(
                video_sizes=[(frames, metadata.height, metadata.width)],
                videos_kwargs=options,
            ).num_video_tokens
        return TokenBounds.around(features, frames)

    def _sample(self, file: MediaFile, options: _Options) -> tuple[Video, Sample]:
        lengths = file.lengths if isinstance(file, FrameFiles) else ()
        video = Video(file.data, lengths)
        sampler = FrameSampler(self._processor.video_processor)
        choose = sampler.from_list if lengths else sampler.from_file
        with _blaming("video"):
            sample = choose(video.timeline, options, file.frame_options)
        video.check_sample(sample.ticks)
        return video, sample

    def _process_image(self, image: Image.Image, options: _Options) -> Any:
        return self._process("image", images=[image], images_kwargs=options)

    def _process_video(
        self, frames: torch.Tensor, metadata: VideoMetadata, options: _Options
    ) -> Any:
        options = options | {
            "do_sample_frames": False,
            "video_metadata": [metadata],
            "input_data_format": "channels_first",
        }
        return self._process("video", videos=[frames], videos_kwargs=options)

    def _process(self, kind: Kind, **arguments: object) -> Any:
        with _blaming(kind):
            return self._processor(
                text=getattr(self._processor, f"{kind}_token"),
                return_text_replacement_offsets=True,
                return_tensors="pt",
                **arguments,
            )

    def _try_options(self) -> None:
        """Runs dummy media through the processor, which checks its options only when it runs."""
        side = 64
        try:
            if options := self.options["image"]:
                self._process_image(Image.new("RGB", (side, side)), options)
                self._measure_image(side, side, options)
            if options := self.options.get("video", {}):
                metadata = VideoMetadata(2, 1, side, side, duration=2, frames_indices=[0, 1])
                frames = torch.zeros(2, 3, side, side, dtype=torch.uint8)
                self._process_video(frames, metadata, options)
                sampler = FrameSampler(self._processor.video_processor)
                sample = sampler.from_file(Timeline.constant(10_000, 25), options, FrameOptions())
                self._measure_video(sample.metadata(side, side), options)
        except Exception as error:
            cause = one_line(error.__cause__ or error)
            raise StartupError(f"--mm-processor-kwargs: {cause}") from error


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Reports a processor's error as the file's fault, since the options have been checked."""
    try:
        yield
    except (ValueError, ZeroDivisionError) as error:
        raise MediaError(f"the model cannot take this {what} ({one_line(error)})") from error
