"""Animated WebP, which Pillow decodes and FFmpeg does not."""

import struct
from collections.abc import Collection, Iterator
from io import BytesIO
from itertools import accumulate

from PIL import Image

from ...errors import MediaError, one_line
from . import limits
from .timeline import Timeline

_HEADER_BYTES = 12
_FLAGS_OFFSET = 20
_ANIMATION_FLAG, _ALPHA_FLAG = 0x02, 0x10
# In milliseconds. Browsers slow down frames that ask for next to no time, as they do a GIF's.
_TOO_BRIEF, _SLOWED = 10, 100


def is_animated_webp(data: bytes) -> bool:
    is_extended = data.startswith(b"RIFF") and data[8:16] == b"WEBPVP8X"
    return is_extended and bool(_uint24(data, _FLAGS_OFFSET) & _ANIMATION_FLAG)


class AnimatedWebp:
    """Takes its size and times from the chunks' headers. Pillow must decode to tell a duration."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = _uint24(data, 24) + 1, _uint24(data, 27) + 1
        limits.check_frame_size(*self.size)
        *starts, end = (time / 1000 for time in accumulate(_durations(data), initial=0))
        if not starts:
            raise MediaError("the video has no frames")
        self.timeline = Timeline(starts, end)

    def check(self, numbers: Collection[int]) -> None:
        limits.check_decoding_work((max(numbers) + 1) * self.size[0] * self.size[1])

    def pictures(self, numbers: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        # Where opaque frames leave the canvas bare it is clear, but black to Pillow without this.
        data = bytearray(self._data)
        data[_FLAGS_OFFSET] |= _ALPHA_FLAG
        try:
            with Image.open(BytesIO(data), formats=["WEBP"]) as animation:
                for number in sorted(numbers):
                    animation.seek(number)
                    yield number, animation.copy()
        except (OSError, EOFError, ValueError) as error:
            raise MediaError(f"the video is truncated or damaged ({one_line(error)})") from None


def _durations(data: bytes) -> list[int]:
    durations: list[int] = []
    at, end = _HEADER_BYTES, 8 + int.from_bytes(data[4:8], "little")
    if end > len(data):
        raise MediaError("the video is truncated")
    others = 0
    while at + 8 <= end:
        name, size = struct.unpack_from("<4sI", data, at)
        if name == b"ANMF":
            duration = _uint24(data, at + 20)
            durations.append(duration if duration > _TOO_BRIEF else _SLOWED)
        else:
            others += 1
        limits.check_frame_count(max(len(durations), others))
        at += 8 + size + size % 2
    return durations


def _uint24(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 3], "little")
