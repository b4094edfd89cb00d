"""Bounds the bytes of the request bodies that are in memory. Each is let go once it is sent."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack
from io import BytesIO

_BUDGET = 64 * 2**20
# A body counts as at least this much, so that few are under way and they arrive nearly in order.
_SMALLEST = _BUDGET // 16
_SLICE = 2**20


class Uploads:
    """Lets bodies in by order of arrival. One that is larger than the budget goes alone."""

    def __init__(self) -> None:
        self._held = 0
        self._turn = asyncio.Lock()
        self._was_freed = asyncio.Event()

    async def reserve(self, size: int) -> ExitStack:
        """Waits for room for a body of that size. Closing the result gives the room back."""
        size = min(max(size, _SMALLEST), _BUDGET)
        async with self._turn:
            while self._held + size > _BUDGET:
                self._was_freed.clear()
                await self._was_freed.wait()
            self._held += size
        reservation = ExitStack()
        reservation.callback(self._free, size)
        return reservation

    def _free(self, size: int) -> None:
        self._held -= size
        self._was_freed.set()


def upload(body: bytes, reservation: ExitStack) -> AsyncIterator[bytes]:
    """Gives the body in slices, so that the HTTP client never has a copy of all of it.

    Closing the reservation frees the body, even if the traceback of a failed upload still refers
    to the iterator. The iterator closes the reservation after the last slice.
    """
    file = reservation.enter_context(BytesIO(body))

    async def slices() -> AsyncIterator[bytes]:
        while piece := file.read(_SLICE):
            yield piece
        reservation.close()

    return slices()
