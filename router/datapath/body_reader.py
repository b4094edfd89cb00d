"""Reads a request's body within the byte budget, and moves it to disk when memory is wanted."""

import asyncio
import logging
import mmap
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError

from ..config.settings import MIB, RouterSettings
from ..http.errors import Refusal
from ..media.skeleton import Buffer, Piece
from ..messages import Room
from .connection import READ_AHEAD, connection_of

_STEP = 256 * 1024
# A Content-Length is only a claim. A short body is reserved whole at its first byte, and a longer
# one at most this many times as far as it has arrived.
_SHORT_BODY = MIB
_TRUST = 4
# A buffer that grows is copied again and again, so a body up to this size gets a whole one. For a
# longer body, zeroing that would stall the loop, while malloc can grow it without a copy.
_LARGEST_PREALLOCATION = 16 * MIB

_WRITERS = ThreadPoolExecutor(2, "spool")

log = logging.getLogger(__name__)


class BodyReader:
    """Reads bodies up to `--max-body-mb`, and only as far as their reservations have room."""

    def __init__(self, settings: RouterSettings) -> None:
        self._limit = int(settings.max_body_mb * MIB)

    async def read(self, request: web.BaseRequest, reservation: Room) -> Buffer:
        length = request.content_length
        check_size(length or 0, self._limit)
        if request.content.is_eof() and length is not None:
            await reservation.grow_to(length)
            return request.content.read_nowait()
        if length is None and request.body_exists:
            await reservation.grow_to(_STEP)
        await invite_body(request)
        try:
            if length is not None:
                return await _KnownBody(request, length, reservation).read()
            return await self._read_chunked(request, reservation)
        except (HttpProcessingError, web.RequestPayloadError):
            raise Refusal(400, "broken_body", "The body's chunked encoding is broken.") from None

    async def _read_chunked(self, request: web.BaseRequest, reservation: Room) -> Buffer:
        body = bytearray()
        content = request.content
        while not content.at_eof():
            with uploading(request):  # the wait for the budget, below, is no stall
                while len(body) <= reservation.size and (chunk := await content.readany()):
                    body += chunk
            check_size(len(body), self._limit)
            await reservation.grow_to(len(body) + (0 if content.at_eof() else _STEP))
        reservation.shrink_to(len(body))
        return body


async def invite_body(request: web.BaseRequest) -> None:
    """Tells a client that sent `Expect: 100-continue` to go on."""
    expectation = request.headers.get("expect", "").lower()
    if expectation == "100-continue" and request.version >= HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # the reply proper has not begun


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(413, "body_too_large", f"The body is over the limit of {limit / MIB:g} MiB.")


async def read_unbudgeted(request: web.BaseRequest, limit: int) -> bytes:
    """Reads a small body for the router's own routes, which must work with the budget spent."""
    with uploading(request):
        try:
            await request.content.readexactly(limit + 1)
        except asyncio.IncompleteReadError as ended:
            return ended.partial
    raise Refusal(413, "body_too_large", f"The body is over the limit of {limit} bytes.")


class _KnownBody:
    """Reads a body of known length, with a reservation that follows the bytes that arrive.

    It copies each piece into place the moment it is read, while it is in the CPU's cache.
    """

    _stopped: asyncio.Future[None]

    def __init__(self, request: web.BaseRequest, length: int, reservation: Room) -> None:
        self._connection = connection_of(request)
        self._content = request.content
        self._length = length
        reservation.expected = length
        self._reservation = reservation
        self._body = bytearray()
        self._filled = 0

    async def read(self) -> Buffer:
        try:
            await self._fill()
            return self._body
        finally:  # the stall timer's callback keeps this reader until the next collection
            self._body = bytearray()

    async def _fill(self) -> None:
        length = self._length
        if not self._content.total_bytes:
            # nothing is reserved yet, so this waits for the first byte
            await self._fill_reservation()
        while self._filled < length:
            trusted = _TRUST * max(self._content.total_bytes, READ_AHEAD)
            await self._reservation.grow_to(
                length if length <= _SHORT_BODY else min(length, trusted)
            )
            if self._reservation.size == length:  # from here on, aiohttp need hold nothing back
                self._content.set_read_chunk_size(MIB)
                if length <= _LARGEST_PREALLOCATION:  # only now, since zeroed pages take memory
                    whole = bytearray(length)
                    memoryview(whole)[: len(self._body)] = self._body
                    self._body = whole
            await self._fill_reservation()

    async def _fill_reservation(self) -> None:
        """Returns when the body is whole, or more of it has arrived than there is room for."""
        self._stopped = asyncio.get_running_loop().create_future()
        with self._connection.uploading(self._give_up, self._take):
            self._take()
            await self._stopped

    def _take(self) -> None:
        if self._stopped.done():
            return
        content = self._content
        room = self._reservation.size
        if error := content.exception():
            self._stopped.set_exception(error)
            return
        while self._filled < room and (piece := content.read_nowait(room - self._filled)):
            if self._filled < len(self._body):
                memoryview(self._body)[self._filled : self._filled + len(piece)] = piece
            else:
                self._body += piece
            self._filled += len(piece)
        if room < self._length:
            self._connection.read_at_most(room - self._filled)
        if self._filled == self._length or content.total_bytes > room:
            self._stopped.set_result(None)

    def _give_up(self) -> None:
        self._content.set_exception(_stalled())
        self._take()


def uploading(request: web.BaseRequest) -> AbstractContextManager[None]:
    """Inside this block, reading the body raises a Refusal if its client stalls."""
    return connection_of(request).uploading(lambda: request.content.set_exception(_stalled()), None)


def _stalled() -> Refusal:
    return Refusal(408, "upload_stalled", "The upload stalled.")


class Spool:
    """Keeps bodies in unnamed temporary files, which vanish with the last reference to them."""

    def __init__(self) -> None:
        self._has_warned = False

    async def move(self, body: Piece, reservation: Room) -> Piece:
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
        return memoryview(mapped)


def _to_file(body: Piece) -> mmap.mmap:
    with tempfile.TemporaryFile() as file:
        file.write(body)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
