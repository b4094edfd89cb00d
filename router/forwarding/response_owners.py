"""Which engine holds a stored response. Every other engine answers 404 for it."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Sequence

from multidict import CIMultiDict

from ..fleet.engine import Engine, State
from ..http.routes import RESPONSE_ID
from ..media.digest import digest_text
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Pool
from .headers import for_question

_CAPACITY = 65_536
_PATIENCE = 10
_ID_FIELD = re.compile(rb'"id"\s*:\s*"([\w-]+)"')  # the first is the response's own
_ID_IS_WITHIN = 4096


def read_response_id(reply_start: bytes) -> str | None:
    found = _ID_FIELD.search(reply_start, 0, _ID_IS_WITHIN)
    return found[1].decode() if found else None


class ResponseOwners:
    """Remembers the latest responses' engines, and asks the fleet about any other."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._names: OrderedDict[int, str] = OrderedDict()

    def learn(self, reply_start: bytes, engine: Engine) -> None:
        """Reads the id at the start of a reply. If it misses one, `find` will ask."""
        if response_id := read_response_id(reply_start):
            self._remember(response_id, engine)

    async def find(
        self, response_id: str, engines: Sequence[Engine], headers: CIMultiDict[str]
    ) -> str | None:
        """The owner's name, or None if every engine that is up denies having the response."""
        if name := self._names.get(digest_text("response", response_id)):
            return name
        if not RESPONSE_ID.fullmatch(response_id):  # it is about to become part of a path
            return None
        questions = [
            asyncio.create_task(self._ask(engine, response_id, for_question(headers)))
            for engine in engines
            if engine.state is State.UP
        ]
        undecided = None
        try:
            for answer in asyncio.as_completed(questions):
                engine, status = await answer
                if status == 200:
                    self._remember(response_id, engine)
                    return engine.name
                if status != 404:
                    undecided = engine.name
        finally:
            for question in questions:
                question.cancel()
        return undecided

    async def _ask(
        self, engine: Engine, response_id: str, headers: CIMultiDict[str]
    ) -> tuple[Engine, int | None]:
        path = f"/v1/responses/{response_id}"
        try:
            status, _ = await fetch(self._pool, engine, path, _PATIENCE, headers)
        except (Unreachable, Died, TimeoutError):
            return engine, None
        return engine, status

    def _remember(self, response_id: str, engine: Engine) -> None:
        self._names[digest_text("response", response_id)] = engine.name
        if len(self._names) > _CAPACITY:
            self._names.popitem(last=False)
