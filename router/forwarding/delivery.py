"""Gets one request answered: which failures move it to another engine, and who is to blame."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from ..fleet.engine import Engine
from ..fleet.fleet import Fleet
from ..http.answers import is_cache_miss
from ..http.errors import Refusal
from ..http.routes import NO_MODEL_PATHS
from ..http.usage import read_usage
from ..placement.pinned import Pinned
from ..upstream.call import Call, Died, Outgoing, Unreachable
from ..upstream.pool import Pool
from . import headers
from .dispatcher import Dispatcher
from .exchange import Exchange
from .observer import Observer, RetryCause
from .relay import WENT_SILENT, relay
from .ticket import Ticket
from .true_status import true_status

_BUSY = (429, 503)
# Seconds of ejection. The trial that follows costs a client little if the engine answers with an
# error, since the request moves on. If the engine hangs, it costs the whole request timeout.
_PAUSE_AFTER_ERRORS, _PAUSE_AFTER_TIMEOUTS = 5.0, 60.0


@dataclass(slots=True)
class Delivery:
    """One request's attempts. It is sent again only while no byte of a reply was relayed."""

    fleet: Fleet
    dispatcher: Dispatcher
    pool: Pool
    request_timeout: float
    observer: Observer
    exchange: Exchange
    outgoing: Outgoing
    ticket: Ticket
    on_answer: Callable[[Engine, Call], None]  # called when no further attempt can follow
    _has_killed: bool = False
    _has_failed: bool = False
    _suspects: tuple[tuple[Engine, float], ...] = ()  # who failed it, and when it was sent

    async def run(self) -> web.StreamResponse:
        while True:
            async with self.dispatcher.slot(self.ticket) as (engine, reason):
                self.exchange.engine, self.exchange.reason = engine.name, reason
                self.observer.on_attempt(self.exchange)
                if self.exchange.added_headers:
                    self.outgoing.headers.update(self.exchange.added_headers)
                if (response := await self._attempt(engine)) is not None:
                    return response
            self.exchange.engine = self.exchange.reason = ""

    async def _attempt(self, engine: Engine) -> web.StreamResponse | None:
        sent = time.monotonic()
        try:
            with Call(self.pool, engine, self.outgoing, self.request_timeout) as call:
                await call.begin()
                # A background or stored response may be cancelled, and that is its answer.
                is_final = self.outgoing.at_most_once or self.exchange.stored_response
                status = call.status if is_final else await true_status(call)
                self.exchange.engine_status = status
                if (cause := self._cause_to_retry(engine, call, status, sent)) is None:
                    return await self._answer(engine, call, status, sent)
        except Unreachable as error:
            cause = "unreachable"
            self.fleet.mark_down(engine, str(error))
        except Died:
            cause = "died"
            self._survive_death(engine, sent)
        except aiohttp.SocketTimeoutError:
            self._blame_for_silence(engine, sent)
            message = f"{engine.name} sent nothing within the request timeout."
            raise Refusal(504, "engine_timeout", message, self._retry_advice()) from None
        self.observer.on_retry(self.exchange, cause)
        return None

    def _cause_to_retry(
        self, engine: Engine, call: Call, status: int, sent: float
    ) -> RetryCause | None:
        if status < 400 or self.outgoing.at_most_once:
            return None
        if is_cache_miss(call.start):
            self.ticket.missed.add(engine)
            return "cache_miss" if self.dispatcher.has_other_engine(self.ticket, engine) else None
        if status in _BUSY:
            self.ticket.busy.add(engine)
            return "busy"
        if status < 500 or self._has_failed or not self._can_move_from(engine):
            return None
        self._has_failed = True
        self._move_from(engine, sent)
        return "error"

    def _survive_death(self, engine: Engine, sent: float) -> None:
        if self._has_killed or self.outgoing.at_most_once:
            message = f"{engine.name} hung up on this request, and it is not safe to send again."
            raise Refusal(502, "engine_died", message, {"x-should-retry": "false"})
        self._has_killed = True
        self.ticket.waiting_since = time.monotonic()
        if self._can_move_from(engine):
            self._move_from(engine, sent)

    def _can_move_from(self, engine: Engine) -> bool:
        is_pinned = isinstance(self.ticket.plan, Pinned)
        return not is_pinned and self.dispatcher.has_other_engine(self.ticket, engine)

    def _move_from(self, engine: Engine, sent: float) -> None:
        self._suspects += ((engine, sent),)
        self.ticket.shunned.add(engine)
        self.ticket.waiting_since = time.monotonic()

    async def _answer(
        self, engine: Engine, call: Call, status: int, sent: float
    ) -> web.StreamResponse:
        exchange = self.exchange
        exchange.first_byte_after = exchange.age
        self.on_answer(engine, call)
        if status < 400:
            if exchange.route not in NO_MODEL_PATHS:
                self.ticket.plan.on_answer()
                engine.window.on_answer(self.ticket, time.monotonic())
            # The request has proved sound, so the engines that failed it earlier were at fault.
            for suspect, when in self._suspects:
                cause = "it fails requests that other engines serve"
                self.fleet.blame(suspect, cause, sent=when, pause=_PAUSE_AFTER_ERRORS)

        passed = headers.for_client(call.headers)
        headers.describe(passed, exchange)
        try:
            response, fault = await relay(exchange.request, call, passed)
        finally:
            exchange.events = call.events
        exchange.status = fault.status if fault else status
        if fault is WENT_SILENT:
            self._blame_for_silence(engine, sent)
        elif exchange.status < 400:  # not sooner: a hung engine may still open a stream
            self.fleet.credit(engine)
            exchange.usage = read_usage(call.start, call.end)
            if exchange.usage and exchange.usage.prompt:
                self.ticket.plan.on_usage(exchange.usage.prompt)
        return response

    def _blame_for_silence(self, engine: Engine, since: float) -> None:
        self.fleet.blame(engine, "its requests time out", sent=since, pause=_PAUSE_AFTER_TIMEOUTS)

    def _retry_advice(self) -> dict[str, str]:
        return {"x-should-retry": "false"} if self.outgoing.at_most_once else {}
