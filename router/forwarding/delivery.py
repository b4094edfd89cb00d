"""Gets one request answered: which failures move it to another engine, and who is to blame."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web

from ..fleet.engine import Engine
from ..fleet.fleet import Fleet
from ..fleet.track_record import Symptom
from ..http.answers import is_cache_miss, status_of_events
from ..http.errors import Refusal
from ..http.routes import RESPONSE_ID
from ..http.usage import Usage, UsageReader
from ..media.demand import Demand
from ..placement.pinned import Pinned, PinnedToEngine
from ..scoping.bodies import Opening
from ..upstream.call import Call, Outgoing
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Pool
from . import headers
from .background import BackgroundResponses
from .dispatcher import Dispatcher, Slot
from .exchange import Exchange
from .observer import Observer, RetryCause
from .relay import WENT_SILENT, relay
from .response_owners import read_response_id
from .ticket import Ticket
from .token_estimate import estimate_usage
from .trials import Trials
from .true_status import true_status

_BUSY = (429, 503)
# Any engine of a model has these, whatever its version, so a 404 there is the engine's fault.
_BASIC_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
_OPENING_EVENTS = 2  # a hung engine may still send as many
_LEFT_AT_ONCE = 0.5  # seconds after the first output: that client had what it came for
_MOST_TAKEN_BACK = 2  # times, so that a request that hangs engines cannot hang them all


@dataclass(slots=True, eq=False)
class Delivery:
    """One request's attempts. It is sent again only while no byte of a reply was relayed.

    While an engine has it, it is also that engine's `Attempt`.
    """

    fleet: Fleet
    dispatcher: Dispatcher
    pool: Pool
    request_timeout: float
    observer: Observer
    exchange: Exchange
    outgoing: Outgoing
    ticket: Ticket
    opening: Opening | None  # of a named client's body
    trials: Trials
    background: BackgroundResponses
    on_answer: Callable[[Engine, Call], None]  # called when no further attempt can follow
    _has_killed: bool = False
    _has_failed: bool = False
    _suspects: tuple[tuple[Engine, float], ...] = ()  # who failed it, and when it was sent
    sent: float = 0.0  # the latest attempt
    _engine: Engine | None = None
    _task: asyncio.Task[Any] | None = None
    _relayed: Call | None = None
    _events_seen: int = _OPENING_EVENTS
    _is_recalled: bool = False
    _taken_back: int = 0

    @property
    def key(self) -> Hashable:
        return getattr(self.ticket.plan, "key", None)

    @property
    def is_answered(self) -> bool:
        return self._relayed is not None

    def has_advanced(self) -> bool:
        if self._relayed is None or self._relayed.events <= self._events_seen:
            return False
        self._events_seen = self._relayed.events
        return True

    def take_back(self) -> None:
        if self.is_answered or self._is_recalled or self._taken_back >= _MOST_TAKEN_BACK:
            return
        if self.outgoing.at_most_once or isinstance(self.ticket.plan, PinnedToEngine):
            return
        engine = self._engine
        if engine and self._task and self.dispatcher.has_other_engine(self.ticket, engine):
            self._is_recalled = self._task.cancel()

    async def run(self) -> web.StreamResponse:
        self._task = asyncio.current_task()
        while True:
            async with (slot := self.dispatcher.slot(self.ticket)) as (engine, reason):
                self._address_to(engine, reason)
                try:
                    response = await self._attempt(engine)
                finally:
                    if self.outgoing.at_most_once:
                        self._follow_in_background(engine, slot)
                if response is not None:
                    return response
            self.exchange.engine = self.exchange.reason = ""

    def _address_to(self, engine: Engine, reason: str) -> None:
        exchange = self.exchange
        if self.opening:
            self.outgoing.opening = self.opening.for_engine(engine.kind)
            exchange.uncached = self.opening.uncached_on(engine.kind)
        exchange.engine, exchange.reason = engine.name, reason
        self.observer.on_attempt(exchange)
        if exchange.added_headers:
            self.outgoing.headers.update(exchange.added_headers)

    def _follow_in_background(self, engine: Engine, slot: Slot) -> None:
        """Work that outlasts its reply keeps its slot, and is reported only when it ends."""
        exchange, call = self.exchange, self._relayed
        # The router knows a named client's id even if that client left before the reply.
        response_id = (call and read_response_id(call.start)) or (
            self.opening and self.opening.response_id
        )
        if not (response_id and exchange.estimate and RESPONSE_ID.fullmatch(response_id)):
            return
        exchange.is_in_background, release = True, slot.keep()

        def on_end(usage: Usage | None) -> None:
            exchange.usage, exchange.estimate = usage, None if usage else self._estimate(engine)
            release()
            self.observer.on_finish(exchange)

        self.background.follow(engine, response_id, self.outgoing.headers, on_end)

    async def _attempt(self, engine: Engine) -> web.StreamResponse | None:
        self._engine, self.sent = engine, time.monotonic()
        # Tokenizing, or reading a stored response, works even on an engine whose model is hung.
        is_telling = self.ticket.runs_model and self.outgoing.method == "POST"
        if is_telling:
            engine.record.attempts[self] = None
        try:
            with Call(self.pool, engine, self.outgoing, self.request_timeout) as call:
                await call.begin()
                # A background or stored response may be cancelled, and that is its answer.
                is_final = self.outgoing.at_most_once or self.exchange.stored_response
                status = call.status if is_final else await true_status(call)
                self.exchange.engine_status = status
                if (cause := self._cause_to_retry(engine, call, status)) is None:
                    return await self._answer(engine, call, status, is_telling and status < 400)
        except (Unreachable, Died) as error:
            cause = self._survive(engine, error)
        except aiohttp.SocketTimeoutError:
            self._record_fault(engine, Symptom.SILENCE)
            message = f"{engine.name} sent nothing within the request timeout."
            raise Refusal(504, "engine_timeout", message, self._retry_advice()) from None
        except asyncio.CancelledError:
            if not (self._is_recalled and self._task and self._task.uncancel() == 0):
                if not self.is_answered:  # its client gave up waiting
                    self._record_fault(engine, Symptom.SILENCE)
                    # A stream shows its first token at once, so it has had none.
                    size = 0 if self.ticket.is_streamed else None
                    self.exchange.estimate = self._estimate(engine, size=size)
                raise
            cause, self._is_recalled = "silent", False
            self._taken_back += 1
            self._move_from(engine, is_suspect=False)
        finally:
            engine.record.attempts.pop(self, None)
        self.observer.on_retry(self.exchange, cause)
        return None

    def _cause_to_retry(self, engine: Engine, call: Call, status: int) -> RetryCause | None:
        if status < 400 or self.outgoing.at_most_once:
            return None
        if is_cache_miss(call.start):
            self.ticket.missed.add(engine)
            return "cache_miss" if self.dispatcher.has_other_engine(self.ticket, engine) else None
        if status in _BUSY:
            self.ticket.busy.add(engine)
            return "busy"
        may_be_its_fault = status >= 500 or (status == 404 and self._should_have_found(engine))
        if not may_be_its_fault or self._has_failed or not self._can_move_from(engine):
            return None
        self._has_failed = True
        self._move_from(engine, is_suspect=status != 404 or self._is_basic(engine))
        return "error"

    def _should_have_found(self, engine: Engine) -> bool:
        """Whether the request names nothing but a model that the engine lists."""
        hints, model = self.exchange.hints, self.ticket.model
        if self.exchange.stored_response or (hints and hints.previous_response):
            return False
        return bool(engine.listing and model in engine.listing.cards)

    def _is_basic(self, engine: Engine) -> bool:
        """False for what a healthy engine may lack: a newer route, or an adapter just unloaded."""
        card = engine.listing.cards.get(self.ticket.model or "") if engine.listing else None
        return self.exchange.route in _BASIC_ROUTES and not (card and card.get("parent"))

    def _survive(self, engine: Engine, error: Unreachable | Died) -> RetryCause:
        if isinstance(error, Unreachable):
            self.fleet.mark_down(engine, str(error))
            return "unreachable"
        if self._has_killed or self.outgoing.at_most_once:
            message = f"{engine.name} hung up on this request, and it is not safe to send again."
            raise Refusal(502, "engine_died", message, {"x-should-retry": "false"})
        self._has_killed = True
        self.ticket.waiting_since = time.monotonic()
        if self._can_move_from(engine):
            self._move_from(engine, is_suspect=True)
        return "died"

    def _can_move_from(self, engine: Engine) -> bool:
        is_pinned = isinstance(self.ticket.plan, Pinned)
        return not is_pinned and self.dispatcher.has_other_engine(self.ticket, engine)

    def _move_from(self, engine: Engine, *, is_suspect: bool) -> None:
        if is_suspect:
            self._suspects += ((engine, self.sent),)
        self.ticket.shunned.add(engine)
        self.ticket.waiting_since = time.monotonic()

    async def _answer(
        self, engine: Engine, call: Call, status: int, is_serving: bool
    ) -> web.StreamResponse:
        exchange, now = self.exchange, time.monotonic()
        exchange.first_byte_after = now - exchange.arrived
        self._relayed = call
        if is_serving:
            self.ticket.plan.on_answer()
            engine.window.on_answer(self.ticket, now)
            # The request has proved sound, so the engines that failed it earlier were at fault.
            for suspect, sent in self._suspects:
                suspect.record.on_fault(Symptom.ERROR, sent, now, self.key)
            if self.fleet.on_trial:
                self.trials.offer(self.ticket, self.outgoing, self.opening, now - self.sent)
        self.on_answer(engine, call)

        passed = headers.for_client(call.headers)
        headers.describe(passed, exchange)
        reader = UsageReader(is_stream=self.ticket.is_streamed)
        try:
            response, fault = await relay(exchange.request, call, passed, reader)
        except (asyncio.CancelledError, ConnectionError):
            if is_serving:
                self._count_tokens(engine, call, reader, is_whole=call.saw_last_event)
                self._record_departure(engine, call, now)
            raise
        if is_serving:
            self._count_tokens(engine, call, reader, is_whole=not fault)
        exchange.status = fault.status if fault else status
        if is_serving and fault:
            self._record_fault(engine, Symptom.SILENCE if fault is WENT_SILENT else Symptom.CUT)
        elif is_serving:  # not sooner: a hung engine may still open a stream
            self.fleet.credit(engine, now - self.sent, self.key)
        return response

    def _count_tokens(
        self, engine: Engine, call: Call, reader: UsageReader, *, is_whole: bool
    ) -> None:
        exchange = self.exchange
        exchange.usage = usage = reader.finish()
        if usage and usage.prompt:
            self.ticket.plan.on_usage(usage.prompt)
        # A background response's first reply only echoes the request, whatever it seems to count.
        is_unfinished = self.outgoing.at_most_once and not call.saw_last_event
        if is_unfinished or not (usage and is_whole):
            size = reader.size if is_whole else None
            exchange.estimate = self._estimate(engine, call.events, size)
        if is_whole and exchange.demand:
            output = (usage.output if usage else call.events) / exchange.demand.answers
            engine.learn_pace(output, time.monotonic() - self.sent)

    def _estimate(self, engine: Engine, events: int = 0, size: int | None = None) -> Usage:
        demand, hints = self.exchange.demand, self.exchange.hints
        paced = engine.pace * (time.monotonic() - self.sent)
        return estimate_usage(demand or Demand(hints.tokens if hints else 0), paced, events, size)

    def _record_departure(self, engine: Engine, call: Call, answered: float) -> None:
        """A client that leaves part-way may have had enough, or may have tired of a silence."""
        is_prompt = time.monotonic() - answered < _LEFT_AT_ONCE
        if self.has_advanced() or (is_prompt and status_of_events(call.start) is not None):
            self.fleet.credit(engine, answered - self.sent, self.key)
        elif 0 < call.events <= _OPENING_EVENTS:
            self._record_fault(engine, Symptom.SILENCE)

    def _record_fault(self, engine: Engine, symptom: Symptom) -> None:
        if self in engine.record.attempts:
            engine.record.on_fault(symptom, self.sent, time.monotonic(), self.key)

    def _retry_advice(self) -> dict[str, str]:
        return {"x-should-retry": "false"} if self.outgoing.at_most_once else {}
