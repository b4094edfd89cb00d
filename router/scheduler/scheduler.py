"""Decides each step of a request, and owns all that it holds: its slot, bytes and quota."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from ..clients.quotas import Quotas
from ..config.settings import MIB, RouterSettings
from ..dialects.usage import Usage
from ..fleet.catalog import Catalog
from ..fleet.engine import Engine, State
from ..fleet.fleet import Fleet
from ..health.outliers import OutlierDetector
from ..health.trials import Trials
from ..http.errors import Refusal
from ..http.headers import Priority
from ..http.routes import RESPONSE_ID
from ..media.hints import RoutingHints
from ..messages import (
    Arrival,
    Assignment,
    Contents,
    Fault,
    Offer,
    Outcome,
    Scheduling,
    Step,
    Stream,
    Trial,
)
from ..placement.plans import Deferred, Pinned, PinnedToEngine, UuidOwners
from ..placement.policy import Gauges, Plan, Reason
from ..placement.sticky import make_policy
from ..upstream.errors import Symptom
from ..upstream.pool import ConnectionPool
from .budget import Budget, Reservation
from .lines import Ticket
from .queue import RequestQueue
from .record import Attempt, Observer, Request, RetryCause, Stuck, count_tokens, estimate_usage
from .retries import Retries
from .stored_responses import BackgroundResponses, ResponseOwners

_MOST_REMEMBERED = 15  # of a request's latest attempts, beside its first
_BUDGETS_ON_DISK = 4


class Scheduler(Scheduling[Request]):
    """`Scheduling` says what each call means. `pool` is for the router's own short requests."""

    def __init__(
        self,
        settings: RouterSettings,
        fleet: Fleet,
        pool: ConnectionPool,
        ask_for_reading: Callable[[Engine, float], None],
        relist: Callable[[], Awaitable[None]],
    ) -> None:
        self.fleet, self.policy = fleet, make_policy(settings.policy)
        self._warm: set[str] = set()
        fleet.observers.append(self._forget_cold_engines)
        self.catalog, self.budget = Catalog(fleet), Budget(int(settings.max_buffered_mb * MIB))
        self.queue = RequestQueue(
            fleet, self.catalog, settings.queue_timeout, self.budget.limit, ask_for_reading
        )
        self.outliers = OutlierDetector(fleet, ask_for_reading)
        self.observers: list[Observer] = []
        self.requests: set[Request] = set()  # those that are open
        self.retired: dict[str, float] = {}  # models that take no request which arrives after then
        self._aliases = settings.aliases
        fleet.observers.append(self._follow_aliases)
        self.aliases_settled = asyncio.Event()
        self.aliases_settled.set()
        self._trials = Trials(self.catalog, self.queue, self.outliers, pool)
        self._retries = Retries(self.catalog, self.queue, self.outliers, self._trials)
        self._quotas, self._uuids, self._owners = Quotas(), UuidOwners(), ResponseOwners(pool)
        self._background = BackgroundResponses(pool, fleet.time_unit, settings.request_timeout)
        self._relist = relist
        self._room_on_disk = _BUDGETS_ON_DISK * self.budget.limit

    async def aclose(self) -> None:
        self._trials.close()
        await self._background.aclose()

    @property
    def waiting(self) -> int:
        """The requests that are in the queue, or wait to learn what an alias stands for."""
        held = () if self.aliases_settled.is_set() else self.requests
        return self.queue.waiting + sum(request.awaits_aliases for request in held)

    def on_gauges(self, engine: Engine, gauges: Gauges | None) -> None:
        self.policy.on_gauges(engine, gauges if engine.name in self._warm else None)
        self.outliers.on_gauges(engine, gauges, time.monotonic())

    def set_aliases(self, aliases: dict[str, str], *, are_settled: bool) -> None:
        """Until they are settled, new requests wait to learn what their aliases stand for."""
        self._aliases = aliases
        (self.aliases_settled.set if are_settled else self.aliases_settled.clear)()
        self._follow_aliases()

    async def arrived(self, arrival: Arrival) -> Request:
        return self.open(arrival)

    def open(self, arrival: Arrival) -> Request:
        self.requests.add(request := Request.of(arrival))
        return request

    async def admit(self, request: Request, is_short_of_sockets: bool) -> None:
        if is_short_of_sockets and (self.queue.is_paused or self.fleet.awaits_operator):
            # Held requests would take the last sockets, and `/admin/resume` could never connect.
            message = "The router is paused, and has too few open files to hold more requests."
            raise Refusal(503, "paused_and_full", message, {"Retry-After": "2"})
        self._quotas.admit(request)

    def room_for(self, request: Request) -> Reservation:
        if request.reservation is None:
            request.reservation = Reservation(self.budget, request.client.name, request.priority)
        return request.reservation

    async def may_spool(self, request: Request, model: str | None, size: int) -> bool:
        """Only a body tells its model, so any unread request may be for an engine that is idle."""
        catalog, fleet = self.catalog, self.fleet
        if not (self.budget.is_crowded and 0 < size <= self._room_on_disk and fleet.can_serve):
            return False
        if catalog.is_unknown(model) or len(catalog.engines_for(model)) == len(fleet.engines):
            return False
        request.spooled = size
        self._room_on_disk -= size
        return True

    async def _wait_for_aliases(self, request: Request) -> None:
        request.awaits_aliases, began = True, time.monotonic()
        try:
            await self.aliases_settled.wait()
        finally:
            request.awaits_aliases = False
            request.queued_for += time.monotonic() - began

    async def place(self, request: Request, contents: Contents, stream: Stream) -> Assignment:
        hints, client = contents.hints, request.client
        request.alias = contents.alias
        request.stream = stream
        request.hints, request.demand, request.prefix = hints, contents.demand, contents.prefix
        request.at_most_once = hints.is_background and request.route == "/v1/responses"
        if not self.aliases_settled.is_set():
            await self._wait_for_aliases(request)
        if request.alias and (model := self._aliases.get(request.alias)):
            _rename(request, model)
        for adapter in contents.adapters:
            client.require_model(adapter)
        if hints.previous_response:
            client.require_response(hints.previous_response)
        await self._check_model(request, hints)
        if client.tokens_per_minute:
            await self._quotas.take_advance(request)
        request.ticket = Ticket(
            await self._plan(request, hints),
            hints.model,
            issued=time.monotonic(),
            size=contents.size,
            tokens=hints.tokens,
            client=client.name,
            weight=client.weight,
            priority=request.priority,
            has_rivals=client.may_be_passed(request.priority),
            runs_model=request.runs_model,
        )
        if self.catalog.contexts_differ:
            self._retries.shun_short_contexts(request.ticket, hints)
        return await self._start_attempt(request)

    async def _start_attempt(self, request: Request) -> Assignment:
        assert request.stream, "`place` comes first"
        ticket, prefix = _ticket_of(request), b""
        if request.alias:
            self._follow_alias(request)
        engine, reason = await self.queue.acquire(ticket)
        if request.stuck:
            reason = Reason.FAILOVER
        if request.prefix:
            prefix = request.prefix.for_engine(engine.kind)
            request.uncached = request.prefix.uncached_on(engine.kind)
        record = self.outliers.records[engine]
        attempt = Attempt(
            engine,
            reason,
            sent=time.monotonic(),
            is_streamed=bool(request.hints and request.hints.is_streamed),
            in_flight=engine.in_flight - 1,
            gauges=record.gauges,
            stream=request.stream,
            number=request.attempts[-1].number + 1 if request.attempts else 0,
            on_stuck=partial(self._retries.rescue, request, ticket),
        )
        request.engine, request.reason = engine.name, reason
        request.current = attempt
        request.attempts.append(attempt)
        del request.attempts[1:-_MOST_REMEMBERED]
        if request.is_telling:
            record.on_send(attempt)
        for observer in self.observers:
            observer.on_attempt(request)
        return Assignment(
            engine.name,
            engine.endpoint,
            engine.base_path,
            engine.headers | request.added_headers if request.added_headers else engine.headers,
            prefix,
            reason,
            turn=ticket.turn if engine.kind == "vllm" else Priority.NORMAL,
            wants_copy=bool(self.fleet.on_trial) and _may_be_copied(request, ticket),
            attempt=attempt.number,
            model=ticket.model,
        )

    async def retry(self, request: Request, attempt: int, fault: Fault) -> Assignment | Step:
        if request.stuck and request.stuck.attempt.number == attempt:
            request.has_killed |= fault.kind in ("died", "cut")
            self._drop_stuck(request)
            return Step.DROP
        if fault.kind == "stuck" and not self._begin_hedge(request, attempt):
            return Step.DROP
        try:
            if fault.kind == "stuck" or await self._end_for_retry(request, fault):
                return await self._start_attempt(request)
        except Refusal:
            self._end_attempt(request.current)
            if not request.stuck:
                raise
        if not request.stuck:
            return Step.RELAY
        # The hedge has failed for good, but the stuck attempt may yet succeed.
        self._cancel_hedge(request)
        return Step.DROP

    async def _end_for_retry(self, request: Request, fault: Fault) -> bool:
        """Ends its attempt and returns True, unless the engine's reply is to be relayed."""
        ticket = _ticket_of(request)
        on_stuck, request.attempt.on_stuck = request.attempt.on_stuck, None
        if fault.status:
            self._note_reply(request, fault.status)
        if cause := await self._retries.decide(request, ticket, fault):
            self._end_attempt(request.current)
            self.queue.release(ticket)
            self._report_retry(request, cause)
        else:
            request.attempt.on_stuck = on_stuck
        return bool(cause)

    def _report_retry(self, request: Request, cause: RetryCause) -> None:
        request.attempt.retry_cause = cause
        for observer in self.observers:
            observer.on_retry(request, cause)
        request.engine = request.reason = ""

    def _begin_hedge(self, request: Request, number: int) -> bool:
        """Sets the attempt aside with its slot. False if it has failed or ended meanwhile."""
        attempt, ticket = request.current, _ticket_of(request)
        if not (attempt and attempt.number == number and attempt.on_stuck and request.may_hedge):
            return False
        request.may_hedge = request.may_leave_silence = False
        request.stuck = Stuck(attempt, replace(ticket, plan=Plan()))
        ticket.plan.on_release()
        ticket.choice = ticket.charged = None
        ticket.missed.add(attempt.engine)
        ticket.unserved = 0
        self._report_retry(request, "silent")
        request.current = None
        return True

    def _cancel_hedge(self, request: Request) -> None:
        """Makes the stuck attempt the request's only one again."""
        assert request.stuck
        (attempt, slot), ticket = request.stuck, _ticket_of(request)
        self._end_attempt(request.current)
        self.queue.release(ticket)
        ticket.choice, ticket.charged = slot.choice, slot.charged
        ticket.missed.discard(attempt.engine)
        attempt.retry_cause = None
        request.current, request.stuck = attempt, None
        request.engine, request.reason = attempt.engine.name, attempt.reason
        request.may_leave_silence = True

    def _drop_stuck(self, request: Request) -> None:
        if stuck := request.stuck:
            request.stuck = None
            _ticket_of(request).missed.discard(stuck.attempt.engine)
            self._end_attempt(stuck.attempt)
            self.queue.release(stuck.ticket)

    def _follow_aliases(self) -> None:
        if self._aliases:
            for request in [each for each in self.requests if each.alias]:
                self._follow_alias(request)

    def _follow_alias(self, request: Request) -> None:
        """Moves a request that has no engine now to the model that its alias now stands for."""
        ticket, hints = request.ticket, request.hints
        model = self._aliases.get(request.alias or "")
        if not (ticket and hints and model) or model == ticket.model or ticket.choice:
            return
        is_bound = isinstance(ticket.plan, PinnedToEngine)  # to a response that is stored there
        if is_bound or not request.client.may_use(model, request.alias):
            return
        if self.catalog.serves(model, may_be_alias=False):
            _rename(request, model)
            self.queue.redirect(ticket, model, self._plan_by_content(hints))

    def answered(
        self, request: Request, attempt: int, status: int, response_id: str | None
    ) -> None:
        if request.stuck and request.stuck.attempt.number == attempt:
            self._cancel_hedge(request)
        self._drop_stuck(request)
        self._note_answer(request, status, response_id)

    def _note_answer(self, request: Request, status: int, response_id: str | None) -> None:
        now, attempt = self._note_reply(request, status), request.attempt
        attempt.is_answered, request.first_byte_after = True, now - request.arrived
        if request.spooled:
            self._give_back_disk(request)
        if status < 400 and request.is_telling:
            _ticket_of(request).plan.on_answer()
            self._retries.on_served(request, now)
        if response_id:
            request.response_id = response_id
            self._owners.learn(response_id, attempt.engine)
        if status == 200 and request.hints and request.hints.uuids:
            self._uuids.learn(request.hints, attempt.engine.name)

    def finished(self, request: Request, outcome: Outcome) -> None:
        request.id, request.status = outcome.id, outcome.status
        if request.reservation:
            request.reservation.shrink_to(0)
        if request.spooled:
            self._give_back_disk(request)
        if request.stuck and not (
            request.current and request.current.is_open
        ):  # its hedge was waiting for a slot
            self._cancel_hedge(request)
        self._drop_stuck(request)
        if request.ticket:
            request.queued_for += request.ticket.waited
            if request.current and request.current.is_open:  # it is still on an engine
                self._count(request, request.ticket.plan, outcome)
                self._retries.on_outcome(request, outcome)
                self._end_attempt(request.current)
        if not (request.at_most_once and self._follow_in_background(request)):
            self._close(request)

    async def begin_trial(self, offer: Offer) -> Trial | None:
        return self._trials.begin(offer)

    def end_trial(self, engine: str, status: int | None, symptom: Symptom | None) -> None:
        self._trials.end(engine, status, symptom)

    async def _check_model(self, request: Request, hints: RoutingHints) -> None:
        client, catalog, model = request.client, self.catalog, hints.model
        if not (request.stored_response or request.route == "/version"):  # these name no model
            client.require_model(model, request.alias)
        if model in self.retired and request.arrived > self.retired[model]:
            raise Refusal(404, "model_not_found", f"The model {model!r} is no longer served.")
        if hints.is_unread and catalog.is_mixed:
            message = "The fleet has several models, and this body's `model` cannot be read."
            raise Refusal(400, "unreadable_body", message)
        # An engine may take any name for its own model, which such a key is not allowed.
        may_be_alias = client.models is None
        if model and not catalog.serves(model, may_be_alias=may_be_alias):
            await self._relist()
            is_served = catalog.serves(model, may_be_alias=may_be_alias)
            if not (is_served or catalog.may_be_resolved(model)):
                raise catalog.not_found(model)

    async def _plan(self, request: Request, hints: RoutingHints) -> Plan:
        engines = self.catalog.engines_for(hints.model)
        response_id = request.stored_response or hints.previous_response
        if response_id and (
            owner := await self._owners.find(response_id, engines, request.headers)
        ):
            return PinnedToEngine(owner)
        return self._plan_by_content(hints)

    def _plan_by_content(self, hints: RoutingHints) -> Plan:
        if hints.bare_uuids:
            return self._uuids.pin(hints)
        return Deferred(self.policy, hints, len(self.catalog.engines_for(hints.model)) or 1)

    def _note_reply(self, request: Request, status: int) -> float:
        request.engine_status = status
        now = self.outliers.records[request.attempt.engine].heard = time.monotonic()
        return now

    def _count(self, request: Request, plan: Plan, outcome: Outcome) -> None:
        attempt = request.attempt
        if not outcome.relayed:
            # A stream shows its first token at once, so one with no reply has had none.
            size = 0 if attempt.is_streamed and not attempt.is_answered else None
            request.estimate = estimate_usage(request, size=size)
        elif request.is_telling and (request.engine_status or 0) < 400:
            count_tokens(request, outcome.relayed)
            if request.usage and request.usage.prompt:
                plan.on_usage(request.usage.prompt)

    def _end_attempt(self, attempt: Attempt | None) -> None:
        if attempt is None:
            return
        attempt.is_open = False
        attempt.on_stuck = None
        self.outliers.records[attempt.engine].attempts.pop(attempt, None)

    def _follow_in_background(self, request: Request) -> bool:
        """Work that outlasts its reply keeps its slot, and is reported only when it ends."""
        # The router knows a named client's id even if that client left before the reply.
        response_id = request.response_id or (request.prefix and request.prefix.response_id)
        if not (response_id and request.estimate and RESPONSE_ID.fullmatch(response_id)):
            return False

        def on_end(usage: Usage | None) -> None:
            request.usage, request.estimate = usage, None if usage else estimate_usage(request)
            self._close(request)

        request.is_in_background = True
        self._background.follow(request.attempt.engine, response_id, request.headers, on_end)
        return True

    def _close(self, request: Request) -> None:
        self.requests.discard(request)
        if request.ticket:
            self.queue.release(request.ticket, request.tokens if request.ticket.charged else 0)
        self._quotas.settle(request)
        for observer in self.observers:
            observer.on_finish(request)

    def _give_back_disk(self, request: Request) -> None:
        self._room_on_disk += request.spooled
        request.spooled = 0

    def _forget_cold_engines(self) -> None:
        """An engine that was down has most likely restarted. If not, its keys still lead to it."""
        warm = {e.name for e in self.fleet.engines if e.state not in (State.DOWN, State.STARTING)}
        for name in self._warm - warm:
            self.policy.forget(name)
        self._warm = warm


def _ticket_of(request: Request) -> Ticket[Engine]:
    assert request.ticket, "`place` comes first"
    return request.ticket


def _may_be_copied(request: Request, ticket: Ticket[Engine]) -> bool:
    is_bound = request.at_most_once or isinstance(ticket.plan, Pinned)
    return request.is_telling and request.may_hedge and not is_bound


def _rename(request: Request, model: str) -> None:
    """The data path changes the body to match, when it gets the next order."""
    if request.hints and request.hints.model != model:
        request.hints.model = model
        if request.prefix:
            request.prefix.set_model(model)
