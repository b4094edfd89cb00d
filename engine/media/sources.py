"""From the URL in a request to a file's bytes and its cache key."""

import base64
import binascii
import hashlib
import json
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

from ..errors import MediaError
from ..records import ImageRef, MediaFile

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def read_media(image: ImageRef, options: Mapping[str, object], salt: str | None) -> MediaFile:
    """Read an image's bytes, and key them with all else that decides or may see the result."""
    try:
        data = _read_data_url(image.url)
    except MediaError as error:
        raise error.at(image.param) from None
    # A JSON array marks its own end, so no salt can pose as the start of a file.
    digest = hashlib.sha256(json.dumps(["image", options, salt], sort_keys=True).encode())
    digest.update(data)
    return MediaFile(digest.digest(), data, image.param)


def _read_data_url(url: str) -> bytes:
    header, comma, payload = url.lstrip().partition(",")
    header = header.lower()
    if header.startswith(("http://", "https://")):
        raise MediaError("this engine does not fetch remote URLs; send a base64 data URL")
    if not (comma and header.startswith("data:") and "base64" in map(str.strip, header.split(";"))):
        raise MediaError("expected a data URL, such as data:image/png;base64,...")

    text = unquote_to_bytes(payload) if "%" in payload else payload.encode()
    text = text.translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n").rstrip(b"=")
    try:
        # The lenient decoder would skip what it does not know, and return wrong bytes.
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except binascii.Error as error:
        raise MediaError(f"the data URL is not valid base64 ({error})") from None
