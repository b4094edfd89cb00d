"""Empties one server's caches, by vLLM's routes, and reports what it said to each."""

import json
from contextlib import suppress
from typing import Any

from ..fleet.engine import Engine
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import ConnectionPool

# The prefix cache goes last, or stale entries of the other two could fill it again.
RESET_ROUTES = ("/reset_mm_cache", "/reset_encoder_cache", "/reset_prefix_cache")
_TIMEOUT = 60


async def reset_caches(pool: ConnectionPool, engine: Engine) -> dict[str, Any]:
    answers = {route: await _post(pool, engine, route) for route in RESET_ROUTES}
    is_done = all(answer["error"] is None for answer in answers.values())
    return {"name": engine.location.name, "success": is_done, "routes": answers}


async def _post(pool: ConnectionPool, engine: Engine, route: str) -> dict[str, Any]:
    try:
        status, body = await fetch(pool, engine, route, _TIMEOUT, method="POST")
    except (Unreachable, Died, TimeoutError) as error:
        return {"status": None, "error": str(error) or "it did not answer in time"}
    return {"status": status, "error": _fault(status, body)}


def _fault(status: int, body: bytes) -> str | None:
    if status == 404:
        return "it has no such route; vLLM has it only in its development mode"
    if status >= 300:
        return f"it answered {status}"
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if json.loads(body)["success"] is False:
            return "it declined, as it does while requests run; drain it and try again"
    return None
