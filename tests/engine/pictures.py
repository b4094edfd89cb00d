"""Images, and the messages that carry them."""

import base64
import random
from io import BytesIO

from PIL import Image


def noise(seed, size=(48, 40)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


def file_of(image, kind="PNG", **options):
    buffer = BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def user(*parts):
    """A message of texts, pictures, files' bytes and ready-made parts."""
    return {"role": "user", "content": [_part(part) for part in parts]}


def _part(part):
    if isinstance(part, Image.Image):
        part = file_of(part)
    if isinstance(part, bytes):
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    return {"type": "text", "text": part} if isinstance(part, str) else part
