"""Passes a request for `/v1/files` or `/v1/batches` on to whoever owns the batch folder.

That is this router's own Batch API, or another router. Both bodies stream through, so a file of
any size takes no part of the byte budget.
"""

from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from ..config.settings import MIB, RouterSettings, engine_tls_context
from ..http.errors import Refusal
from ..http.headers import KEY_HEADERS
from . import headers
from .body_reader import invite_body, uploading
from .exchange import Exchange

_PASSED_ON = "x-limpet-passed-on"
_FOR_THE_OWNER = (*KEY_HEADERS, "content-type", "content-length", "range", "if-range")
_CONNECT_TIMEOUT = 10


async def relay_batch_call(exchange: Exchange, settings: RouterSettings) -> web.StreamResponse:
    request = exchange.request
    given = request.headers
    base = _owner(request, settings)
    url = URL(f"{base}{exchange.path}?{exchange.query}", encoded=True)
    sent = CIMultiDict((name, given[name]) for name in _FOR_THE_OWNER if name in given)
    sent[_PASSED_ON] = "1"
    options: dict[str, Any] = {"headers": sent, "allow_redirects": False}
    if request.body_exists:
        # With `expect100` the headers leave at once, so a refusal need not wait for any body.
        options |= {"data": request.content, "expect100": True}
    timeout = aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT, sock_read=settings.request_timeout)
    connector = aiohttp.TCPConnector(ssl=base.startswith("http:") or engine_tls_context(settings))
    async with aiohttp.ClientSession(
        connector=connector, timeout=timeout, auto_decompress=False, read_bufsize=MIB
    ) as session:
        await invite_body(request)
        try:
            with uploading(request):
                reply = await session.request(request.method, url, **options)
        except (aiohttp.ClientError, TimeoutError):
            if isinstance(stall := request.content.exception(), Refusal):
                raise stall from None
            message = "The router that keeps the batches cannot be reached."
            raise Refusal(503, "batch_router_away", message, {"Retry-After": "2"}) from None
        async with reply:
            return await _relay(reply, exchange)


def _owner(request: web.BaseRequest, settings: RouterSettings) -> str:
    """A router that has the folder sets `batch_router` to the URL of its own Batch API."""
    if not settings.batch_router:
        raise Refusal(404, "unknown_path", "The Batch API is off without --batch-dir.")
    if _PASSED_ON in request.headers and not settings.batch_dir:
        raise Refusal(
            508, "batch_router_loop", "--batch-router must name a router with --batch-dir."
        )
    return settings.batch_router


async def _relay(reply: aiohttp.ClientResponse, exchange: Exchange) -> web.StreamResponse:
    request = exchange.request
    response = web.StreamResponse(status=reply.status, headers=headers.for_client(reply.headers))
    response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
    headers.describe(response.headers, exchange)
    if not request.content.is_eof():
        response.force_close()
    await response.prepare(request)
    try:
        async for chunk in reply.content.iter_any():
            await response.write(chunk)
    except (aiohttp.ClientError, TimeoutError):
        if request.transport:
            request.transport.abort()  # A part of a file must not look like all of it.
    return response
