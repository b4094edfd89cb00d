"""Decides whether a request is tried again after a fault, and which engine is to blame."""

from collections.abc import Callable, Hashable
from functools import partial

from ..fleet.engine import Engine
from ..health.record import Failure
from ..http.errors import Refusal
from ..http.headers import ENGINE, REASON
from ..media.hints import RoutingHints
from ..messages import Fault, RequestEnd
from ..placement.plans import Pinned, PinnedToEngine
from ..upstream.errors import Symptom
from .record import Attempt, Request, RetryCause
from .scheduler import Scheduler
from .turns import Ticket

# Any engine of a model has these, whatever its version, so a 404 there is the engine's fault.
_BASIC_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")


class Retries:
    """One request's allowance of retries. It notes on the ticket which engines to avoid.

    A request may itself be what fails, kills or silences engines. So for each of those it gets one
    more engine, and no third.
    """

    has_failed = False
    has_killed = False
    may_hedge = True
    may_leave_silence = True
    # These failures were their engines' fault, if another engine serves the request.
    _suspects: tuple[tuple[Engine, Failure], ...] = ()

    def __init__(self, scheduler: Scheduler, request: Request, ticket: Ticket) -> None:
        self._scheduler = scheduler
        self._request = request
        self._ticket = ticket

    @property
    def may_be_copied(self) -> bool:
        """Whether a second engine may get this request too, as a hedge or for a trial."""
        is_bound = self._request.at_most_once or isinstance(self._ticket.plan, Pinned)
        return self._request.shows_health and self.may_hedge and not is_bound

    async def decide(self, attempt: Attempt, fault: Fault) -> RetryCause | None:
        """Returns why to try again, or None to relay the engine's reply.

        Raises a Refusal if the request can go no further, and has no reply to relay.
        """
        scheduler = self._scheduler
        request = self._request
        engine = attempt.engine
        match fault.kind:
            case "unreachable":
                scheduler.fleet.mark_down(engine, fault.cause)
                return "unreachable"
            # A paused vLLM cuts a Responses stream, where it would refuse a chat with a 503.
            case "cut" if await scheduler.trials.is_busy(engine):
                self._ticket.busy.add(engine)
                return "busy"
            case "died" | "cut":
                scheduler.sent_files.on_restart(engine)
                return self._after_death(attempt)
            case "timeout":
                self._blame(attempt, Symptom.TIMEOUTS)
                message = f"{engine.name} sent nothing within the request timeout."
                raise _refusal(attempt, 504, "engine_timeout", message, request.at_most_once)
            case "aborted":
                self.may_hedge = self.may_leave_silence = False
                self._shun(attempt, is_suspect=False)
                return "silent"
        if request.shows_health:
            record = scheduler.outliers.records[engine]
            record.on_refusal(attempt, fault.status or 0, scheduler.clock.now())
        return None if request.at_most_once else self._after_refusal(attempt, fault)

    def on_silence(self, attempt: Attempt, is_overdue: bool) -> None:
        """Hedges an attempt on a silent engine, which loses no work if that engine is only slow.

        Only an attempt that is overdue is given up. A stream that has begun then ends with an
        error, and a request that has no hedge under way moves.
        """
        if attempt.is_answered:
            if is_overdue:
                attempt.forwarder.abort(attempt.number, attempt.is_answered)
            return
        is_bound = self._request.at_most_once or isinstance(self._ticket.plan, PinnedToEngine)
        if is_bound or not self._scheduler.queue.has_other_engine(self._ticket, attempt.engine):
            return
        if self.may_be_copied:
            attempt.forwarder.hedge(attempt.number)
        elif is_overdue and self.may_leave_silence:
            attempt.forwarder.abort(attempt.number, attempt.is_answered)

    def begin_hedge(self) -> bool:
        """Uses up the request's one hedge. Returns False if it has had it already."""
        if not self.may_hedge:
            return False
        self.may_hedge = self.may_leave_silence = False
        return True

    def shun_short_contexts(self, hints: RoutingHints) -> None:
        """Goes by the text alone, since models differ widely in the tokens of an image."""
        engines = self._ticket.pool.engines
        tokens = sum(block.tokens for block in hints.blocks if block.media is None)
        needed = min(tokens, max((engine.context for engine in engines), default=0))
        if not isinstance(self._ticket.plan, Pinned):
            self._ticket.shunned.update(engine for engine in engines if engine.context < needed)

    def blame_suspects(self) -> None:
        """The request has proved sound, so the engines that failed it earlier were at fault."""
        for engine, failure in self._suspects:
            self._scheduler.outliers.records[engine].on_failure(failure)

    def report_end(self, attempt: Attempt, end: RequestEnd) -> None:
        """Tells the outlier detector how the request's last attempt ended."""
        outliers = self._scheduler.outliers
        record = outliers.records[attempt.engine]
        if attempt not in record.attempts:
            return
        now = self._scheduler.clock.now()
        if end.relayed and end.relayed.is_whole:  # and no sooner: a hung engine can open a stream
            record.on_success(attempt, now)
        elif end.symptom:
            self._blame(attempt, end.symptom)
        elif end.was_abandoned:
            outliers.on_departure(attempt.engine, attempt, end.output, self._key, now)

    def _after_death(self, attempt: Attempt) -> RetryCause:
        if self.has_killed or self._request.at_most_once:
            name = attempt.engine.name
            message = f"{name} hung up on this request, and it is not safe to send again."
            raise _refusal(attempt, 502, "engine_died", message, is_unsafe_to_repeat=True)
        self.has_killed = True
        self._ticket.unserved = 0
        if self._can_move_from(attempt.engine):
            self._shun(attempt, is_suspect=True)
        return "died"

    def _after_refusal(self, attempt: Attempt, fault: Fault) -> RetryCause | None:
        ticket = self._ticket
        catalog = self._scheduler.catalog
        engine = attempt.engine
        if fault.kind == "cache_miss":
            ticket.excluded.add(engine)
            return "cache_miss" if self._scheduler.queue.has_other_engine(ticket, engine) else None
        if fault.kind == "too_long":  # It waits for a larger engine that is down, as for any other.
            larger = self._exclude(lambda other: other.context <= engine.context)
            return "too_long" if larger else None
        if fault.status == 404 and catalog.find_resolvers(ticket.model):
            others = self._exclude(partial(_would_not_resolve_either, engine))
            if any(other.healthy for other in others):
                return "error"
            raise catalog.not_found(ticket.model)
        if fault.kind == "busy":
            ticket.busy.add(engine)
            return "busy"
        return self._after_error(attempt, fault.status or 0)

    def _after_error(self, attempt: Attempt, status: int) -> RetryCause | None:
        """A 5xx may be the engine's own fault, and so may a 404 for a model that it lists."""
        request = self._request
        model = self._ticket.model or ""
        listed = attempt.engine.listing.models if attempt.engine.listing else {}
        previous = request.hints and request.hints.previous_response
        is_odd_404 = status == 404 and model in listed and not (request.stored_response or previous)
        if status < 500 and not is_odd_404:
            return None
        if self.has_failed or not self._can_move_from(attempt.engine):
            return None
        self.has_failed = True
        # A healthy engine may lack a newer route, or an adapter that was just unloaded.
        is_basic = request.route in _BASIC_ROUTES and not listed.get(
            model
        )  # True marks an adapter.
        self._shun(attempt, is_suspect=status != 404 or is_basic)
        return "error"

    def _exclude(self, would_refuse: Callable[[Engine], bool]) -> list[Engine]:
        """Keeps the request from all engines that would refuse it alike, and returns the rest."""
        ticket = self._ticket
        if isinstance(ticket.plan, Pinned):
            return []
        ticket.excluded.update(filter(would_refuse, ticket.pool.engines))
        return [
            each for each in ticket.pool.engines if each.listing and each not in ticket.excluded
        ]

    def _can_move_from(self, engine: Engine) -> bool:
        is_pinned = isinstance(self._ticket.plan, Pinned)
        return not is_pinned and self._scheduler.queue.has_other_engine(self._ticket, engine)

    def _shun(self, attempt: Attempt, *, is_suspect: bool) -> None:
        if is_suspect:
            failure = Failure(Symptom.ERRORS, attempt.sent, self._scheduler.clock.now(), key=None)
            self._suspects += ((attempt.engine, failure),)
        self._ticket.shunned.add(attempt.engine)
        self._ticket.unserved = 0

    def _blame(self, attempt: Attempt, symptom: Symptom) -> None:
        record = self._scheduler.outliers.records[attempt.engine]
        if attempt in record.attempts:
            now = self._scheduler.clock.now()
            record.on_failure(Failure(symptom, attempt.sent, now, self._key))

    @property
    def _key(self) -> Hashable:
        """What placed the request. Those with one key go to one engine, and may share a fault."""
        return getattr(self._ticket.plan, "key", None) or self._request.arrived


def _refusal(
    attempt: Attempt, status: int, code: str, message: str, is_unsafe_to_repeat: bool
) -> Refusal:
    headers: dict[str, str] = {ENGINE: attempt.engine.name, REASON: attempt.reason}
    if is_unsafe_to_repeat:
        headers["x-should-retry"] = "false"  # which the OpenAI SDK obeys
    return Refusal(status, code, message, headers)


def _would_not_resolve_either(engine: Engine, other: Engine) -> bool:
    """Whether `other` would also fail to find the adapter that `engine` could not find.

    Replicas resolve alike, except that one with no adapter at all may simply have no resolver.
    """
    if not (engine.listing and other.listing):
        return False
    has_adapters = len(engine.listing.bases) < len(engine.listing.models)
    return other.listing.bases == engine.listing.bases and (
        has_adapters or other.listing.models == engine.listing.models
    )
