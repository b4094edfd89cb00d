"""Which engine holds a stored response. Every other engine answers 404 for it."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence

from multidict import CIMultiDict

from ..fleet.engine import Engine, State
from ..http.headers import for_question
from ..http.routes import RESPONSE_ID
from ..media.digest import digest_text
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Pool

_CAPACITY = 65_536
_PATIENCE = 10


class ResponseOwners:
    """Remembers the latest responses' engines, and asks the fleet about any other."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._names: OrderedDict[int, str] = OrderedDict()

    def learn(self, response_id: str, engine: Engine) -> None:
        self._names[digest_text("response", response_id)] = engine.name
        if len(self._names) > _CAPACITY:
            self._names.popitem(last=False)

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
                    self.learn(response_id, engine)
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
