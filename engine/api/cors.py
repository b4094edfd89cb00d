"""Lets the pages that the operator has allowed call the engine, and read its replies."""

from collections.abc import Awaitable, Callable, Collection

from aiohttp import web
from aiohttp.typedefs import Handler


@web.middleware
async def answer_preflights(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Goes before the key check, because a browser sends no key with a preflight."""
    return web.Response(status=204) if _is_preflight(request) else await handler(request)


def permissions(
    allowed: Collection[str],
) -> Callable[[web.Request, web.StreamResponse], Awaitable[None]]:
    """For `on_response_prepare`. A middleware would come too late for a stream's headers."""

    async def grant(request: web.Request, response: web.StreamResponse) -> None:
        origin, granted = request.headers.get("Origin"), response.headers
        granted["Vary"] = "Origin"
        if origin and (origin in allowed or "*" in allowed):
            granted["Access-Control-Allow-Origin"] = origin if origin in allowed else "*"
            if _is_preflight(request):
                asked = request.headers.get("Access-Control-Request-Headers", "")
                granted["Access-Control-Allow-Headers"] = asked
                granted["Access-Control-Max-Age"] = "600"

    return grant


def _is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
