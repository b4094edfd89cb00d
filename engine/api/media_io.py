"""vLLM's `media_io_kwargs`, which say how a request's videos are read."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import RequestError, unsupported
from ..media.frames.limits import MAX_LISTED_FRAMES
from ..records import FrameOptions

_LARGEST = 10**9
# This chooses one of vLLM's decoders, which all give the same frames.
_IGNORED = {"backend"}


class _Video(BaseModel):
    """The options under `video`. As in vLLM, a `num_frames` or `fps` of -1 sets no limit."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    num_frames: int = Field(default=-1, ge=-1, le=_LARGEST)
    fps: float = Field(default=-1, ge=-1, le=1000)
    frames_indices: list[Annotated[int, Field(ge=0, le=_LARGEST)]] = Field(
        default=[], max_length=MAX_LISTED_FRAMES
    )
    total_num_frames: int | None = Field(default=None, ge=1, le=_LARGEST)
    duration: float | None = Field(default=None, ge=0, le=_LARGEST)
    do_sample_frames: bool = False


def frame_options(asked: Mapping[str, Mapping[str, Any] | None]) -> FrameOptions:
    """Refuses any option that the engine would otherwise ignore, to the change of its answer."""
    given = {
        kind: {name: value for name, value in (options or {}).items() if value is not None}
        for kind, options in asked.items()
    }
    for kind, options in given.items():
        known = _Video.model_fields.keys() | _IGNORED if kind == "video" else set()
        if unknown := options.keys() - known:
            takes = ", ".join(sorted(_Video.model_fields))
            param = f"media_io_kwargs.{kind[:80]}.{min(unknown)[:80]}"
            raise unsupported(param, f"this engine takes only these, under video: {takes}")
    try:
        video = _Video.model_validate(given.get("video", {}))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = f"media_io_kwargs.video.{problem['loc'][0]}"
        raise RequestError(f"{param}: {problem['msg']}", param=param) from None
    return FrameOptions(
        num_frames=video.num_frames if video.num_frames > 0 else None,
        fps=video.fps if video.fps > 0 else None,
        frames_indices=tuple(video.frames_indices),
        total_num_frames=video.total_num_frames,
        duration=video.duration,
        do_sample_frames=video.do_sample_frames,
    )
