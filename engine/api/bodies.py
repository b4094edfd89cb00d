"""Reads a request's body when its turn comes, and only as far as its ticket has room."""

import asyncio

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from ..errors import RequestError
from .admission import Ticket

# A request joins the line once this much has come, so that headers alone hold up nobody.
FIRST_PIECE = 4 * 2**10
_PIECE = 64 * 2**10
PATIENCE = 30.0  # seconds, for each piece

# Room is set aside for a whole body, or a flood would fill the budget with halves. But a length is
# only a claim: it is believed this far, and for this long. After that, bytes count as they arrive.
_TRUSTED_BYTES = 8 * 2**20
_TRUSTED_SECONDS = 0.5


async def read_body(request: web.Request, ticket: Ticket, limit: int) -> bytes:
    """The body, decompressed. Unlike `request.read`, this leaves no copy in the request."""
    _check_size(request.content_length or 0, limit)
    body = bytearray(await _read_piece(request, FIRST_PIECE))
    await ticket.grow_to(len(body) if request.content.at_eof() else _expected_size(request))
    lapse = asyncio.get_running_loop().call_later(
        _TRUSTED_SECONDS, lambda: ticket.shrink_to(len(body))
    )
    try:
        while piece := await _read_piece(request, _PIECE):
            body += piece
            _check_size(len(body), limit)
            await ticket.grow_to(len(body))
    finally:
        lapse.cancel()
    ticket.shrink_to(len(body))
    return bytes(body)


def _expected_size(request: web.Request) -> int:
    if request.content_length is None or "Content-Encoding" in request.headers:
        return _TRUSTED_BYTES
    return min(request.content_length, _TRUSTED_BYTES)


async def _read_piece(request: web.Request, size: int) -> bytes:
    """The next `size` bytes, or fewer at the body's end."""
    try:
        async with asyncio.timeout(PATIENCE):
            return await request.content.readexactly(size)
    except asyncio.IncompleteReadError as end:
        return end.partial
    except TimeoutError:
        problem = f"the upload stalled: less than {size >> 10} KiB came in {PATIENCE:g} seconds"
        raise RequestError(problem, code="upload_stalled", status=408) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise RequestError("the request body is cut short or wrongly encoded") from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"the request body is over {limit >> 20} MiB", status=413)
