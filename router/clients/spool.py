"""Keeps request bodies in temporary files, so that the budget has room to read further ones."""

import asyncio
import logging
import mmap
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ..upstream.connection import Piece
from .budget import Budget, Reservation

# Less than a lone client may hold, so that the rest of its share goes on reading.
_CROWDED = 3 / 4
_BUDGETS_ON_DISK = 4

_WRITERS = ThreadPoolExecutor(2, "spool")

log = logging.getLogger(__name__)


class Spool:
    """Holds a few budgets' worth of bodies, in files that have no name and so outlive nothing."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._room = _BUDGETS_ON_DISK * budget.limit
        self._sizes: dict[Reservation, int] = {}
        self._has_warned = False

    def wants(self, size: int) -> bool:
        return self._budget.held > _CROWDED * self._budget.limit and 0 < size <= self._room

    async def move(self, body: Sequence[Piece], reservation: Reservation) -> Sequence[Piece]:
        """Returns the same bytes from a file and frees the reservation, unless the disk refuses."""
        self._sizes[reservation] = size = sum(map(len, body))
        self._room -= size
        try:
            mapped = await asyncio.get_running_loop().run_in_executor(_WRITERS, _to_file, body)
        except OSError as error:
            self.release(reservation)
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

    def release(self, reservation: Reservation) -> None:
        """The file itself goes with the last reference to its bytes."""
        self._room += self._sizes.pop(reservation, 0)


def _to_file(body: Sequence[Piece]) -> mmap.mmap:
    with tempfile.TemporaryFile() as file:
        file.writelines(body)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
