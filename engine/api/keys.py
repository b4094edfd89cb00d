"""Turns away a request that lacks an API key, before its body is read."""

import hashlib
import hmac
from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from pydantic import SecretStr

from .replies import error_body

# Health checks and Prometheus scrapes are sent without a key.
PROBE_PATHS = ("/health", "/metrics")


def key_check(keys: Sequence[SecretStr]) -> Middleware:
    accepted = [_digest(key.get_secret_value()) for key in keys]

    def admits(request: web.Request) -> bool:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        offered = _digest(key.strip())
        matches = sum(hmac.compare_digest(offered, digest) for digest in accepted)
        return scheme.lower() == "bearer" and matches > 0

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not accepted or request.path in PROBE_PATHS or admits(request):
            return await handler(request)
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        body = error_body(401, message, code="invalid_api_key")
        return web.json_response(body, status=401, headers={"WWW-Authenticate": "Bearer"})

    return check


def _digest(key: str) -> bytes:
    """Digests are all of one length, so the time to compare them cannot reveal a key's length."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
