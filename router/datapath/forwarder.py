"""Sends one request to one engine after another, as the scheduler says, and relays the answer."""

import asyncio
import re
import time
from dataclasses import replace
from typing import NamedTuple

import aiohttp
from aiohttp import web

from ..dialects.answers import BUSY, is_cache_miss, is_caused_by_request, is_too_long
from ..health.trial_sender import TrialSender
from ..http.headers import Priority
from ..media.aliases import rename_model
from ..messages import Assignment, Contents, Fault, ForwarderHandle, RequestHandle, Step, TrialOffer
from ..upstream.call import Call, Outgoing, true_status
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import ConnectionPool
from . import headers
from .exchange import Exchange
from .relay import KeepAlive, relay

_ID_FIELD = re.compile(rb'"id"\s*:\s*"([\w-]+)"')  # The first is the response's own.
_ID_IS_WITHIN = 4096


class _Answer(NamedTuple):
    """A reply that has begun, and that the client will get."""

    assignment: Assignment
    call: Call
    status: int  # which it stands for, even if a 200 hides that
    seconds: float  # which its engine took to begin it


class Forwarder(ForwarderHandle):
    """Owns one request's calls to engines. It reports what happens, and decides nothing.

    The request can be sent again until a byte of a reply is relayed. Usually one call is open at a
    time. If that one is stuck on a silent engine, the scheduler may ask for a *hedge*: a second
    attempt elsewhere, in a task of its own. The first success wins.
    """

    # `forward` sets these.
    _handle: RequestHandle
    _outgoing: Outgoing
    _contents: Contents
    _model: str | None  # which the body names now

    def __init__(
        self, exchange: Exchange, connections: ConnectionPool, timeout: float, trials: TrialSender
    ) -> None:
        self._exchange = exchange
        self._connections = connections
        self._timeout = timeout
        self._trials = trials
        self._calls: dict[int, Call] = {}  # the open ones, by their attempt's number
        self._aborted: int | None = None
        self._hedge: asyncio.Task[_Answer | None] | None = None
        self._answer: Call | None = None

    async def forward(
        self, handle: RequestHandle, outgoing: Outgoing, contents: Contents
    ) -> web.StreamResponse:
        """Raises a Refusal if no engine will answer."""
        exchange = self._exchange
        self._handle = handle
        self._outgoing = outgoing
        self._contents = contents
        self._model = contents.hints.model
        try:
            with KeepAlive(exchange):
                assignment, call, status, seconds = await self._first_answer()
            exchange.assignment = assignment
            handle.answered(assignment.attempt, status, _response_id(exchange, call))
            is_streamed = contents.hints.is_streamed
            if assignment.wants_copy and status < 400:
                offer = TrialOffer(assignment.model, is_streamed, seconds, contents.prefix)
                self._trials.offer(offer, self._outgoing)
            # No retry can follow, and the answer may stream for a long time.
            outgoing.body = self._outgoing.body = ()
            handle.room.shrink_to(0)
            return await relay(exchange, call, status, is_streamed)
        finally:
            # A traceback or a cycle would keep these alive until the next garbage collection.
            outgoing.body = self._outgoing.body = ()
            del self._handle
            while self._calls:
                self._calls.popitem()[1].close()

    @property
    def output(self) -> int:
        call = self._answer
        return max(0, call.events - call.opening_events) + call.pieces if call else 0

    @property
    def is_backed_up(self) -> bool:
        return bool(self._answer and self._answer.content.is_paused)

    def hedge(self, attempt: int) -> None:
        is_hedging = self._hedge and not self._hedge.done()
        if self._calls.keys() == {attempt} and not (self._answer or is_hedging):
            self._hedge = asyncio.create_task(self._send_hedge(attempt))

    def restart_timeout(self, attempt: int) -> None:
        if attempt in self._calls:
            self._calls[attempt].restart_timeout()

    def abort(self, attempt: int, is_answered: bool) -> None:
        if attempt in self._calls and is_answered == bool(self._answer):
            self._aborted = attempt
            self._calls[attempt].time_out()

    async def _first_answer(self) -> _Answer:
        assignment = await self._handle.place(self._contents)
        try:
            answer = await self._send_until_answered(assignment)
            if answer is None and self._hedge:
                answer = await self._hedge
        finally:
            if self._hedge:
                self._hedge.cancel()
                await asyncio.gather(self._hedge, return_exceptions=True)
        assert answer, "the scheduler drops an attempt only while the other goes on"
        self._answer = answer.call
        if len(self._calls) > 1:
            for loser in self._calls.keys() - {answer.assignment.attempt}:
                self._calls.pop(loser).close()
        return answer

    async def _send_hedge(self, stuck: int) -> _Answer | None:
        step = await self._handle.retry(stuck, Fault("stuck"))
        if answer := await self._send_until_answered(step):
            self.abort(stuck, is_answered=False)  # This wakes the request's own task.
        return answer

    async def _send_until_answered(self, step: Assignment | Step) -> _Answer | None:
        """Returns None if the request's other attempt is to go on in place of this one."""
        while isinstance(assignment := step, Assignment):
            sent = time.monotonic()
            call = Call(self._connections, assignment, self._adapt(assignment), self._timeout)
            self._calls[assignment.attempt] = call
            self._exchange.assignment = assignment
            status, fault = await self._begin(call, assignment.attempt, sent)
            if fault:
                self._exchange.assignment = None
                call.close_if_ended()  # The wait for another slot may be long.
                step = await self._handle.retry(assignment.attempt, fault)
            if not fault or step is Step.RELAY:
                return _Answer(assignment, call, status, time.monotonic() - sent)
            self._calls.pop(assignment.attempt).close()
        return None

    def _adapt(self, assignment: Assignment) -> Outgoing:
        """Returns the request as this attempt's engine must get it."""
        exchange = self._exchange
        outgoing = self._outgoing
        if exchange.priority is not Priority.NORMAL and not self._contents.hints.has_priority:
            headers.pass_on_priority(outgoing.headers, exchange, assignment.turn)
        if assignment.model != self._model and assignment.model and self._model:
            # Its alias has moved while it waited. A stuck attempt may still need the old body.
            body = b"".join((assignment.prefix, *outgoing.body))
            content_type = outgoing.headers.get("content-type", "")
            renamed = rename_model(body, content_type, self._model, assignment.model)
            outgoing = replace(outgoing, body=[memoryview(renamed)[len(assignment.prefix) :]])
            self._outgoing = outgoing
            self._model = assignment.model
        outgoing.prefix = assignment.prefix
        return outgoing

    async def _begin(self, call: Call, attempt: int, sent: float) -> tuple[int, Fault | None]:
        """Reads until it knows the status that the reply stands for, and what is wrong with it."""
        exchange = self._exchange
        has_begun = False
        try:
            await call.begin()
            has_begun = True
            if exchange.is_background or exchange.stored_response:
                status = call.status  # Such a response may be cancelled, and that is its answer.
            else:
                status = await true_status(call, is_kept_alive=exchange.is_event_stream)
        except Unreachable as error:
            return 0, Fault("unreachable", cause=str(error))
        except Died:
            return 0, Fault("cut" if has_begun else "died")
        except aiohttp.SocketTimeoutError:
            return 0, Fault("aborted" if self._aborted == attempt else "timeout")

        if status < 400:
            return status, None
        if is_cache_miss(call.start):
            return status, Fault("cache_miss", status)
        if is_too_long(status, call.start):
            return status, Fault("too_long", status)
        is_busy = status == BUSY and not is_caused_by_request(call.start, time.monotonic() - sent)
        return status, Fault("busy" if is_busy or status == 429 else "error", status)


def _response_id(exchange: Exchange, call: Call) -> str | None:
    found = exchange.route == "/v1/responses" and _ID_FIELD.search(call.start, 0, _ID_IS_WITHIN)
    return found[1].decode() if found else None
