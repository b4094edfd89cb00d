"""Sends one request to one engine after another, as the scheduler says, until one answers."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import aiohttp

from ..dialects.answers import BUSY, is_cache_miss, is_caused_by_request, is_too_long
from ..health.trial_sender import TrialSender
from ..http.headers import Priority
from ..media.aliases import rename_model
from ..media.template import Template
from ..messages import Assignment, Contents, Fault, ForwarderHandle, RequestHandle, Step, TrialOffer
from ..upstream.call import Call, Outgoing, true_status
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import ConnectionPool
from . import headers
from .exchange import Exchange
from .inspection import in_thread
from .relay import KeepAlive

R = TypeVar("R")

_ID_FIELD = re.compile(rb'"id"\s*:\s*"([\w-]+)"')  # The first is the response's own.
_ID_IS_WITHIN = 4096
_HASHED_ON_THE_LOOP = 2 * 2**20  # bytes. More would hold up other requests.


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
    _head: Outgoing  # with no body
    _template: Template
    _contents: Contents
    _model: str | None  # which the template names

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
        self,
        handle: RequestHandle,
        head: Outgoing,
        template: Template,
        contents: Contents,
        deliver: Callable[[Exchange, Call, int, bool], Awaitable[R]],
    ) -> R:
        """Hands the answer to `deliver`. Raises a Refusal if no engine will answer."""
        exchange = self._exchange
        self._handle = handle
        self._head = head
        self._template = template
        self._contents = contents
        self._model = contents.hints.model
        try:
            with KeepAlive(exchange):
                assignment, call, status, seconds = await self._first_answer()
            exchange.assignment = assignment
            handle.answered(assignment.attempt, status, _response_id(exchange, call))
            is_streamed = contents.hints.is_streamed
            if assignment.wants_copy and status < 400:
                offer = TrialOffer(
                    self._model, is_streamed, seconds, contents.prefix, contents.hides_names
                )
                self._trials.offer(offer, head, replace(template))
            # No retry can follow, and the answer may stream for a long time.
            template.clear()
            call.forget_body()
            handle.room.shrink_to(0)
            return await deliver(exchange, call, status, is_streamed)
        finally:
            # A traceback or a cycle would keep these alive until the next garbage collection.
            template.clear()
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
            call = Call(self._connections, assignment, await self._write(assignment), self._timeout)
            sent = time.monotonic()
            self._calls[assignment.attempt] = call
            self._exchange.assignment = assignment
            status, fault = await self._begin(call, assignment, sent)
            if fault:
                self._exchange.assignment = None
                call.close_if_ended()  # The wait for another slot may be long.
                step = await self._handle.retry(assignment.attempt, fault)
            if not fault or step is Step.RELAY:
                return _Answer(assignment, call, status, time.monotonic() - sent)
            self._calls.pop(assignment.attempt).close()
        return None

    async def _write(self, assignment: Assignment) -> Outgoing:
        """Builds the request afresh, as this attempt's engine must get it."""
        exchange = self._exchange
        head = self._head
        template = self._template
        if exchange.priority is not Priority.NORMAL and not self._contents.hints.has_priority:
            headers.pass_on_priority(head.headers, exchange, assignment.turn)
        if template.slots and template.bytes_to_hash(assignment.naming) > _HASHED_ON_THE_LOOP:
            body = await in_thread(template.write, assignment.naming)
        else:
            body = template.write(assignment.naming)
        if assignment.model != self._model and assignment.model and self._model:
            # Its alias has moved while it waited.
            content_type = head.headers.get("content-type", "")
            whole = b"".join((assignment.prefix, *body))
            renamed = rename_model(whole, content_type, self._model, assignment.model)
            body = [memoryview(renamed)[len(assignment.prefix) :]]
        return Outgoing(
            head.method, head.target, head.headers, body, head.at_most_once, assignment.prefix
        )

    async def _begin(
        self, call: Call, assignment: Assignment, sent: float
    ) -> tuple[int, Fault | None]:
        """Reads until it knows the status that the reply stands for, and what is wrong with it."""
        exchange = self._exchange
        has_begun = False
        try:
            await call.begin()
            has_begun = True
            if exchange.is_background or exchange.stored_response:
                status = call.status  # Such a response may be cancelled, and that is its answer.
            else:
                # A request whose files may miss must be able to go again until it has output.
                until_output = assignment.naming.may_miss
                status = await true_status(
                    call, is_kept_alive=exchange.is_event_stream, until_output=until_output
                )
        except Unreachable as error:
            return 0, Fault("unreachable", cause=str(error))
        except Died:
            return 0, Fault("cut" if has_begun else "died")
        except aiohttp.SocketTimeoutError:
            return 0, Fault("aborted" if self._aborted == assignment.attempt else "timeout")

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
