"""From the URLs in a request to files' bytes and their cache keys."""

import binascii
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from urllib.parse import unquote_to_bytes

from ..errors import MediaError
from ..records import FrameOptions, Kind, MediaFile, MediaRef
from .frames import limits

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_SECOND_PREFIX = re.compile(r"\s*data(:|%3a)", re.IGNORECASE)
_JPEG_SIGNATURE = b"\xff\xd8"


@dataclass(frozen=True)
class FrameFiles(MediaFile):
    """A video that came as one image for each frame. `data` holds those files end to end."""

    lengths: tuple[int, ...] = ()


def read_files(
    media: Sequence[MediaRef],
    downloads: Mapping[str, bytes],
    options: Sequence[Mapping[str, object]],
    frame_options: FrameOptions,
    salt: str | None,
) -> list[MediaFile]:
    """Each item's bytes and cache key: a digest of its kind, salt, bytes and options."""
    files: list[MediaFile] = []
    # A request can name one large download a hundred times, in a few bytes each.
    read: dict[tuple[Kind, str], MediaFile] = {}
    for item, own in zip(media, options, strict=True):
        if (source := (item.kind, item.url)) not in read:
            read[source] = _read_file(item, downloads, salt)
        file = read[source]
        frames = frame_options if item.kind == "video" else FrameOptions()
        settings = json.dumps([own, astuple(frames)], sort_keys=True)
        key = hashlib.sha256(file.key + settings.encode()).digest()
        files.append(replace(file, key=key, param=item.param, options=own, frame_options=frames))
    return files


def _read_file(item: MediaRef, downloads: Mapping[str, bytes], salt: str | None) -> MediaFile:
    try:
        data, lengths = (downloads[item.url], ()) if item.url in downloads else _read_data_url(item)
    except MediaError as error:
        raise error.at(item.param, item.kind) from None
    # A JSON array marks its own end, so no two pairs of salt and file hash the same bytes.
    digest = hashlib.sha256(json.dumps([item.kind, salt, *lengths]).encode())
    digest.update(data)
    if lengths:
        return FrameFiles(digest.digest(), item.kind, data, item.param, lengths=lengths)
    return MediaFile(digest.digest(), item.kind, data, item.param)


def _read_data_url(item: MediaRef) -> tuple[bytes, tuple[int, ...]]:
    """Its bytes and, if it is vLLM's list of frames, the length of each."""
    header, comma, payload = item.url.partition(",")
    header = header.lstrip()[:1000].lower()
    fields = [field.strip() for field in header.split(";")]
    if header.startswith("data:") and _SECOND_PREFIX.match(payload):
        raise _doubled_prefix()
    if not (comma and header.startswith("data:") and "base64" in fields):
        raise MediaError("expected an http(s) URL, or a data URL such as data:image/png;base64,...")
    if (item.kind, fields[0]) != ("video", "data:video/jpeg"):
        return _decode_base64(payload), ()

    if payload.count(",") >= limits.MAX_LISTED_FRAMES:
        raise MediaError(f"the list has more than {limits.MAX_LISTED_FRAMES:,} frames")
    parts = payload.split(",")
    if any(map(_SECOND_PREFIX.match, parts)):
        raise _doubled_prefix()
    files = [_decode_base64(part) for part in parts]
    if len(files) == 1 and not files[0].startswith(_JPEG_SIGNATURE):
        return files[0], ()  # A video file under the wrong media type.
    return b"".join(files), tuple(map(len, files))


def _doubled_prefix() -> MediaError:
    return MediaError("the data URL's prefix is doubled; send data:...;base64, only once")


def _decode_base64(payload: str) -> bytes:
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
