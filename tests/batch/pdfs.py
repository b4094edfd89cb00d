"""PDFs whose pages can be told apart once they are pictures."""

from base64 import b64decode
from io import BytesIO

from PIL import Image

_STEP = 40


def pdf(pages, size=(72, 144)):
    """Each page is a shade of red that tells its number. The size is in points."""
    first, *others = (Image.new("RGB", size, (_STEP * n % 256, 0, 0)) for n in range(1, pages + 1))
    first.save(file := BytesIO(), "PDF", save_all=True, append_images=others, resolution=72)
    return file.getvalue()


def picture_in(url):
    return Image.open(BytesIO(b64decode(url.rpartition(",")[2])))


def page_in(url):
    red, _, _ = picture_in(url).getpixel((20, 20))
    return round(red / _STEP)
