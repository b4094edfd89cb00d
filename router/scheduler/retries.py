"""Which failures move a request to another engine, and who is to blame for them."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

from ..fleet.catalog import Catalog
from ..fleet.engine import Engine
from ..health.outliers import OutlierDetector
from ..health.record import Failure
from ..health.trials import Trials
from ..http.errors import Refusal
from ..http.headers import ENGINE, REASON
from ..media.hints import RoutingHints
from ..messages import Fault, Outcome
from ..placement.plans import Pinned, PinnedToEngine
from ..upstream.errors import Symptom
from .lines import Ticket
from .queue import RequestQueue
from .record import Attempt, Request, RetryCause

# Any engine of a model has these, whatever its version, so a 404 there is the engine's fault.
_BASIC_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")


@dataclass(frozen=True)
class Retries:
    """Weighs each request's latest attempt, and leaves notes on its ticket and with the judge."""

    catalog: Catalog
    queue: RequestQueue
    outliers: OutlierDetector
    trials: Trials

    async def decide(
        self, request: Request, ticket: Ticket[Engine], fault: Fault
    ) -> RetryCause | None:
        """Why to try again, or None to pass the reply on. With no reply, raises a Refusal."""
        attempt = request.attempt
        engine = attempt.engine
        match fault.kind:
            case "unreachable":
                self.outliers.fleet.mark_down(engine, fault.cause)
                return "unreachable"
            # A paused vLLM cuts a Responses stream, where it would refuse a chat with a 503.
            case "cut" if await self.trials.is_busy(engine):
                ticket.busy.add(engine)
                return "busy"
            case "died" | "cut":
                return self._survive(request, ticket, engine)
            case "timeout":
                self._blame(request, Symptom.TIMEOUTS)
                message = f"{engine.name} sent nothing within the request timeout."
                raise _final(request, 504, "engine_timeout", message, request.at_most_once)
            case "aborted":
                request.may_hedge = request.may_leave_silence = False
                _move_from(request, ticket, is_suspect=False)
                return "silent"
        if request.is_telling:
            self.outliers.records[engine].on_refusal(attempt, fault.status or 0, time.monotonic())
        return None if request.at_most_once else self._after_refusal(request, ticket, fault)

    def shun_short_contexts(self, ticket: Ticket[Engine], hints: RoutingHints) -> None:
        """By its text alone, since models differ widely in the tokens that they give an image."""
        engines = self.catalog.engines_for(ticket.model)
        tokens = sum(block.tokens for block in hints.blocks if block.media is None)
        needed = min(tokens, max((engine.context for engine in engines), default=0))
        if not isinstance(ticket.plan, Pinned):
            ticket.shunned.update(engine for engine in engines if engine.context < needed)

    def rescue(
        self, request: Request, ticket: Ticket[Engine], attempt: Attempt, is_overdue: bool
    ) -> None:
        """Hedges an attempt on a silent engine, which loses no work if that is only slow.

        Only one that is overdue is given up: a stream that has begun then ends with an error, and
        a request that has no hedge under way moves.
        """
        if attempt.is_answered:
            if is_overdue:
                attempt.stream.abort(attempt.number, is_answered=True)
            return
        is_bound = request.at_most_once or isinstance(ticket.plan, PinnedToEngine)
        if is_bound or not self.queue.has_other_engine(ticket, attempt.engine):
            return
        if request.may_hedge and not isinstance(ticket.plan, Pinned):
            attempt.stream.hedge(attempt.number)
        elif is_overdue and request.may_leave_silence:
            attempt.stream.abort(attempt.number, is_answered=False)

    def on_served(self, request: Request, now: float) -> None:
        """The request has proved sound, so the engines that failed it earlier were at fault."""
        for attempt in request.suspects:
            failure = Failure(Symptom.ERRORS, attempt.sent, now, None)
            self.outliers.records[attempt.engine].on_failure(failure)

    def on_outcome(self, request: Request, outcome: Outcome) -> None:
        attempt, relayed = request.attempt, outcome.relayed
        if attempt not in (record := self.outliers.records[attempt.engine]).attempts:
            return
        if relayed and relayed.is_whole:  # not sooner: a hung engine may still open a stream
            record.on_success(attempt, time.monotonic())
        elif relayed and relayed.symptom:
            self._blame(request, relayed.symptom)
        elif outcome.was_abandoned:
            self.outliers.on_departure(attempt.engine, attempt, _key(request), time.monotonic())

    def _after_refusal(
        self, request: Request, ticket: Ticket[Engine], fault: Fault
    ) -> RetryCause | None:
        engine, status = request.attempt.engine, fault.status or 0
        if fault.kind == "cache_miss":
            ticket.missed.add(engine)
            return "cache_miss" if self.queue.has_other_engine(ticket, engine) else None
        if fault.kind == "too_long":  # It waits for a larger one that is down, as for any other.
            larger = self._rule_out(ticket, lambda other: other.context <= engine.context)
            return "too_long" if larger else None
        if status == 404 and ticket.model and self.catalog.may_be_resolved(ticket.model):
            others = self._rule_out(ticket, partial(_resolves_no_more, engine))
            if any(other.healthy for other in others):
                return "error"  # another may find it
            raise self.catalog.not_found(ticket.model)
        if fault.kind == "busy":
            ticket.busy.add(engine)
            return "busy"
        models = engine.listing.models if engine.listing else {}
        names_more = request.stored_response or (request.hints and request.hints.previous_response)
        may_be_its_fault = status >= 500 or (
            status == 404 and ticket.model in models and not names_more
        )
        if not may_be_its_fault or request.has_failed or not self._can_move(ticket, engine):
            return None
        request.has_failed = True
        # A healthy engine may lack a newer route, or an adapter that was just unloaded.
        is_basic = request.route in _BASIC_ROUTES and not models.get(ticket.model or "")
        _move_from(request, ticket, is_suspect=status != 404 or is_basic)
        return "error"

    def _rule_out(self, ticket: Ticket[Engine], is_alike: Callable[[Engine], bool]) -> list[Engine]:
        """Keeps it from all that would refuse it alike, and returns the rest."""
        if isinstance(ticket.plan, Pinned) or self.catalog.is_unknown(ticket.model):
            return []
        engines = self.catalog.engines_for(ticket.model)
        ticket.missed.update(filter(is_alike, engines))
        return [engine for engine in engines if engine.listing and engine not in ticket.missed]

    def _survive(self, request: Request, ticket: Ticket[Engine], engine: Engine) -> RetryCause:
        if request.has_killed or request.at_most_once:
            message = f"{engine.name} hung up on this request, and it is not safe to send again."
            raise _final(request, 502, "engine_died", message, is_unsafe_to_repeat=True)
        request.has_killed, ticket.unserved = True, 0
        if self._can_move(ticket, engine):
            _move_from(request, ticket, is_suspect=True)
        return "died"

    def _can_move(self, ticket: Ticket[Engine], engine: Engine) -> bool:
        is_pinned = isinstance(ticket.plan, Pinned)
        return not is_pinned and self.queue.has_other_engine(ticket, engine)

    def _blame(self, request: Request, symptom: Symptom) -> None:
        attempt = request.attempt
        if attempt in (record := self.outliers.records[attempt.engine]).attempts:
            record.on_failure(Failure(symptom, attempt.sent, time.monotonic(), _key(request)))


def _final(
    request: Request, status: int, code: str, message: str, is_unsafe_to_repeat: bool
) -> Refusal:
    """For a failure of its attempt, whose engine the reply names."""
    headers: dict[str, str] = {ENGINE: request.engine, REASON: request.reason}
    if is_unsafe_to_repeat:
        headers["x-should-retry"] = "false"
    return Refusal(status, code, message, headers)


def _move_from(request: Request, ticket: Ticket[Engine], *, is_suspect: bool) -> None:
    attempt = request.attempt
    if is_suspect:
        request.suspects += (attempt,)
    ticket.shunned.add(attempt.engine)
    ticket.unserved = 0


def _resolves_no_more(engine: Engine, other: Engine) -> bool:
    """Whether `other` would lack an adapter that `engine` lacks. One with none may not resolve."""
    if not (engine.listing and other.listing):
        return False
    has_adapters = len(engine.listing.bases) < len(engine.listing.models)
    return other.listing.bases == engine.listing.bases and (
        has_adapters or other.listing.models == engine.listing.models
    )


def _key(request: Request) -> Hashable:
    """What placed it. Requests with one key go to one engine, so they may share a fault."""
    return getattr(request.ticket and request.ticket.plan, "key", None) or request.arrived
