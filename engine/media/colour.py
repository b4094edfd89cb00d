"""Brings a picture's colours to sRGB, where they would look wrong if read as they are."""

from contextlib import suppress
from io import BytesIO
from itertools import product

from PIL import Image, ImageChops, ImageCms, ImageStat

_SWATCHES = Image.frombytes(
    "RGB", (64, 1), b"".join(map(bytes, product((32, 96, 160, 224), repeat=3)))
)
# The mean change to the swatches, of 255. Display P3 and Adobe RGB make 13, and look only a little
# duller if ignored, which spares each phone photo a conversion. ProPhoto makes 28, and linear 50.
_VISIBLE_CHANGE = 16


def to_srgb(image: Image.Image) -> Image.Image:
    """Applies the ICC profile in `image.info`, if it matters. Transparency is kept."""
    if image.mode == "LAB":
        return image.convert("RGB")
    if profile := image.info.get("icc_profile"):
        # Viewers, too, ignore a profile that is damaged or is for another kind of picture.
        with suppress(ImageCms.PyCMSError, OSError, TypeError):
            return _apply(ImageCms.ImageCmsProfile(BytesIO(profile)), image)
    return image


def _apply(profile: ImageCms.ImageCmsProfile, image: Image.Image) -> Image.Image:
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode != "CMYK" and not _is_visible(transform, _SWATCHES.convert(mode)):
        return image
    if not image.has_transparency_data:
        return transform.apply(image.convert(mode))
    image = image.convert("RGBA")
    converted = transform.apply(image.convert(mode))
    converted.putalpha(image.getchannel("A"))
    return converted


def _is_visible(transform: ImageCms.ImageCmsTransform, swatches: Image.Image) -> bool:
    change = ImageChops.difference(transform.apply(swatches), swatches.convert("RGB"))
    return sum(ImageStat.Stat(change).mean) / 3 > _VISIBLE_CHANGE
