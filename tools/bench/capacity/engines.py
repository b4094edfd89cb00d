"""Engines that keep time and compute nothing, so that one core can play hundreds."""

import asyncio
import json
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from aiohttp import web

from ..overhead.idle_engine import ANSWER, EVENT, MODELS, metrics_of
from ..stand_in import StandInServer

_USAGE = {"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 300}}
_END = f"data: {json.dumps(_USAGE)}\n\ndata: [DONE]\n\n".encode()


class _Engine(StandInServer):
    """Reports its load as vLLM does."""

    running = waiting = tokens = 0

    def _routes(self) -> list[web.RouteDef]:
        return [*super()._routes(), web.get("/metrics", self._metrics)]

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response(MODELS)

    async def _metrics(self, _: web.Request) -> web.Response:
        body = metrics_of(self.running, self.waiting, self.tokens)
        return web.Response(body=body, content_type="text/plain")


@dataclass(slots=True)
class _Answer:
    """A stream, and how many tokens it has yet to get."""

    response: web.StreamResponse
    left: int
    ended: asyncio.Future[None]


class StreamingEngine(_Engine):
    """Works in steps, as a GPU does: each gives one token to every answer."""

    def __init__(self, tokens: int, seconds: float) -> None:
        super().__init__()
        self._length, self._step = tokens, seconds / tokens
        self._answers = deque[_Answer]()

    async def __aenter__(self) -> Self:
        self._stepping = asyncio.create_task(self._keep_stepping())
        return await super().__aenter__()

    async def __aexit__(self, *_: object) -> None:
        self._stepping.cancel()
        for answer in self._answers:
            answer.ended.cancel()
        await super().__aexit__()

    async def _keep_stepping(self) -> None:
        due = time.monotonic()
        while True:
            await asyncio.sleep((due := due + self._step) - time.monotonic())
            for _ in range(len(self._answers)):
                if (answer := self._answers.popleft()).left:
                    answer.left, self.tokens = answer.left - 1, self.tokens + 1
                    with suppress(ConnectionError):
                        await answer.response.write(EVENT)
                        self._answers.append(answer)
                        continue
                if not answer.ended.done():
                    answer.ended.set_result(None)
            self.running = len(self._answers)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await request.read()
            await response.prepare(request)
            await response.write(EVENT)  # at once, so that all of the wait for it is the router's
            ended = asyncio.get_running_loop().create_future()
            self._answers.append(_Answer(response, self._length - 1, ended))
            await ended
            await response.write_eof(_END)
        return response


class SeatedEngine(_Engine):
    """Runs a few requests at a time, each for as long, and queues the rest."""

    def __init__(self, seats: int, seconds: float) -> None:
        super().__init__()
        self._seats, self._seconds = asyncio.Semaphore(seats), seconds
        self._work: set[asyncio.Task[None]] = set()

    async def __aexit__(self, *_: object) -> None:
        for task in self._work:
            task.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)
        await super().__aexit__()

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        with suppress(ConnectionError):
            await request.read()
        self._work.add(task := asyncio.create_task(self._take_a_seat()))
        task.add_done_callback(self._work.discard)
        await task
        return web.Response(body=ANSWER, content_type="application/json")

    async def _take_a_seat(self) -> None:
        self.waiting += 1
        async with self._seats:
            self.waiting, self.running = self.waiting - 1, self.running + 1
            await asyncio.sleep(self._seconds)
            self.running, self.tokens = self.running - 1, self.tokens + 1
