"""From a file's bytes to the RGB picture that a person would see."""

from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import MediaError, one_line

MAX_PIXELS = 80_000_000
# Pillow knows dozens more, and some of those (EPS) hand the file to another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def decode_image(data: bytes) -> Image.Image:
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            return _to_rgb(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        problem = f"the file is not an image in a known format ({', '.join(_FORMATS)})"
    except Image.DecompressionBombError:
        problem = f"the image has more than {MAX_PIXELS:,} pixels"
    except Exception as error:  # Pillow's decoders share no exception type.
        problem = f"the image is truncated or damaged ({one_line(error)})"
    raise MediaError(problem)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # A plain conversion clips at 255, which leaves nearly everything white.
        image = image.convert("I").point(lambda level: level / 257).convert("L")
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")
