"""Files that Pillow reads as they are."""

from io import BytesIO

from PIL import ExifTags, Image, ImageFile

from ..depth import to_eight_bits
from .lazy_image import LazyImage

# Pillow knows dozens more, and some of those (EPS) hand the file to another program.
_FORMATS = ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")


def read(data: bytes, metadata: dict[str, bytes | str] | None = None) -> LazyImage:
    """`metadata` is added to Pillow's `info`."""
    image = open_image(data)
    for key, value in (metadata or {}).items():
        image.info[key] = value
    return LazyImage(image.size, lambda: load(image, data)).upright(orientation_of(image))


def open_image(data: bytes) -> ImageFile.ImageFile:
    return Image.open(BytesIO(data), formats=_FORMATS)


def load(image: Image.Image, data: bytes) -> Image.Image:
    image.load()
    return to_eight_bits(image, data)


def orientation_of(image: Image.Image) -> int:
    """From EXIF, or else from XMP."""
    try:
        # A PNG's own `getexif` would decode the picture, to see what follows it.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata does not spoil the picture.
        return 1
