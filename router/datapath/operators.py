"""Reads a request that needs the admin key."""

from base64 import b64decode
from contextlib import suppress

from aiohttp import web
from multidict import CIMultiDict

from ..clients.keys import Keys, wrong_key
from ..config.settings import MIB
from ..http.errors import Refusal
from ..http.headers import RANK
from ..http.routes import FLEET_CALLS
from ..messages import Question
from .body_reader import read_unbudgeted

_SMALL_BODY, _BODY_FOR_ENGINES = 16 * 1024, 64 * MIB


def is_for_operators(method: str, path: str) -> bool:
    return path.startswith("/admin/") or FLEET_CALLS.get(path) == method


async def read_question(
    request: web.BaseRequest, path: str, admin_key: Keys, *, engines_check_keys: bool
) -> Question:
    if not admin_key:
        raise Refusal(404, "unknown_path", "The admin API is off without --admin-key.")
    if not (admin_key.are_in(request.headers) or _is_password(request, admin_key)):
        raise wrong_key()
    # What a call may pass on to an engine. The admin key is never among it.
    headers = CIMultiDict((RANK, rank) for rank in request.headers.getall(RANK, ()))
    key = CIMultiDict(Authorization=request.headers.get("Authorization", ""))
    if (
        engines_check_keys
        and key["Authorization"].startswith("Bearer ")
        and not admin_key.are_in(key)
    ):
        headers.extend(key)
    goes_on = path.endswith((*FLEET_CALLS, "/v1/chat/completions"))
    body = await read_unbudgeted(request, _BODY_FOR_ENGINES if goes_on else _SMALL_BODY)
    query = request.rel_url.raw_query_string
    return Question(request.method, path, headers=headers, query=query, body=body)


def _is_password(request: web.BaseRequest, admin_key: Keys) -> bool:
    """vLLM's own client for weight updates takes a URL and no key, but a URL can hold one."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    with suppress(ValueError):
        password = b64decode(credentials).decode().partition(":")[2]
        return scheme.lower() == "basic" and admin_key.are_in(CIMultiDict({"x-api-key": password}))
    return False
