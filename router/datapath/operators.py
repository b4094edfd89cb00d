"""Reads a request that needs the admin key."""

from aiohttp import web
from multidict import CIMultiDict

from ..clients.keys import wrong_key
from ..clients.registry import ClientRegistry
from ..config.settings import MIB
from ..http.errors import Refusal
from ..http.headers import RANK
from ..http.routes import FLEET_CALLS
from ..messages import Question
from .body_reader import read_unbudgeted
from .headers import query_for_engine

_SMALL_BODY, _BODY_FOR_ENGINES = 16 * 1024, 64 * MIB


def is_for_operators(method: str, path: str) -> bool:
    return path.startswith("/admin/") or FLEET_CALLS.get(path) == method


async def read_question(request: web.BaseRequest, path: str, clients: ClientRegistry) -> Question:
    if not clients.has_admin_key:
        raise Refusal(404, "unknown_path", "The admin API is off without --admin-key.")
    if not clients.is_admin(request.headers):
        raise wrong_key()
    passed_on = [(RANK, rank) for rank in request.headers.getall(RANK, ())]
    # A router that asks clients for no key lets the caller give the engines' own.
    authorization = request.headers.get("Authorization", "")
    if authorization.startswith("Bearer ") and not clients.requires_key:
        passed_on.append(("Authorization", authorization))
    headers = CIMultiDict(each for each in passed_on if not clients.holds_own_key(each[1]))
    goes_on = path.endswith((*FLEET_CALLS, "/v1/chat/completions"))
    body = await read_unbudgeted(request, _BODY_FOR_ENGINES if goes_on else _SMALL_BODY)
    query = query_for_engine(request, clients)
    return Question(request.method, path, headers=headers, query=query, body=body)
