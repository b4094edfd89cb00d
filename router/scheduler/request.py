"""The steps of one request in the scheduler, from its arrival to its end."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..clients.media_names import NAMING_ROUTES
from ..clients.quotas import Charge
from ..dialects.usage import Usage
from ..fleet.engine import Engine
from ..fleet.pool import ModelPool
from ..http.errors import Refusal
from ..http.headers import Priority
from ..http.routes import RESPONSE_ID
from ..media.template import Naming
from ..messages import (
    Arrival,
    Assignment,
    Contents,
    Fault,
    ForwarderHandle,
    RequestEnd,
    RequestHandle,
    Scheduling,
    Step,
    TrialHandle,
    TrialOffer,
)
from ..placement.plans import Pinned, PinnedToEngine
from ..placement.policy import Plan, Reason
from .admission import Turn
from .budget import Reservation
from .record import Attempt, Request, RetryCause
from .retries import Retries
from .scheduler import Scheduler
from .sent_files import Delivery
from .split import Split, count_parts
from .turns import Rights, Ticket

_SHORT_ANSWER = 8  # tokens. Writing more would hide the time that the prompt took.
_ATTEMPTS_KEPT = 15  # the latest ones, beside the first


@dataclass(frozen=True)
class LocalScheduling(Scheduling):
    """Opens handles on the scheduler of this process."""

    scheduler: Scheduler

    @property
    def may_have_vllm(self) -> bool:
        return self.scheduler.sent_files.may_have_vllm

    async def open(self, arrival: Arrival, forwarder: ForwarderHandle) -> RequestHandle:
        return ActiveRequest(self.scheduler, arrival, forwarder)

    def open_trial(self, offer: TrialOffer) -> TrialHandle:
        return self.scheduler.trials.open(offer)


class _Stuck(NamedTuple):
    """An attempt that stays open on a silent engine while a hedge runs, and its slot there."""

    attempt: Attempt
    slot: Ticket


class ActiveRequest(RequestHandle):
    """Owns all that one request holds: its slot, its bytes and its part of a quota.

    `RequestHandle` says what each public method means.
    """

    # `place` sets these.
    _contents: Contents
    _ticket: Ticket
    _retries: Retries

    _split: Split | None = None  # Both a list that is split and each of its parts have this.
    _has_paid = False

    def __init__(self, scheduler: Scheduler, arrival: Arrival, forwarder: ForwarderHandle) -> None:
        fields: list[Any] = [*vars(arrival).values(), scheduler.clock]  # quicker than by name
        self.request = Request(*fields)
        self.forwarder = forwarder
        self._arrival = arrival
        self._scheduler = scheduler
        self._room: Reservation | None = None
        self._charge: Charge | None = None
        self._spooled = 0  # bytes on disk
        self._prefix = b""  # of the latest attempt's body
        self._stuck: _Stuck | None = None
        self._turn: Turn | None = None
        scheduler.requests.add(self.request)

    @property
    def room(self) -> Reservation:
        if self._room is None:
            request = self.request
            self._room = Reservation(self._scheduler.budget, request.client.name, request.priority)
        return self._room

    async def admit(self, is_short_of_sockets: bool) -> None:
        scheduler = self._scheduler
        request = self.request
        if is_short_of_sockets and (scheduler.queue.is_paused or scheduler.fleet.awaits_operator):
            # Held requests would take the last sockets, and the call to resume could never connect.
            message = "The router is paused, and has too few open files to hold more requests."
            raise Refusal(503, "paused_and_full", message, {"Retry-After": "2"})
        if request.client.scope:
            self._charge = scheduler.quotas.admit(
                request.client,
                runs_model=request.runs_model,
                is_about_stored=bool(request.stored_response),
            )

    async def may_spool(self, model: str | None, size: int) -> bool:
        """Only a body tells its model, so any unread request may be for an engine that is idle."""
        budget = self._scheduler.budget
        fleet = self._scheduler.fleet
        if not (budget.is_crowded and 0 < size <= budget.room_on_disk and fleet.can_serve):
            return False
        catalog = self._scheduler.catalog
        pool = catalog.find(model, may_guess=False) or catalog.find_resolvers(model)
        if pool is None or len(pool.engines) == len(fleet.engines):
            return False
        self._spooled = size
        budget.room_on_disk -= size
        return True

    async def count_parts(self, model: str | None) -> int:
        pool = self._scheduler.catalog.find(model, may_guess=self.request.client.models is None)
        return count_parts(pool.engines) if pool else 0

    async def begin_parts(self, contents: Contents) -> None:
        self._split = Split(self.request)
        await self._accept(contents)

    def open_part(self, forwarder: ForwarderHandle) -> "ActiveRequest":
        assert self._split
        part = ActiveRequest(self._scheduler, self._arrival, forwarder)
        part._split = self._split
        self._split.add(part.request)
        return part

    async def place(self, contents: Contents) -> Assignment:
        scheduler = self._scheduler
        request = self.request
        client = request.client
        hints = contents.hints
        if not request.whole:
            self._split = None  # If it was split, it goes whole after all.
        pool = await self._accept(contents)
        plan = None
        if response_id := request.stored_response or hints.previous_response:
            owner = await scheduler.responses.find_owner(response_id, pool.engines, request.headers)
            plan = PinnedToEngine(owner) if owner else None
        self._ticket = request.ticket = Ticket(
            plan or scheduler.plan_for(request, hints, pool),
            hints.model,
            pool,
            issued=scheduler.clock.now(),
            size=contents.size,
            tokens=hints.tokens,
            client=client.name,
            weight=client.weight,
            rights=Rights(request.priority, client.may_be_passed(request.priority)),
            runs_model=request.runs_model,
        )
        self._retries = Retries(scheduler, request, self._ticket)
        if scheduler.catalog.contexts_differ:
            self._retries.shun_short_contexts(hints)
        if request.shows_health and not (
            scheduler.keeps_order or request.whole or isinstance(self._ticket.plan, Pinned)
        ):
            self._ticket.hints = hints
            self._turn = scheduler.admission.enter(hints, self._ticket)
            if self._turn and self._turn.woken:
                await scheduler.admission.wait(self._turn)
        return await self._start_attempt()

    async def retry(self, attempt: int, fault: Fault) -> Assignment | Step:
        if self._stuck or fault.kind == "stuck":
            return await self._retry_with_hedge(attempt, fault)
        return await self._retry(fault)

    async def _retry(self, fault: Fault) -> Assignment | Step:
        attempt = self.request.current
        if attempt and attempt.delivery and await attempt.delivery.try_again(fault):
            return self._assignment(attempt)  # It keeps its slot, and nobody is to blame.
        try:
            if fault.kind == "stuck" or await self._end_for_retry(fault):
                return await self._start_attempt()
        except Refusal:
            self._end_attempt(self.request.current)
            raise
        return Step.RELAY

    async def _retry_with_hedge(self, attempt: int, fault: Fault) -> Assignment | Step:
        """Begins a hedge, or handles a fault of either attempt. Neither may fail the other."""
        if self._stuck and self._stuck.attempt.number == attempt:
            self._retries.has_killed |= fault.kind in ("died", "cut")
            self._drop_stuck()
            return Step.DROP
        if fault.kind == "stuck" and not self._set_aside(attempt):
            return Step.DROP
        try:
            step = await self._retry(fault)
            if isinstance(step, Assignment) or not self._stuck:
                return step
        except Refusal:
            if not self._stuck:
                raise
        # The hedge has failed for good, but the stuck attempt may yet succeed.
        self._cancel_hedge(self._stuck)
        return Step.DROP

    def answered(self, attempt: int, status: int, response_id: str | None) -> None:
        if self._stuck and self._stuck.attempt.number == attempt:
            self._cancel_hedge(self._stuck)
        self._drop_stuck()
        request = self.request
        winner = request.current
        assert winner
        now = self._note_reply(winner, status)
        winner.is_answered = True
        request.first_byte_after = now - request.arrived
        self._give_back_disk()
        if (delivery := winner.delivery) and status < 400:
            delivery.end(is_answered=True)
            request.files_not_sent = len(left_out := delivery.left_out)
            request.bytes_not_sent = sum(file.size for file in left_out)
            request.name_misses = int(delivery.has_missed)
        if status < 400 and request.shows_health:
            self._ticket.plan.on_answer()
            self._retries.blame_suspects()
            if self._turn:
                self._scheduler.admission.on_answer(self._turn, winner.engine)
            if winner.is_streamed:
                self._time_prefill(winner)
        if response_id:
            request.response_id = response_id
            self._scheduler.responses.learn_owner(response_id, winner.engine)
        if status == 200 and request.hints and request.hints.uuids:
            self._scheduler.uuids.learn(request.hints, winner.engine.name)

    def close(self, end: RequestEnd) -> None:
        request = self.request
        request.id = end.id or request.id
        request.status = end.status
        request.headers_at = end.relayed.headers_at if end.relayed else None
        if self._room:
            self._room.shrink_to(0)
        self._give_back_disk()
        if self._stuck and not (request.current and request.current.is_open):
            self._cancel_hedge(self._stuck)  # which was still waiting for a slot
        self._drop_stuck()
        if request.ticket:
            request.queued_for += request.ticket.waited
        if (attempt := request.current) and attempt.is_open:
            self._count_tokens(attempt, end)
            self._retries.report_end(attempt, end)
            self._end_attempt(attempt)
        if not (attempt and request.at_most_once and self._follow_in_background(attempt)):
            self._finish()

    async def _accept(self, contents: Contents) -> ModelPool:
        """Checks what the body asks for against the client's rights and quota."""
        request = self.request
        client = request.client
        self._contents = contents
        hints = request.hints = contents.hints
        request.demand = contents.demand
        request.prefix = contents.prefix
        request.alias = contents.alias
        request.at_most_once = hints.is_background and request.route == "/v1/responses"
        for adapter in contents.adapters:
            client.require_model(adapter)
        if hints.previous_response:
            client.require_response(hints.previous_response)
        pool = await self._scheduler.models.resolve(request, hints)
        if client.tokens_per_minute and not self._has_paid:
            await self._pay_advance()
            self._has_paid = True
        return pool

    async def _pay_advance(self) -> None:
        request = self.request
        if not (self._charge and request.demand and request.runs_model):
            return
        began = request.clock.now()
        try:
            await self._charge.pay_advance(request.demand)
        finally:
            request.queued_for += request.clock.now() - began

    async def _start_attempt(self) -> Assignment:
        scheduler = self._scheduler
        request = self.request
        ticket = self._ticket
        if request.alias:
            scheduler.follow_alias(request)
        engine, reason = await scheduler.queue.acquire(ticket)
        if self._split:
            self._split.check_weights(engine, ticket.model, scheduler.queue.resumed_at)
        if self._stuck:
            reason = Reason.FAILOVER
        if self._turn:
            scheduler.admission.on_placed(self._turn, engine)
        if request.prefix:
            self._prefix = request.prefix.for_engine(engine.kind)
            request.uncached = request.prefix.uncached_on(engine.kind)
        delivery = await self._deliver_to(engine) if self._names_on(engine) else None

        record = scheduler.outliers.records[engine]
        attempt = Attempt(
            request.attempts[-1].number + 1 if request.attempts else 0,
            engine,
            reason,
            sent=scheduler.clock.now(),
            is_streamed=self._contents.hints.is_streamed,
            in_flight=engine.in_flight - 1,
            gauges=record.gauges,
            forwarder=self.forwarder,
            on_silence=self._retries.on_silence,
            delivery=delivery,
        )
        request.current = attempt
        request.engine = engine.name
        request.reason = reason
        request.attempts.append(attempt)
        del request.attempts[1:-_ATTEMPTS_KEPT]
        if request.shows_health:
            record.on_send(attempt)
        for observer in scheduler.observers:
            observer.on_attempt(request)
        return self._assignment(attempt)

    def _names_on(self, engine: Engine) -> bool:
        """Whether any router may have put files under names on that engine."""
        return engine.kind == "vllm" and self._scheduler.sent_files.is_on

    async def _deliver_to(self, engine: Engine) -> Delivery | None:
        if self._contents.hides_names:
            message = (
                "The router must read a body to replace any `uuid` in it, but cannot read this one."
            )
            raise Refusal(400, "unreadable_body", message)
        if not self._contents.fields or self.request.route not in NAMING_ROUTES:
            return None
        delivery = Delivery(self._scheduler.sent_files, engine, self._contents)
        await delivery.begin(self.request)
        return delivery

    def _assignment(self, attempt: Attempt) -> Assignment:
        request = self.request
        engine = attempt.engine
        return Assignment(
            engine.name,
            engine.endpoint,
            engine.base_path,
            engine.headers | request.added_headers if request.added_headers else engine.headers,
            self._prefix,
            attempt.reason,
            turn=self._ticket.turn if engine.kind == "vllm" else Priority.NORMAL,
            wants_copy=bool(self._scheduler.fleet.on_trial) and self._retries.may_be_copied,
            attempt=attempt.number,
            model=self._ticket.model,
            naming=attempt.delivery.naming if attempt.delivery else Naming(self._names_on(engine)),
        )

    async def _end_for_retry(self, fault: Fault) -> bool:
        """Ends the attempt and returns True, unless the engine's reply is to be relayed."""
        attempt = self.request.current
        assert attempt
        if fault.status:
            self._note_reply(attempt, fault.status)
        attempt.on_silence = None  # The decision may take a moment, and needs no hedge meanwhile.
        cause = await self._retries.decide(attempt, fault)
        if cause is None:
            attempt.on_silence = self._retries.on_silence
            return False
        self._end_attempt(attempt)
        self._scheduler.queue.release(self._ticket)
        self._report_retry(attempt, cause)
        return True

    def _report_retry(self, attempt: Attempt, cause: RetryCause) -> None:
        attempt.retry_cause = cause
        for observer in self._scheduler.observers:
            observer.on_retry(self.request, cause)
        self.request.engine = self.request.reason = ""

    def _set_aside(self, number: int) -> bool:
        """Lets the attempt keep its slot, and frees the ticket for a hedge. False if it is over."""
        attempt = self.request.current
        if not (attempt and attempt.number == number and attempt.on_silence):
            return False
        if not self._retries.begin_hedge():
            return False
        ticket = self._ticket
        self._stuck = _Stuck(attempt, replace(ticket, plan=Plan()))
        ticket.plan.on_release()
        ticket.choice = ticket.charged = None
        ticket.excluded.add(attempt.engine)
        ticket.unserved = 0
        self._report_retry(attempt, "silent")
        self.request.current = None
        return True

    def _cancel_hedge(self, stuck: _Stuck) -> None:
        """Makes the stuck attempt the request's only one again."""
        request = self.request
        ticket = self._ticket
        self._end_attempt(request.current)
        self._scheduler.queue.release(ticket)
        ticket.choice = stuck.slot.choice
        ticket.charged = stuck.slot.charged
        ticket.excluded.discard(stuck.attempt.engine)
        stuck.attempt.retry_cause = None
        request.current = stuck.attempt
        request.engine = stuck.attempt.engine.name
        request.reason = stuck.attempt.reason
        self._retries.may_leave_silence = True
        self._stuck = None

    def _drop_stuck(self) -> None:
        if stuck := self._stuck:
            self._stuck = None
            self._ticket.excluded.discard(stuck.attempt.engine)
            self._end_attempt(stuck.attempt)
            self._scheduler.queue.release(stuck.slot)

    def _note_reply(self, attempt: Attempt, status: int) -> float:
        now = self._scheduler.clock.now()
        self.request.engine_status = status
        self._scheduler.outliers.records[attempt.engine].replied_at = now
        return now

    def _end_attempt(self, attempt: Attempt | None) -> None:
        if attempt:
            attempt.is_open = False
            attempt.on_silence = None
            if attempt.delivery:
                attempt.delivery.end(is_answered=False)
            self._scheduler.outliers.records[attempt.engine].attempts.pop(attempt, None)

    def _count_tokens(self, attempt: Attempt, end: RequestEnd) -> None:
        request = self.request
        if not end.relayed:
            # A stream shows its first token at once, so one with no reply has had none.
            has_no_output = attempt.is_streamed and not attempt.is_answered
            request.estimate_tokens(attempt, size=0 if has_no_output else None)
        elif request.shows_health and (request.engine_status or 0) < 400:
            request.count_tokens(attempt, end.relayed)
            if request.usage and request.usage.prompt:
                self._ticket.plan.on_usage(request.usage.prompt)
                if not attempt.is_streamed and request.usage.output <= _SHORT_ANSWER:
                    self._time_prefill(attempt)

    def _time_prefill(self, attempt: Attempt) -> None:
        self._ticket.plan.on_timed(self._scheduler.clock.now() - attempt.sent)

    def _follow_in_background(self, attempt: Attempt) -> bool:
        """Work that outlasts its reply keeps its slot, and is finished only when that work ends."""
        request = self.request
        # The router chose a named client's id, and so knows it even if the client left early.
        response_id = request.response_id or (request.prefix and request.prefix.response_id)
        if not (response_id and request.estimate and RESPONSE_ID.fullmatch(response_id)):
            return False

        def on_end(usage: Usage | None) -> None:
            request.usage = usage
            request.estimate = None
            if not usage:
                request.estimate_tokens(attempt)
            self._finish()

        request.is_in_background = True
        self._scheduler.responses.follow(attempt.engine, response_id, request.headers, on_end)
        return True

    def _finish(self) -> None:
        scheduler = self._scheduler
        request = self.request
        scheduler.requests.discard(request)
        if ticket := request.ticket:
            scheduler.queue.release(ticket, request.tokens if ticket.charged else 0)
        if request.whole:
            return  # A part is charged and reported along with the others.
        if self._split:
            self._split.sum_up()
        if self._turn:
            scheduler.admission.leave(self._turn, request.usage and request.usage.prompt)
        if self._charge:
            self._charge.settle(request.tokens, request.output_tokens)
        for observer in scheduler.observers:
            observer.on_finish(request)

    def _give_back_disk(self) -> None:
        self._scheduler.budget.room_on_disk += self._spooled
        self._spooled = 0
