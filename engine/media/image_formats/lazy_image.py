"""What a reader returns, and the limits on its size."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from ...errors import MediaError

MAX_PIXELS = 80_000_000
# For the formats that phones write, which are read at a reduced scale.
MAX_PHOTO_PIXELS = 250_000_000
PHOTO_TOO_LARGE = f"the photo has more than {MAX_PHOTO_PIXELS:,} pixels"

# Pillow refuses an image of twice this size, and its default would refuse a phone's largest photo.
Image.MAX_IMAGE_PIXELS = MAX_PHOTO_PIXELS // 2
warnings.simplefilter("ignore", Image.DecompressionBombWarning)

# By EXIF orientation.
_TURNS_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Size = tuple[int, int]


@dataclass(frozen=True)
class LazyImage:
    """A picture yet to be decoded. `decode` gives it at `size`, in eight bits or fewer."""

    size: Size
    decode: Callable[[], Image.Image]

    def upright(self, orientation: int) -> "LazyImage":
        if (turn := _TURNS_UPRIGHT.get(orientation)) is None:
            return self
        return LazyImage(turned(self.size, orientation), lambda: self.decode().transpose(turn))

    def resized(self, size: Size) -> "LazyImage":
        return self if size == self.size else LazyImage(size, lambda: self.decode().resize(size))


def turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else size


def photo_reduction(size: Size) -> int:
    """What to divide a photo's sides by. One that is reduced keeps 10 to 40 million pixels."""
    pixels = math.prod(size)
    if pixels > MAX_PHOTO_PIXELS:
        raise MediaError(PHOTO_TOO_LARGE)
    return 1 if pixels <= MAX_PIXELS else 2 if pixels <= 2 * MAX_PIXELS else 4
