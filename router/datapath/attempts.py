"""Sends a request to one engine after another, as the scheduler says, until one answers."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic

import aiohttp

from ..dialects.answers import BUSY, is_cache_miss, is_caused_by_request, is_too_long
from ..http.headers import Priority
from ..media.aliases import rename_model
from ..messages import Assignment, Contents, Fault, Handle, Scheduling, Step, Stream
from ..upstream.call import Call, Outgoing, true_status
from ..upstream.errors import Died, Unreachable
from . import headers
from .exchange import Exchange


@dataclass(slots=True)
class Answer:
    """A reply that has begun, and that the client will get."""

    order: Assignment
    call: Call
    status: int  # which it stands for, even if a 200 hides it
    seconds: float  # which its engine took to begin it


class Attempts(Stream, Generic[Handle]):
    """Owns one request's calls to engines, until `close`.

    Usually one call is open at a time. If that one is stuck on a silent engine, the scheduler may
    ask for a *hedge*: a second attempt elsewhere, in a task of its own. The first success wins.
    """

    def __init__(
        self,
        scheduler: Scheduling[Handle],
        handle: Handle,
        exchange: Exchange,
        outgoing: Outgoing,
        contents: Contents,
        new_call: Callable[[Assignment, Outgoing], Call],
    ) -> None:
        self.outgoing = outgoing
        self._scheduler = scheduler
        self._handle = handle
        self._exchange = exchange
        self._contents = contents
        self._new_call = new_call
        self._model = contents.hints.model  # which the body names now
        self._calls: dict[int, Call] = {}  # the open ones, by their attempt's number
        self._aborted: int | None = None
        self._hedge: asyncio.Task[Answer | None] | None = None
        self._answer: Answer | None = None

    async def until_answered(self) -> Answer:
        """Raises a Refusal if no engine will answer."""
        order = await self._scheduler.place(self._handle, self._contents, self)
        try:
            answer = await self._send_until_answered(order)
            if answer is None and self._hedge:
                answer = await self._hedge
        finally:
            if hedge := self._hedge:
                hedge.cancel()
                await asyncio.gather(hedge, return_exceptions=True)
        assert answer, "the scheduler drops an attempt only while the other goes on"
        self._answer = answer
        for loser in self._calls.keys() - {answer.order.attempt}:
            self._calls.pop(loser).close()
        return answer

    def close(self) -> None:
        self.outgoing.body = ()  # or a traceback would keep it until the next collection
        while self._calls:
            self._calls.popitem()[1].close()

    @property
    def output(self) -> int:
        if not self._answer:
            return 0
        call = self._answer.call
        return max(0, call.events - call.opening_events) + call.pieces

    @property
    def is_backed_up(self) -> bool:
        return bool(self._answer and self._answer.call.content.is_paused)

    def hedge(self, attempt: int) -> None:
        is_hedging = self._hedge and not self._hedge.done()
        if attempt in self._calls and len(self._calls) == 1 and not (self._answer or is_hedging):
            self._hedge = asyncio.create_task(self._send_hedge(attempt))

    def restart_timeout(self, attempt: int) -> None:
        if attempt in self._calls:
            self._calls[attempt].restart_timeout()

    def abort(self, attempt: int, is_answered: bool) -> None:
        if attempt in self._calls and is_answered == bool(self._answer):
            self._aborted = attempt
            self._calls[attempt].time_out()

    async def _send_hedge(self, stuck: int) -> Answer | None:
        step = await self._scheduler.retry(self._handle, stuck, Fault("stuck"))
        if answer := await self._send_until_answered(step):
            self.abort(stuck, is_answered=False)  # which wakes the request's own task
        return answer

    async def _send_until_answered(self, step: Assignment | Step) -> Answer | None:
        """Returns None if the request's other attempt is to go on in place of this one."""
        while isinstance(order := step, Assignment):
            sent = time.monotonic()
            call = self._calls[order.attempt] = self._new_call(order, self._prepare(order))
            self._exchange.order = order
            status, fault = await self._begin(order, call, sent)
            if fault:
                self._exchange.order = None
                call.close_if_ended()  # since the wait for another slot may be long
                step = await self._scheduler.retry(self._handle, order.attempt, fault)
            if not fault or step is Step.RELAY:
                return Answer(order, call, status, time.monotonic() - sent)
            self._calls.pop(order.attempt).close()
        return None

    def _prepare(self, order: Assignment) -> Outgoing:
        outgoing = self.outgoing
        if self._exchange.priority is not Priority.NORMAL and not self._contents.hints.has_priority:
            headers.pass_on_priority(outgoing.headers, self._exchange, order.turn)
        if order.model != self._model and order.model and self._model:
            # Its alias has moved while it waited. A hedged attempt may still need the old body.
            body = b"".join((order.prefix, *outgoing.body))
            content_type = outgoing.headers.get("content-type", "")
            renamed = rename_model(body, content_type, self._model, order.model)
            outgoing = replace(outgoing, body=[memoryview(renamed)[len(order.prefix) :]])
            self.outgoing = outgoing
            self._model = order.model
        outgoing.prefix = order.prefix
        return outgoing

    async def _begin(self, order: Assignment, call: Call, sent: float) -> tuple[int, Fault | None]:
        """Reads until it knows the status that the reply stands for, and what is amiss with it."""
        exchange = self._exchange
        has_begun = False
        try:
            await call.begin()
            has_begun = True
            if exchange.is_background or exchange.stored_response:
                status = call.status  # such a response may be cancelled, and that is its answer
            else:
                status = await true_status(call, is_kept_alive=exchange.is_event_stream)
        except Unreachable as error:
            return 0, Fault("unreachable", cause=str(error))
        except Died:
            return 0, Fault("cut" if has_begun else "died")
        except aiohttp.SocketTimeoutError:
            return 0, Fault("aborted" if self._aborted == order.attempt else "timeout")

        if status < 400:
            return status, None
        if is_cache_miss(call.start):
            return status, Fault("cache_miss", status)
        if is_too_long(status, call.start):
            return status, Fault("too_long", status)
        is_busy = status == BUSY and not is_caused_by_request(call.start, time.monotonic() - sent)
        return status, Fault("busy" if is_busy or status == 429 else "error", status)
