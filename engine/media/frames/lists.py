"""A video that a client has taken apart and sent as images, as vLLM allows."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from PIL import Image

from ...errors import MediaError
from ..images import decode_image, image_size
from . import limits
from .timeline import Timeline

_FPS = 1  # What vLLM assumes.


class FrameList:
    """Image files of one size, stored end to end. Only those that are sampled are read."""

    def __init__(self, data: bytes, lengths: Sequence[int]) -> None:
        limits.check_frame_count(len(lengths))
        self._data = data
        self._offsets = list(accumulate(lengths, initial=0))
        self.timeline = Timeline.constant(len(lengths), _FPS)
        with _naming(0):
            self.size = image_size(self._file(0))
        limits.check_frame_size(*self.size)

    def check(self, numbers: Collection[int]) -> None:
        for number in sorted(numbers):
            with _naming(number):
                if (size := image_size(self._file(number))) != self.size:
                    raise MediaError(
                        "it is {}x{}, but the first is {}x{}".format(*size, *self.size)
                    )

    def pictures(self, numbers: Collection[int]) -> Iterator[tuple[int, Image.Image]]:
        for number in sorted(numbers):
            with _naming(number):
                yield number, decode_image(self._file(number))

    def _file(self, number: int) -> bytes:
        return self._data[self._offsets[number] : self._offsets[number + 1]]


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise MediaError(f"frame {number + 1} of the list: {error}") from None
