"""Reads the files that `file://` URLs name, from the one folder that the operator has allowed."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from ..errors import MediaError, StartupError
from ..records import MediaRef
from .fetching import MAX_BYTES

_FLAG = "--allowed-local-media-path"


class LocalFiles:
    """Opens nothing outside its folder, even through a link. With no folder, it opens nothing."""

    def __init__(self, folder: str | None) -> None:
        self._folder = Path(folder).expanduser().resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise StartupError(f"{_FLAG}: {folder} is not a folder")

    def read(self, media: Sequence[MediaRef]) -> dict[str, bytes]:
        """The bytes behind each local URL among one request's items. It blocks on the disk."""
        files: dict[str, bytes] = {}
        room = MAX_BYTES
        for item in media:
            if item.is_local and item.url not in files:
                try:
                    files[item.url] = _read(self._path_of(item.url), room)
                except MediaError as error:
                    raise error.at(item.param, item.kind) from None
                room -= len(files[item.url])
        return files

    def _path_of(self, url: str) -> Path:
        if not self._folder:
            raise MediaError(f"this engine reads no local files; the operator can set {_FLAG}")
        written = url.strip()[len("file://") :].removeprefix("localhost")
        # Some clients escape the path, as a URL should be, and lmms-eval does not.
        for text in (unquote(written), written):
            if text.startswith("/") and len(text) < 4096 and "\0" not in text:
                path = Path(os.path.realpath(text))
                if path.is_relative_to(self._folder) and os.path.isfile(path):
                    return path
        # One message covers both causes, so that a client learns nothing of other folders.
        raise MediaError(f"there is no such file in the folder of {_FLAG}")


def _read(path: Path, room: int) -> bytes:
    try:
        if path.stat().st_size > room:
            raise MediaError(f"the request's local files are over {MAX_BYTES / 2**20:g} MiB")
        return path.read_bytes()
    except OSError as error:
        raise MediaError(f"cannot read the file ({error.strerror})") from None
