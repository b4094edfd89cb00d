"""Keeps request bodies in temporary files, so that the budget has room to read further ones."""

import asyncio
import logging
import mmap
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ..messages import Room
from ..upstream.connection import Piece

_WRITERS = ThreadPoolExecutor(2, "spool")

log = logging.getLogger(__name__)


class Spool:
    """Its files have no name, so each goes with the last reference to its bytes."""

    def __init__(self) -> None:
        self._has_warned = False

    async def move(self, body: Sequence[Piece], reservation: Room) -> Sequence[Piece]:
        """Returns the same bytes from a file and frees the reservation, unless the disk refuses."""
        try:
            mapped = await asyncio.get_running_loop().run_in_executor(_WRITERS, _to_file, body)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Cannot write a temporary file (%s), so one model's requests may delay "
                    "another's. Set TMPDIR to a directory with room.",
                    error.strerror,
                )
            return body
        reservation.shrink_to(0)
        return [memoryview(mapped)]


def _to_file(body: Sequence[Piece]) -> mmap.mmap:
    with tempfile.TemporaryFile() as file:
        file.writelines(body)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
