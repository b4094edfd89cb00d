"""Tells from a file's first bytes what it is, so that a part does not get what no engine takes."""

import re
from enum import Enum
from typing import NamedTuple


class Medium(Enum):
    """What a part can need. The value is how a message names it."""

    PICTURE = "a picture"
    VIDEO = "a video"
    SOUND = "a sound"


class FileType(NamedTuple):
    """A format, with the parts that can hold it."""

    name: str  # as a message gives it
    media: tuple[Medium, ...] = ()
    mime_type: str | None = None  # None leaves it to the file's extension


PDF = FileType("a PDF", (Medium.PICTURE,), "application/pdf")
# Engines read more formats than are listed here, so a file of none of them is still sent.
UNKNOWN = FileType("in no format that Limpet knows", tuple(Medium))

_STILL = (Medium.PICTURE,)
_ANIMATED = (Medium.PICTURE, Medium.VIDEO)
_PNG = FileType("a PNG picture", _STILL, "image/png")
_JPEG = FileType("a JPEG picture", _STILL, "image/jpeg")
_TEXT = rb"[\t-\r -~\x80-\xff]"
_HEAD = 1280  # bytes, which is as far in as a PDF's mark may be, with room to spare
# The first that matches counts.
_SIGNATURES = {
    rb"\x89PNG\r\n\x1a\n.{0,256}acTL": _PNG._replace(media=_ANIMATED),
    rb"\x89PNG\r\n\x1a\n": _PNG,
    rb"\xff\xd8\xff": _JPEG,
    rb"GIF8[79]a": FileType("a GIF picture", _ANIMATED, "image/gif"),
    rb"RIFF....WEBP": FileType("a WebP picture", _ANIMATED, "image/webp"),
    rb"II[*+]\0|MM\0[*+]": FileType("a TIFF picture", _STILL, "image/tiff"),
    rb"BM....\0\0\0\0|P[1-6]\s+[\d#]|\0\0\0\x0c(jP  |JXL )": FileType("a picture", _STILL),
    rb"....ftyp(hei[cx]|mif1|msf1|avi[fs])": FileType("a HEIF or AVIF picture", _ANIMATED),
    rb"RIFF....WAVE|RF64|fLaC|ID3[\x02-\x04]|FORM....AIF|....ftypM4[AB] |#!AMR": FileType(
        "a sound", (Medium.SOUND,)
    ),
    rb"\xff[\xf1-\xf3\xf9-\xfb][\x10-\xef]": FileType("a sound", (Medium.SOUND,)),  # MP3 or AAC
    rb"....(ftyp|moov|mdat)|\x1aE\xdf\xa3|RIFF....AVI |OggS|FLV\x01|\0\0\x01[\xb3\xba]|0&\xb2u": (
        FileType("a video or a sound", (Medium.VIDEO, Medium.SOUND))
    ),
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": FileType("an Office document or a ZIP archive"),
    rb"\x1f\x8b\x08": FileType("a gzip archive"),
    rb"\0\x05\x16\x07": FileType("the metadata that macOS keeps beside a file"),
    rb".{0,1024}%PDF-": PDF,
    rb"version https://git-lfs": FileType("a Git LFS pointer, which `git lfs pull` replaces"),
    _TEXT + rb"*<svg\b": FileType("an SVG drawing"),
    _TEXT + rb"*<(?i:!doctype html|html)\b": FileType("a web page"),
    _TEXT + rb"{16,}\Z": FileType("text"),  # since fewer bytes may be printable by chance
}
_PATTERNS = [(re.compile(pattern, re.DOTALL), kind) for pattern, kind in _SIGNATURES.items()]


def type_of(content: bytes) -> FileType:
    head = content[:_HEAD]
    return next((kind for pattern, kind in _PATTERNS if pattern.match(head)), UNKNOWN)


def is_cut_short(content: bytes, kind: FileType) -> bool:
    """Whether a picture lacks the mark that ends its format, as after a download that broke off."""
    if kind is _JPEG:
        return content.rfind(b"\xff\xd9") <= content.rfind(b"\xff\xda")
    return kind is _PNG and content.rfind(b"IEND") < 0
