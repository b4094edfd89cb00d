"""From the URLs in a request to files' bytes and their cache keys."""

import binascii
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import unquote_to_bytes

from ..errors import MediaError
from ..records import Kind, MediaFile, MediaRef

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_SECOND_PREFIX = re.compile(r"\s*data(:|%3a)", re.IGNORECASE)


def read_files(
    media: Sequence[MediaRef],
    downloads: Mapping[str, bytes],
    options: Mapping[Kind, Mapping[str, object]],
    salt: str | None,
) -> list[MediaFile]:
    """Each item's bytes and cache key: a digest of its kind, options, salt and bytes."""
    files: list[MediaFile] = []
    # A request can name one large download a hundred times, in a few bytes each.
    read: dict[tuple[Kind, str], MediaFile] = {}
    for item in media:
        if (source := (item.kind, item.url)) not in read:
            read[source] = _read_file(item, downloads, options[item.kind], salt)
        files.append(replace(read[source], param=item.param))
    return files


def _read_file(
    item: MediaRef, downloads: Mapping[str, bytes], options: Mapping[str, object], salt: str | None
) -> MediaFile:
    try:
        data = downloads[item.url] if item.is_remote else _read_data_url(item.url)
    except MediaError as error:
        raise error.at(item.param, item.kind) from None
    # A JSON array marks its own end, so no two pairs of salt and file hash the same bytes.
    scope = json.dumps([item.kind, options, salt], sort_keys=True)
    digest = hashlib.sha256(scope.encode())
    digest.update(data)
    return MediaFile(digest.digest(), item.kind, data, item.param, options)


def _read_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    header = header.lstrip()[:1000].lower()
    if header.startswith("data:") and _SECOND_PREFIX.match(payload):
        raise MediaError("the data URL's prefix is doubled; send data:...;base64, only once")
    if not (comma and header.startswith("data:") and "base64" in map(str.strip, header.split(";"))):
        raise MediaError("expected an http(s) URL, or a data URL such as data:image/png;base64,...")

    # The lenient decoder would skip what it does not know, and return wrong bytes.
    with suppress(ValueError):
        return binascii.a2b_base64(payload, strict_mode=True)
    try:
        return binascii.a2b_base64(_standard_spelling(payload), strict_mode=True)
    except binascii.Error as error:
        raise MediaError(f"the data URL is not valid base64 ({error})") from None


def _standard_spelling(payload: str) -> bytes:
    text = unquote_to_bytes(payload) if "%" in payload else payload.encode()
    text = text.translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n").rstrip(b"=")
    return text + b"=" * (-len(text) % 4)
