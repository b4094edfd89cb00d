"""Reads the hints of a request with paths or PDFs, as `limpet batch` would send it."""

import json
from pathlib import Path
from typing import Any

from limpet.router.media.hints import RoutingHints, read_hints
from limpet.router.media.sizes import Size
from limpet.router.media.skeleton import Skeleton
from limpet.tools.batch import errors
from limpet.tools.batch.media_files import MediaFiles
from limpet.tools.batch.media_parts import references_in, stand_in_url
from limpet.tools.batch.pdf import USUAL_PAGE

from .records import BadLine


class LocalFiles:
    """A relative path starts from `folder`, as for `limpet batch`. Each file is read once."""

    def __init__(self, folder: Path) -> None:
        # Nothing is sent anywhere, so a path may lead to any folder.
        self._files = MediaFiles(folder, [Path("/")])

    def hints_of(self, body: dict[str, Any], text: str) -> RoutingHints:
        """`text` is the body's JSON. Raises BadLine for a file that cannot be read."""
        keys: dict[str, int] = {}
        sizes: dict[str, Size] = {}

        def stand_in(key: int, size: Size) -> str:
            url = stand_in_url(key)
            keys[url] = key
            sizes[url] = size
            return url

        try:
            for reference in references_in(body):
                found = self._files.find(reference)
                if isinstance(found, list):
                    reference.put_pages([stand_in(page.key, USUAL_PAGE) for page in found], body)
                else:
                    reference.put(stand_in(found.key, found.guess))
        except errors.BadFile as error:
            raise BadLine(str(error)) from None
        except errors.BadLine:  # `limpet batch` could not send it, but another client may have.
            return read_hints(text.encode())
        skeleton = Skeleton((json.dumps(body) if keys else text).encode())
        skeleton.media_keys = keys
        skeleton.media_sizes = sizes
        return read_hints(skeleton)
