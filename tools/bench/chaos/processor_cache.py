"""A stand-in for vLLM's processor cache, which knows files by their names and is soon full."""

import re
from collections import OrderedDict

_FILES_KEPT = 64
_NAMED_FILE = re.compile(rb'"image_url":(null|\{"url":"[^"]*"\}),"uuid":"(\w+)"')


class ProcessorCache:
    """Keeps the files that were used last. As in vLLM, a known name wins over the file with it."""

    def __init__(self) -> None:
        self._files: OrderedDict[bytes, bytes] = OrderedDict()

    def restore(self, body: bytes) -> bytes:
        """Returns the body with the file that each name stands for. A miss raises KeyError.

        Unless a name has led to another file, these are the bytes that the client wrote.
        """
        return _NAMED_FILE.sub(self._look_up, body)

    def _look_up(self, part: re.Match[bytes]) -> bytes:
        sent, name = part.groups()
        if sent != b"null":
            self._files.setdefault(name, sent)
        self._files.move_to_end(name)
        if len(self._files) > _FILES_KEPT:
            self._files.popitem(last=False)
        return b'"image_url":' + self._files[name]
