"""Gets one request answered: which failures move it to another engine, and who is to blame."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet
from ..health.judge import Judge
from ..health.record import Failure, Symptom
from ..http.answers import BUSY, is_cache_miss, is_earned
from ..http.errors import Refusal
from ..http.routes import RESPONSE_ID
from ..http.usage import Usage, UsageReader
from ..media.demand import Demand
from ..placement.pinned import Pinned, PinnedToEngine
from ..placement.priority import Priority
from ..queue.dispatcher import Dispatcher
from ..queue.ticket import Ticket
from ..scoping.bodies import Opening
from ..upstream.call import Call, Outgoing
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import Pool
from . import headers
from .attempt import Attempt, RetryCause
from .background import BackgroundResponses
from .exchange import Exchange
from .observer import Observer
from .relay import WENT_SILENT, relay
from .response_owners import read_response_id
from .token_estimate import estimate_usage
from .trials import Trials
from .true_status import true_status

# Any engine of a model has these, whatever its version, so a 404 there is the engine's fault.
_BASIC_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
_MOST_REMEMBERED = 15  # of its latest attempts, beside its first
_MOST_RECALLED = 2  # times, so that a request that hangs engines cannot hang them all


@dataclass(slots=True, eq=False)
class Delivery:
    """One request's attempts. It is sent again only while no byte of a reply was relayed."""

    fleet: Fleet
    dispatcher: Dispatcher
    judge: Judge
    pool: Pool
    request_timeout: float
    observer: Observer
    exchange: Exchange
    outgoing: Outgoing
    ticket: Ticket[Engine]
    opening: Opening | None  # of a named client's body
    trials: Trials
    background: BackgroundResponses
    on_answer: Callable[[Engine, Call], None]  # called when no further attempt can follow
    _has_killed: bool = False
    _has_failed: bool = False
    _suspects: tuple[tuple[Engine, float], ...] = ()  # who failed it, and when it was sent
    _recalls: int = 0
    _relayed: Call | None = None

    async def run(self) -> web.StreamResponse:
        exchange, ticket = self.exchange, self.ticket
        while True:
            engine, reason = await self.dispatcher.acquire(ticket)
            try:
                outcome = await self._try(engine, self._address_to(engine, reason))
            finally:
                if not (self.outgoing.at_most_once and self._follow_in_background(engine)):
                    self.dispatcher.release(ticket, exchange.tokens)
            if not isinstance(outcome, str):
                return outcome
            exchange.attempts[-1].retry_cause = outcome
            self.observer.on_retry(exchange, outcome)
            exchange.engine = exchange.reason = ""

    @property
    def _key(self) -> Hashable:
        """What placed it. Requests with one key go to one engine, so they may share a fault."""
        return getattr(self.ticket.plan, "key", None) or self.exchange.arrived

    def _address_to(self, engine: Engine, reason: str) -> Attempt:
        exchange, hints = self.exchange, self.exchange.hints
        if self.opening:
            self.outgoing.opening = self.opening.for_engine(engine.kind)
            exchange.uncached = self.opening.uncached_on(engine.kind)
        if exchange.priority is not Priority.NORMAL:
            turn = self.ticket.turn if engine.kind == "vllm" else Priority.NORMAL
            headers.pass_on_priority(self.outgoing.headers, exchange, turn)
        exchange.engine, exchange.reason = engine.name, reason
        attempt = Attempt(
            engine.name,
            reason,
            sent=time.monotonic(),
            is_streamed=bool(hints and hints.is_streamed),
            in_flight=engine.in_flight - 1,
            gauges=self.judge.records[engine].gauges,
        )
        exchange.attempts.append(attempt)
        del exchange.attempts[1:-_MOST_REMEMBERED]
        self.observer.on_attempt(exchange)
        if exchange.added_headers:
            self.outgoing.headers.update(exchange.added_headers)
        return attempt

    def _follow_in_background(self, engine: Engine) -> bool:
        """Work that outlasts its reply keeps its slot, and is reported only when it ends."""
        exchange, call = self.exchange, self._relayed
        # The router knows a named client's id even if that client left before the reply.
        response_id = (call and read_response_id(call.start)) or (
            self.opening and self.opening.response_id
        )
        if not (response_id and exchange.estimate and RESPONSE_ID.fullmatch(response_id)):
            return False
        exchange.is_in_background = True

        def on_end(usage: Usage | None) -> None:
            exchange.usage, exchange.estimate = usage, None if usage else self._estimate(engine)
            self.dispatcher.release(self.ticket, exchange.tokens)
            self.observer.on_finish(exchange)

        self.background.follow(engine, response_id, self.outgoing.headers, on_end)
        return True

    async def _try(self, engine: Engine, attempt: Attempt) -> web.StreamResponse | RetryCause:
        record = self.judge.records[engine]
        # Tokenizing, or reading a stored response, works even on an engine whose model is hung.
        if is_telling := self.ticket.runs_model and self.outgoing.method == "POST":
            record.on_send(attempt)
        call = attempt.call = Call(self.pool, engine, self.outgoing, self.request_timeout)
        attempt.may_move = lambda: self._may_be_recalled(engine)
        has_begun = False
        try:
            with call:
                await call.begin()
                has_begun = True
                # A background or stored response may be cancelled, and that is its answer.
                is_final = self.outgoing.at_most_once or self.exchange.stored_response
                status = call.status if is_final else await true_status(call)
                self.exchange.engine_status = status
                if status >= 400 and is_telling:
                    record.on_refusal(attempt, status, time.monotonic())
                return self._cause_to_retry(engine, call, status) or await self._answer(
                    engine, attempt, call, status, is_serving=is_telling and status < 400
                )
        except (Unreachable, Died) as error:
            # A paused vLLM cuts a Responses stream, where it would refuse a chat with a 503.
            if has_begun and await self.trials.is_busy(engine):
                self.ticket.busy.add(engine)
                return "busy"
            return self._survive(engine, error)
        except aiohttp.SocketTimeoutError:
            if attempt.is_recalled:
                self._recalls += engine.state is not State.ASLEEP
                self._move_from(engine, is_suspect=False)
                return "silent"
            self._blame(engine, Symptom.TIMEOUTS)
            message = f"{engine.name} sent nothing within the request timeout."
            advice = {"x-should-retry": "false"} if self.outgoing.at_most_once else {}
            raise Refusal(504, "engine_timeout", message, advice) from None
        except (asyncio.CancelledError, ConnectionError):
            if not attempt.is_answered:
                # A stream shows its first token at once, so it has had none.
                size = 0 if attempt.is_streamed else None
                self.exchange.estimate = self._estimate(engine, size=size)
            if attempt in record.attempts and not call.failure:
                self.judge.on_departure(engine, attempt, self._key, time.monotonic())
            raise
        finally:
            record.attempts.pop(attempt, None)
            attempt.call = attempt.may_move = None

    def _may_be_recalled(self, engine: Engine) -> bool:
        if self.outgoing.at_most_once or isinstance(self.ticket.plan, PinnedToEngine):
            return False
        has_other_engine = self.dispatcher.has_other_engine(self.ticket, engine)
        return has_other_engine and self._recalls < _MOST_RECALLED

    def _cause_to_retry(self, engine: Engine, call: Call, status: int) -> RetryCause | None:
        if status < 400:
            # It sent only comments for as long as they could be held, and was ejected meanwhile.
            is_hung = (
                not engine.healthy and call.start.startswith(b":") and b"data:" not in call.start
            )
            if is_hung and self._may_be_recalled(engine):
                self._recalls += 1
                self._move_from(engine, is_suspect=False)
                return "silent"
            return None
        if self.outgoing.at_most_once:
            return None
        if is_cache_miss(call.start):
            self.ticket.missed.add(engine)
            return "cache_miss" if self.dispatcher.has_other_engine(self.ticket, engine) else None
        seconds = time.monotonic() - self.exchange.attempts[-1].sent
        if status == 429 or (status == BUSY and not is_earned(call.start, seconds)):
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
        self.ticket.unserved = 0
        if self._can_move_from(engine):
            self._move_from(engine, is_suspect=True)
        return "died"

    def _can_move_from(self, engine: Engine) -> bool:
        is_pinned = isinstance(self.ticket.plan, Pinned)
        return not is_pinned and self.dispatcher.has_other_engine(self.ticket, engine)

    def _move_from(self, engine: Engine, *, is_suspect: bool) -> None:
        if is_suspect:
            self._suspects += ((engine, self.exchange.attempts[-1].sent),)
        self.ticket.shunned.add(engine)
        self.ticket.unserved = 0

    async def _answer(
        self, engine: Engine, attempt: Attempt, call: Call, status: int, *, is_serving: bool
    ) -> web.StreamResponse:
        exchange, now = self.exchange, time.monotonic()
        exchange.first_byte_after = now - exchange.arrived
        self._relayed, attempt.is_answered = call, True
        if is_serving:
            self.ticket.plan.on_answer()
            # The request has proved sound, so the engines that failed it earlier were at fault.
            for suspect, sent in self._suspects:
                self.judge.records[suspect].on_failure(Failure(Symptom.ERRORS, sent, now, None))
            if self.fleet.on_trial:
                self.trials.offer(self.ticket, self.outgoing, self.opening, attempt)
        self.on_answer(engine, call)

        passed = headers.for_client(call.headers)
        headers.describe(passed, exchange)
        reader, fault, is_over = UsageReader(is_stream=attempt.is_streamed), None, False
        try:
            response, fault = await relay(exchange.request, call, passed, reader)
            exchange.status = fault.status if fault else status
            is_over = True
            return response
        finally:
            if is_serving:
                is_whole = not (fault or call.failure) and (is_over or call.saw_last_event)
                self._count_tokens(engine, call, reader, is_whole=is_whole)
                exchange.status = status if is_whole else call.failure or exchange.status
                if is_whole:  # not sooner: a hung engine may still open a stream
                    self.judge.records[engine].on_success(attempt, time.monotonic())
                elif fault or call.failure:
                    self._blame(engine, Symptom.STALLS if fault is WENT_SILENT else Symptom.CUTS)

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
            engine.learn_pace(output, time.monotonic() - exchange.attempts[-1].sent)

    def _estimate(self, engine: Engine, events: int = 0, size: int | None = None) -> Usage:
        demand, hints = self.exchange.demand, self.exchange.hints
        paced = engine.pace * (time.monotonic() - self.exchange.attempts[-1].sent)
        return estimate_usage(demand or Demand(hints.tokens if hints else 0), paced, events, size)

    def _blame(self, engine: Engine, symptom: Symptom) -> None:
        attempt, record = self.exchange.attempts[-1], self.judge.records[engine]
        if attempt in record.attempts:
            record.on_failure(Failure(symptom, attempt.sent, time.monotonic(), self._key))
