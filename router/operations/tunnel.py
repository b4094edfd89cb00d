"""Lets the admin key ask one engine what `limpet check` needs, as engines are out of reach."""

from typing import NamedTuple

from multidict import CIMultiDict

from ..fleet.engine import Engine
from ..http.errors import Refusal
from ..http.headers import RANK
from ..messages import Page, Question
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Endpoint, Pool

_ROUTES = {
    ("GET", "/metrics"),
    ("GET", "/version"),
    ("GET", "/v1/models"),
    ("POST", "/v1/chat/completions"),
}
_PATIENCE = 300


class _Target(NamedTuple):
    """An engine, but with other headers."""

    endpoint: Endpoint
    base_path: str
    headers: dict[str, str]


async def ask_directly(
    pool: Pool, engine: Engine, route: str, question: Question, *, is_paused: bool
) -> Page:
    """It passes the queue, so that what is timed is the engine alone."""
    if (question.method, route) not in _ROUTES:
        raise Refusal(404, "unknown_path", "The admin API has no such method and path.")
    if question.method == "POST" and (is_paused or not engine.capacity):
        raise Refusal(409, "engine_is_out", f"{engine.name} takes no requests now.")
    given = question.headers or CIMultiDict()
    own = {RANK: given[RANK]} if RANK in given else {}
    key = {"Authorization": given["Authorization"]} if "Authorization" in given else {}
    target = _Target(engine.endpoint, engine.base_path, key | engine.headers | own)
    try:
        status, body = await fetch(
            pool, target, route, _PATIENCE, method=question.method, body=question.body
        )
    except (Unreachable, Died, TimeoutError) as error:
        raise Refusal(502, "engine_failed", str(error) or "It did not answer in time.") from None
    # An engine's page must not run as one of the router's.
    return Page(body, status, "text/plain; charset=utf-8")
