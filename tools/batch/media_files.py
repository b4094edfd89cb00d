"""Media that a line names by a path, and the folders that such a path may lead to."""

import mimetypes
import os
import re
import stat
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from limpet.router.media.digest import digest_file
from limpet.router.media.parts import NOT_CONTENT

from .errors import BadLine
from .source import LONGEST_LINE

_URL_FIELDS = frozenset({"image_url", "video_url", "audio_url", "file_url"})
_URL = re.compile(r"\s*(data:|[a-z][a-z0-9+.-]+://)", re.IGNORECASE)
_FILE_URL = re.compile(r"\s*file:", re.IGNORECASE)
_MEDIA_FIELDS = _URL_FIELDS | {
    *("input_audio", "file", "file_data"),
    *("image", "video", "audio", "images", "videos", "image_data", "video_data", "audio_data"),
}
_SOURCE_FIELDS = ("url", "data", "file_data")
_LONGEST_PATH = 1024  # a longer text is bare base64, which llama.cpp takes
_FILES_REMEMBERED = 2**17


class Fingerprint(NamedTuple):
    """What a file held when it was read."""

    key: int  # the same as the router gives the file when it comes inline
    size: int


class MediaFiles:
    """The only way to the files that lines name.

    It reads only regular files that, once all links are followed, lie in an allowed folder. Without
    `reads_local_files`, as for a job that was uploaded, it never touches the disk.
    """

    def __init__(
        self, folder: Path, also_allowed: Sequence[Path] = (), *, reads_local_files: bool = True
    ) -> None:
        self.reads_local_files = reads_local_files
        self._folder = folder
        allowed = (folder, *also_allowed) if reads_local_files else ()
        self._allowed = [each.resolve() for each in allowed]
        self.fingerprint = lru_cache(_FILES_REMEMBERED)(self._fingerprint)

    def data_url(self, path: str, key: int) -> str:
        """Raises BadLine unless the very bytes that it would give have that key."""
        content = self._read(path)
        if digest_file(memoryview(content)) != key:
            raise BadLine(f"its media {path!r} has changed since the job began")
        kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
        return f"data:{kind};base64,{b64encode(content).decode()}"

    def _fingerprint(self, path: str) -> Fingerprint:
        content = self._read(path)
        return Fingerprint(digest_file(memoryview(content)), len(content))

    def _read(self, path: str) -> bytes:
        shown = f"its media {path!r}"
        if not self.reads_local_files:
            raise _not_read_here(path)
        try:
            real = Path(os.path.realpath(self._folder / path))
            if not any(map(real.is_relative_to, self._allowed)):
                advice = "Allow its folder with --allowed-local-media-path"
                raise BadLine(f"{shown} is outside the input's folder. {advice}")
            # A FIFO must not block, and a link that has just been put there must not be followed.
            with open(os.open(real, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                about = os.fstat(file.fileno())
                if not (stat.S_ISREG(about.st_mode) and about.st_size):
                    raise BadLine(f"{shown} is empty, or not a regular file")
                if about.st_size > LONGEST_LINE:
                    raise BadLine(f"{shown} is over {LONGEST_LINE >> 20} MiB")
                return file.read()
        except OSError as error:
            raise BadLine(f"cannot read {shown}: {error.strerror}") from None
        except ValueError:
            raise BadLine(f"{shown} is neither a URL nor a path") from None


def refuse_local_files(body: dict[str, Any]) -> None:
    """Raises BadLine for a path or a file URL, also in the fields that only an engine opens."""
    pending: list[Any] = []
    for part in objects_in(body):
        pending += map(part.get, _MEDIA_FIELDS.intersection(part))
        if type(source := part.get("source")) is dict and source.get("type") != "text":
            pending.append(source)
    while pending:
        match pending.pop():
            case list(items):
                pending += items
            case dict(fields):
                pending += map(fields.get, _SOURCE_FIELDS)
            case str(value) if _FILE_URL.match(value) or _is_no_payload(value):
                raise _not_read_here(value)


def _is_no_payload(value: str) -> bool:
    """Whether it can only be a path. The base64 of a JPEG also begins with a slash, but is long."""
    if _URL.match(value):
        return False
    return "." in value or ("/" in value and len(value) <= _LONGEST_PATH)


def _not_read_here(path: str) -> BadLine:
    remedy = "Give it as a data URL or an http(s) URL"
    return BadLine(f"its media {path[:200]!r} is a local file, and this job reads none. {remedy}")


def replace_paths(body: dict[str, Any], url_of: Callable[[str], str]) -> None:
    """Puts a URL in place of each path that stands where a media URL may."""

    def replace(holder: dict[str, Any], name: str) -> bool:
        value = holder.get(name)
        if type(value) is not str or not 0 < len(value) <= _LONGEST_PATH or _URL.match(value):
            return False
        holder[name] = url_of(value)
        return True

    for part in objects_in(body):
        for name in _URL_FIELDS.intersection(part):
            replace(part[name], "url") if type(part[name]) is dict else replace(part, name)
        if type(source := part.get("source")) is dict and replace(source, "url"):  # Anthropic's
            kind, _, data = source["url"].removeprefix("data:").partition(";base64,")
            if data:
                part["source"] = {"type": "base64", "media_type": kind, "data": data}


def objects_in(body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Leaves out schemas and tool calls, which can look like media parts and are not."""
    pending: list[Any] = [body]
    while pending:
        if type(node := pending.pop()) is list:
            pending += node
        elif type(node) is dict and node.get("type") not in ("text", "tool_use"):
            yield node
            pending += (value for name, value in node.items() if name not in NOT_CONTENT)
