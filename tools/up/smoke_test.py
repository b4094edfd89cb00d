"""Asks a newly started engine for an answer, before any client depends on it."""

import asyncio
import json
import time
from contextlib import closing
from typing import Any

from multidict import CIMultiDict

from limpet.router.dialects.answers import BUSY, FAILED, OK
from limpet.router.fleet.engine import Engine, State
from limpet.router.health.trial_sender import try_out
from limpet.router.http.headers import PROBE_ID, REQUEST_ID
from limpet.router.upstream.call import Outgoing
from limpet.router.upstream.errors import Symptom
from limpet.router.upstream.pool import ConnectionPool
from limpet.tools.check.pictures import new_picture
from limpet.tools.errors import CommandError

_RETRY_AFTER = 0.2
_PICTURE_SIDE = 224
_NOT_IMPLEMENTED = 501
_CHAT = "/v1/chat/completions"
_TEXT = "Count to 20."


async def smoke_test(engine: Engine, model: str, timeout: float) -> None:
    """Raises a CommandError if the engine hangs, or fails a plain request and answers none.

    An engine that refuses all of them with a 4xx passes, since a model for speech would do so.
    """
    picture = {"type": "image_url", "image_url": {"url": new_picture(_PICTURE_SIDE)}}
    requests: dict[str, dict[str, Any]] = {
        _CHAT: _chat(_TEXT),
        "/v1/completions": {"prompt": _TEXT, "max_tokens": 8},
        "/v1/embeddings": {"input": _TEXT},
    }
    failure = None
    with closing(ConnectionPool()) as pool:
        # A first picture is what most often runs an engine out of memory. A model for text refuses
        # it, sometimes with a 500, so all that counts is that the engine still answers afterwards.
        body = _chat([picture, {"type": "text", "text": _TEXT}])
        await _ask(pool, engine, _CHAT, body | {"model": model}, timeout)
        for route, body in requests.items():
            status, symptom = await _ask(pool, engine, route, body | {"model": model}, timeout)
            if status == OK and not symptom:
                return
            if status == OK or (status >= FAILED and status != _NOT_IMPLEMENTED):
                failure = failure or f"{route} gave {'a broken reply' if status == OK else status}"
    if failure:
        raise CommandError(f"{engine.name} failed its first request: {failure}")


def _chat(content: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 8}


async def _ask(
    pool: ConnectionPool, engine: Engine, route: str, body: dict[str, Any], timeout: float
) -> tuple[int, Symptom | None]:
    """Asks again for as long as the engine is busy, out of reach or asleep."""
    headers = CIMultiDict({"Content-Type": "application/json", REQUEST_ID: PROBE_ID})
    request = Outgoing("POST", route, headers, [json.dumps(body).encode()])
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if engine.state is not State.ASLEEP:
            status, symptom = await try_out(pool, engine, request, timeout)
            is_out_of_reach = status == FAILED and not symptom
            if not (status == BUSY or is_out_of_reach or symptom is Symptom.SILENCE):
                return status, symptom
        # A trainer may put the fleet to sleep at any moment, which is no fault of the edit.
        if engine.state is State.ASLEEP:
            deadline = time.monotonic() + timeout
        await asyncio.sleep(_RETRY_AFTER)
    raise CommandError(f"{engine.name} did not answer a request within {timeout:g} s")
