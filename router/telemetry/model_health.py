"""Judges each model by one rule: of the requests that its clients sent, how many got an answer.

A request that failed, or that waits while no engine works, is a miss. So is one that was refused
or given up, unless a single client's bad input or a cancelled job would explain it.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import inf

from ..fleet.engine import Engine, State
from ..fleet.pool import Ending, EngineGroup, ModelPool
from ..health.outliers import GIVE_UP_AFTER
from ..messages import CLIENT_LEFT
from ..scheduler.record import Observer, Request, RetryCause
from ..scheduler.scheduler import Scheduler
from ..sliding_counter import WINDOW
from .history import History, OutcomeKind, RecentOutcomes
from .verdict import Finding, Verdict, counted, span

_RECENT = 30  # seconds, so that a verdict recovers long before the whole window has passed
_DEGRADED_SHARE = 0.01
_FEWEST_TO_FAIL = 3  # since one bad request is all of an idle fleet's traffic

# These are in seconds, unless the whole router is sped up.
LOOK_EVERY = 3
_STALLED_AFTER = 30
_LASTING = 15  # a job that is cancelled leaves all at once, and is no fault
_WORTH_WAITING = 1  # a client that leaves sooner has changed its mind

# Engines also give these for a client's wrong key, or an image that they cannot fetch or read.
_MAY_BE_CLIENTS_OWN = (401, 403, 404, 500)
_USUAL_ROUTE = "/v1/chat/completions"


Seconds = Sequence[tuple[float, Counter[Ending]]]  # how requests ended in each, the latest first


class ModelHealth(Observer):
    """Notes on each model's pool what its clients get, and says what is wrong with that."""

    def __init__(self, scheduler: Scheduler, history: History) -> None:
        self.outcomes = RecentOutcomes()
        self.history = history
        self._scheduler = scheduler
        self._catalog = scheduler.catalog
        self._records = scheduler.outliers.records
        self._unit = scheduler.outliers.unit
        self._on_waits: dict[ModelPool, Finding | None] = {}  # as of the last look

    def on_retry(self, request: Request, cause: RetryCause) -> None:
        self.outcomes.add("retried", request.engine)

    def on_finish(self, request: Request) -> None:
        now = time.monotonic()
        pool = self._catalog.reported_as(request.pool)
        outcome = self._outcome(request, pool)
        self.outcomes.add(outcome, request.engine)
        has_left = outcome == "abandoned"
        was_answered = outcome == "served" or (has_left and self._was_flowing(request))
        has_given_up = has_left and not was_answered and self._has_waited(request)
        self.history.add(request, outcome, now, has_given_up=has_given_up)

        status = request.status
        if not request.runs_model:
            return  # Even a hung engine can tokenize.
        if was_answered:
            pool.answers.answered_at = now
            pool.answers.routes.add(request.route)
            _note(pool, Ending("served", 200, _sender(request)), now)
        elif outcome == "failed":
            if status == 404 and not request.attempts:  # Its model has gone.
                pool = self._catalog.unlisted
            may_be_its_own = status in _MAY_BE_CLIENTS_OWN and status == request.engine_status
            _note(pool, Ending("failed", status, _sender(request) if may_be_its_own else None), now)
        elif has_given_up:
            _note(pool, Ending("abandoned", status, None), now)
        # A quota is meant to refuse, and a stranger who never had a key proves nothing.
        elif outcome == "refused" and status != 429 and (request.hints or request.former_client):
            _note(pool, Ending("refused", status, _sender(request)), now)

    def look(self) -> None:
        """Notes how long each model's clients have waited. It is due every `LOOK_EVERY` units."""
        now = time.monotonic()
        waiting = defaultdict[ModelPool, list[Request]](list)
        for request in self._scheduler.requests:
            if request.ticket and request.runs_model and not request.is_in_background:
                waiting[self._catalog.reported_as(request.pool)].append(request)
        self._on_waits = {}
        for pool in self._pools():
            if pool in waiting and not self._is_resting(pool):
                self._on_waits[pool] = self._on_wait(pool, waiting[pool], now)
            else:
                pool.answers.answered_at = now
        requests = (each for group in waiting.values() for each in group)
        arrivals = (each.arrived for each in requests if each.first_byte_after is None)
        self.history.sample(now, longest_wait=now - min(arrivals, default=now))

    def findings(self) -> dict[str, list[Finding]]:
        """What is wrong with each listed model, and with all other names together."""
        now = time.monotonic()
        found = {}
        for pool in self._pools():
            both = self._on_waits.get(pool), self._on_endings(pool, _latest(pool, now))
            found[pool.name] = list(filter(None, both))
        return found

    def in_use(self) -> set[str]:
        """The models that have lately answered a request, or have one on an engine."""
        now = time.monotonic()
        sent = (each for each in self._scheduler.requests if each.engine)
        names = {self._catalog.reported_as(each.pool).name for each in sent}
        for pool in self._pools():
            if any(_only(endings, "served") for _, endings in _latest(pool, now)):
                names.add(pool.name)
        return names

    def _on_wait(self, pool: ModelPool, waiting: Sequence[Request], now: float) -> Finding | None:
        subject = f"Requests{self._subject(pool)}"
        engines = self._engines_of(pool)
        if not any(engine.capacity or engine.in_flight for engine in engines):
            if all(engine.is_drained for engine in engines):
                return Finding(Verdict.FAILING, f"{subject} wait, and all its engines are drained.")
            if any(engine.holds for engine in engines):
                return Finding(Verdict.DEGRADED, f"{subject} wait for an engine to restart.")
        served = (self._records[engine].served_at for engine in engines)
        answered_at = pool.answers.answered_at = max([min(now, pool.answers.answered_at), *served])
        worked_at = max([answered_at, *(self._last_work(engine, now) for engine in engines)])
        cause = f"{subject} have had no answer for {span(now - answered_at)}"
        if now - worked_at >= _STALLED_AFTER * self._unit:
            statuses = {429, 503}.intersection(each.engine_status for each in waiting)
            why = f"engines turn them away with {min(statuses)}" if statuses else None
            return Finding(Verdict.FAILING, f"{cause}: {why or 'no engine is at work on them'}.")
        if now - answered_at >= GIVE_UP_AFTER * self._unit:
            return Finding(Verdict.DEGRADED, f"{cause}, though engines seem to be at work.")
        return None

    def _on_endings(self, pool: ModelPool, latest: Seconds) -> Finding | None:
        endings = Counter[Ending]()
        for _, each in latest:
            endings.update(each)
        served = _only(endings, "served")
        failed = _only(endings, "failed")
        # These count only once they have outnumbered the answers for a while.
        doubtful = _without_top_sender(_only(endings, "refused")) + _only(endings, "abandoned")
        seconds = [second for second, each in latest if not doubtful.keys().isdisjoint(each)]
        is_lasting = bool(seconds) and seconds[0] - seconds[-1] >= _LASTING * self._unit
        missed = endings - served if is_lasting and doubtful.total() > served.total() else failed
        count = missed.total()
        total = count + served.total()
        if not count or count < _DEGRADED_SHARE * total:
            return None

        which = (
            f"{count:,} of the last {counted(total, 'request')}"
            if total > 1
            else "The last request"
        )
        cause = f"{which}{self._subject(pool)} {_describe(missed)}"
        senders = {each.sender for each in missed}
        if len(senders) == 1 and None not in senders and {each.sender for each in served} - senders:
            return Finding(Verdict.SERVING, f"{cause}, for one client alone. Others are served.")
        is_failing = 2 * count > total and count >= _FEWEST_TO_FAIL
        return Finding(Verdict.FAILING if is_failing else Verdict.DEGRADED, f"{cause}.")

    def _outcome(self, request: Request, pool: ModelPool) -> OutcomeKind:
        if (status := request.status) < 400:
            return "served"
        if status == CLIENT_LEFT:
            return "abandoned"
        return "failed" if status >= 500 or self._is_sound(request, pool) else "refused"

    def _is_sound(self, request: Request, pool: ModelPool) -> bool:
        """Whether a request got a 4xx that nothing in its body can explain."""
        hints = request.hints
        status = request.status
        catalog = self._catalog
        if not (hints and request.shows_health):
            return False
        if status in (401, 403):
            return status == request.engine_status
        if status not in (404, 405) or hints.previous_response:
            return False
        if not request.attempts:  # the router's own 404, for a model that the fleet once had
            return catalog.is_former(hints.model)
        if catalog.listed and hints.model not in catalog.listed:
            return False
        # A model may lack a route: one for embeddings cannot chat.
        return request.route in (pool.answers.routes or (_USUAL_ROUTE,))

    def _was_flowing(self, request: Request) -> bool:
        """Whether its reply had begun, on an engine that was still writing."""
        lately = time.monotonic() - 2 * _WORTH_WAITING * self._unit
        attempt = request.current
        return bool(
            attempt and attempt.is_answered and self._records[attempt.engine].served_at > lately
        )

    def _has_waited(self, request: Request) -> bool:
        """Whether it waited for the fleet, which has no part in a wait for a quota or a pause."""
        if not request.ticket or request.age < _WORTH_WAITING * self._unit:
            return False
        return not self._is_resting(self._catalog.reported_as(request.pool))

    def _is_resting(self, pool: ModelPool) -> bool:
        return self._scheduler.queue.is_paused or self._engines_of(pool).is_resting

    def _last_work(self, engine: Engine, now: float) -> float:
        """When the engine was last at work for a client, as far as anything shows."""
        record = self._records[engine]
        if any(attempt.forwarder.is_backed_up for attempt in record.attempts):
            return now  # It waits for a client that reads slowly.
        if not record.may_be_writing:
            return record.counted_at
        # Nothing shows of an answer that is not streamed, so only a probe that hangs is evidence.
        return min(now, record.probed_since) if engine.state is State.UP else -inf

    def _pools(self) -> list[ModelPool]:
        listed = self._catalog.listed
        return [*(listed[name] for name in sorted(listed)), self._catalog.unlisted]

    def _engines_of(self, pool: ModelPool) -> EngineGroup:
        return pool.listed_by or self._catalog.any_model.engines

    def _subject(self, pool: ModelPool) -> str:
        """The words that follow "requests", to say which are meant."""
        if pool is not self._catalog.unlisted:
            return f" for {pool.name}"
        return " for a model that no engine lists" if self._catalog.listed else ""


def _note(pool: ModelPool, ending: Ending, now: float) -> None:
    seconds = pool.answers.endings
    if not seconds or now >= seconds[-1][0] + 1:
        seconds.append((now, Counter()))
        while seconds[0][0] < now - WINDOW:
            seconds.popleft()
    seconds[-1][1][ending] += 1


def _latest(pool: ModelPool, now: float) -> Seconds:
    """The recent endings, and any others since the last answer: a lull is no recovery."""
    latest = []
    has_answer = False
    for second, endings in reversed(pool.answers.endings):
        has_answer = has_answer or any(each.outcome == "served" for each in endings)
        if second < now - (_RECENT if has_answer else WINDOW):
            break
        latest.append((second, endings))
    return latest


def _sender(request: Request) -> str:
    client = request.client
    return request.former_client or (client.name if client.scope else request.peer or "")


def _only(endings: Counter[Ending], outcome: OutcomeKind) -> Counter[Ending]:
    return Counter({each: count for each, count in endings.items() if each.outcome == outcome})


def _without_top_sender(endings: Counter[Ending]) -> Counter[Ending]:
    by_sender = Counter[str | None]()
    for each, count in endings.items():
        by_sender[each.sender] += count
    top = max(by_sender, key=by_sender.__getitem__, default=None)
    return Counter({each: count for each, count in endings.items() if each.sender != top})


def _describe(missed: Counter[Ending]) -> str:
    statuses = sorted({each.status for each in missed} - {CLIENT_LEFT})
    ways = [f"failed with {' or '.join(map(str, statuses))}"] if statuses else []
    if any(each.outcome == "abandoned" for each in missed):
        ways.append("waited until their clients gave up")
    return ", or ".join(ways)
