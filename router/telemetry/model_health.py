"""Judges each model by one rule: of the requests that its clients sent, how many got an answer.

A request that failed, or that waits while no engine works, is a miss. So is one that was refused
or given up, unless a single client's bad input or a cancelled job would explain it.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from ..fleet.engine import Engine, State
from ..health.outliers import GIVE_UP_AFTER
from ..messages import CLIENT_LEFT
from ..scheduler.record import Observer, Request, RetryCause
from ..scheduler.scheduler import Scheduler
from ..sliding_counter import WINDOW
from .history import History, OutcomeKind, RecentOutcomes
from .model_load import OTHER_MODEL
from .verdict import Finding, Verdict, counted, span

_RECENT = 30  # seconds, so that a verdict recovers long before the whole window has passed
_DEGRADED_SHARE = 0.01
_FEWEST_TO_FAIL = 3  # since one bad request is all of an idle fleet's traffic

# These are in the judge's units: seconds, unless the whole router is sped up.
LOOK_EVERY = 3
_STALLED_AFTER = 30
_LASTING = 15  # a job that is cancelled leaves all at once, and is no fault
_WORTH_WAITING = 1  # a client that leaves sooner has changed its mind

# Engines also give these for a client's wrong key, or an image that they cannot fetch or read.
_MAY_BE_EARNED = (401, 403, 404, 500)
_USUAL_ROUTE = "/v1/chat/completions"


class _Ending(NamedTuple):
    """How a request ended, and for whom."""

    outcome: OutcomeKind
    status: int
    sender: str | None  # None if no client could have brought it on itself


@dataclass
class _Model:
    """What one model's clients have lately got."""

    answered_at: float  # when one last got something, or none was waiting
    endings: deque[tuple[float, Counter[_Ending]]] = field(default_factory=deque)  # by the second
    routes: set[str] = field(default_factory=set)  # on which it has served a request
    wait: Finding | None = None  # on those that wait now, as of the last look

    def add(self, ending: _Ending, now: float) -> None:
        if not self.endings or now >= self.endings[-1][0] + 1:
            self.endings.append((now, Counter()))
            while self.endings[0][0] < now - WINDOW:
                self.endings.popleft()
        self.endings[-1][1][ending] += 1

    def latest(self, now: float) -> list[tuple[float, Counter[_Ending]]]:
        """The recent ones, and any others since the last answer: a lull is no recovery."""
        latest = []
        has_answer = False
        for second, endings in reversed(self.endings):
            has_answer = has_answer or any(each.outcome == "served" for each in endings)
            if second < now - (_RECENT if has_answer else WINDOW):
                break
            latest.append((second, endings))
        return latest


class ModelHealth(Observer):
    """Keeps a record for each model that engines list, and one for all other names."""

    def __init__(self, scheduler: Scheduler, history: History) -> None:
        self.outcomes = RecentOutcomes()
        self.history = history
        self._scheduler = scheduler
        self._catalog = scheduler.catalog
        self._records = scheduler.outliers.records
        self._unit = scheduler.outliers.unit
        self._models: dict[str, _Model] = {}
        self._on_fleet_change()
        scheduler.fleet.observers.append(self._on_fleet_change)

    def on_retry(self, request: Request, cause: RetryCause) -> None:
        self.outcomes.add("retried", request.engine)

    def on_finish(self, request: Request) -> None:
        now = time.monotonic()
        model = self._models[self._name_of(request)]
        outcome = self._outcome(request, model)
        self.outcomes.add(outcome, request.engine)
        was_answered = outcome == "served" or (
            outcome == "abandoned" and self._was_flowing(request)
        )
        has_given_up = outcome == "abandoned" and not was_answered and self._has_waited(request)
        self.history.add(request, outcome, now, has_given_up=has_given_up)

        if not request.runs_model:
            return  # even a hung engine can tokenize
        if was_answered:
            model.answered_at = now
            model.routes.add(request.route)
            model.add(_Ending("served", 200, _sender(request)), now)
        elif outcome == "failed":
            if request.status == 404 and not request.attempts:  # its model has gone
                model = self._models[OTHER_MODEL]
            is_earned = request.status == request.engine_status in _MAY_BE_EARNED
            model.add(
                _Ending(outcome, request.status, _sender(request) if is_earned else None), now
            )
        elif has_given_up:
            model.add(_Ending(outcome, request.status, None), now)
        # A quota is meant to refuse, and a stranger who never had a key proves nothing.
        elif (
            outcome == "refused"
            and request.status != 429
            and (request.hints or request.former_client)
        ):
            model.add(_Ending(outcome, request.status, _sender(request)), now)

    def look(self) -> None:
        """Notes how long each model's clients have waited. It is due every `LOOK_EVERY` units."""
        now = time.monotonic()
        waiting = defaultdict[str, list[Request]](list)
        for request in self._scheduler.requests:
            if request.ticket and request.runs_model and not request.is_in_background:
                waiting[self._name_of(request)].append(request)
        for name, model in self._models.items():
            model.wait = None
            engines = self._catalog.listed.get(name) or self._scheduler.fleet.engines
            if name in waiting and not self._is_held(engines):
                model.wait = self._on_wait(name, engines, waiting[name], now)
            else:
                model.answered_at = now
        requests = (each for group in waiting.values() for each in group)
        arrivals = (each.arrived for each in requests if each.first_byte_after is None)
        self.history.sample(now, longest_wait=now - min(arrivals, default=now))

    def findings(self) -> dict[str, list[Finding]]:
        now = time.monotonic()
        return {
            name: list(filter(None, (model.wait, self._on_endings(name, model.latest(now)))))
            for name, model in self._models.items()
        }

    def in_use(self) -> set[str]:
        """The models that have lately answered a request, or have one on an engine."""
        now = time.monotonic()
        busy = {self._name_of(each) for each in self._scheduler.requests if each.engine}
        latest = ((name, model.latest(now)) for name, model in self._models.items())
        return busy | {name for name, rows in latest if any(_only(e, "served") for _, e in rows)}

    def _on_wait(
        self, name: str, engines: Sequence[Engine], waiting: Sequence[Request], now: float
    ) -> Finding | None:
        subject = f"Requests{self._subject(name)}"
        if not any(engine.capacity or engine.in_flight for engine in engines):
            if all(engine.is_drained for engine in engines):
                return Finding(Verdict.FAILING, f"{subject} wait, and all its engines are drained.")
            if any(engine.holds for engine in engines):
                return Finding(Verdict.DEGRADED, f"{subject} wait for an engine to restart.")
        model = self._models[name]
        model.answered_at = max([model.answered_at, *(self._records[e].served for e in engines)])
        cause = f"{subject} have had no answer for {span(now - model.answered_at)}"
        worked_at = max([model.answered_at, *(self._last_work(e, now) for e in engines)])
        if now - worked_at >= _STALLED_AFTER * self._unit:
            statuses = {429, 503}.intersection(each.engine_status for each in waiting)
            why = f"engines turn them away with {min(statuses)}" if statuses else None
            return Finding(Verdict.FAILING, f"{cause}: {why or 'no engine is at work on them'}.")
        if now - model.answered_at >= GIVE_UP_AFTER * self._unit:
            return Finding(Verdict.DEGRADED, f"{cause}, though engines seem to be at work.")
        return None

    def _on_endings(
        self, name: str, latest: Sequence[tuple[float, Counter[_Ending]]]
    ) -> Finding | None:
        endings = Counter[_Ending]()
        for _, each in latest:
            endings.update(each)
        served = _only(endings, "served")
        failed = _only(endings, "failed")
        doubtful = _without_top_sender(_only(endings, "refused")) + _only(endings, "abandoned")
        seconds = [second for second, each in latest if not doubtful.keys().isdisjoint(each)]
        is_lasting = bool(seconds) and seconds[0] - seconds[-1] >= _LASTING * self._unit
        missed = endings - served if is_lasting and doubtful.total() > served.total() else failed
        count, total = missed.total(), missed.total() + served.total()
        if not count or count < _DEGRADED_SHARE * total:
            return None

        which = (
            f"{count:,} of the last {counted(total, 'request')}"
            if total > 1
            else "The last request"
        )
        cause = f"{which}{self._subject(name)} {_describe(missed)}"
        senders = {each.sender for each in missed}
        if len(senders) == 1 and None not in senders and {each.sender for each in served} - senders:
            return Finding(Verdict.SERVING, f"{cause}, for one client alone. Others are served.")
        is_failing = 2 * count > total and count >= _FEWEST_TO_FAIL
        return Finding(Verdict.FAILING if is_failing else Verdict.DEGRADED, f"{cause}.")

    def _outcome(self, request: Request, model: _Model) -> OutcomeKind:
        if (status := request.status) < 400:
            return "served"
        if status == CLIENT_LEFT:
            return "abandoned"
        return "failed" if status >= 500 or self._is_sound(request, model) else "refused"

    def _is_sound(self, request: Request, model: _Model) -> bool:
        """Whether a request got a 4xx that nothing in its body can explain."""
        hints, status, catalog = request.hints, request.status, self._catalog
        if not (hints and request.is_telling):
            return False
        if status in (401, 403):
            return status == request.engine_status
        if status not in (404, 405) or hints.previous_response:
            return False
        if not request.attempts:  # the router's own 404, for a model that the fleet once had
            return not (catalog.is_unknown(hints.model) or catalog.engines_for(hints.model))
        if catalog.listed and hints.model not in catalog.listed:
            return False
        # A model may lack a route: one for embeddings cannot chat.
        return request.route in (model.routes or (_USUAL_ROUTE,))

    def _was_flowing(self, request: Request) -> bool:
        """Whether its reply had begun, on an engine that was still writing."""
        lately = time.monotonic() - 2 * _WORTH_WAITING * self._unit
        attempt = request.current
        return bool(
            attempt and attempt.is_answered and self._records[attempt.engine].served > lately
        )

    def _has_waited(self, request: Request) -> bool:
        """Whether it waited for the fleet, which has no part in a wait for a quota or a pause."""
        if not request.ticket or request.age < _WORTH_WAITING * self._unit:
            return False
        return not self._is_held(self._catalog.listed.get(self._name_of(request), ()))

    def _is_held(self, engines: Sequence[Engine]) -> bool:
        """Whether requests wait because somebody wants them to, or for a first start."""
        engines = engines or self._scheduler.fleet.engines
        states = {engine.state for engine in engines if not engine.is_drained}
        is_asleep = State.ASLEEP in states and State.UP not in states
        is_new = not any(engine.has_started for engine in engines)
        is_paused = self._scheduler.queue.is_paused or any(e.is_paused for e in engines)
        return is_paused or is_asleep or is_new

    def _last_work(self, engine: Engine, now: float) -> float:
        """When it was last at work for a client, as far as anything shows."""
        record = self._records[engine]
        if any(attempt.is_backed_up for attempt in record.attempts):
            return now  # it waits for a client that reads slowly
        if record.has_counter or all(attempt.is_streamed for attempt in record.attempts):
            return record.progressed
        # Nothing shows of an answer that is not streamed, so only a probe that hangs is evidence.
        return min(now, record.probed) if engine.state is State.UP else -inf

    def _name_of(self, request: Request) -> str:
        """With one model, a request goes to its engines whatever name it gives."""
        listed, model = self._catalog.listed, request.hints and request.hints.model
        if len(listed) == 1:
            return next(iter(listed))
        return next(
            (name for name in (model, f"{model}:latest") if name and name in listed), OTHER_MODEL
        )

    def _subject(self, name: str) -> str:
        if name != OTHER_MODEL:
            return f" for {name}"
        return " for a model that no engine lists" if self._catalog.listed else ""

    def _on_fleet_change(self) -> None:
        names = (*sorted(self._catalog.listed), OTHER_MODEL)
        self._models = {name: self._models.get(name) or _Model(time.monotonic()) for name in names}


def _sender(request: Request) -> str:
    client = request.client
    return request.former_client or (client.name if client.scope else request.peer or "")


def _only(endings: Counter[_Ending], outcome: OutcomeKind) -> Counter[_Ending]:
    return Counter({each: count for each, count in endings.items() if each.outcome == outcome})


def _without_top_sender(endings: Counter[_Ending]) -> Counter[_Ending]:
    by_sender = Counter[str | None]()
    for each, count in endings.items():
        by_sender[each.sender] += count
    top = max(by_sender, key=by_sender.__getitem__, default=None)
    return Counter({each: count for each, count in endings.items() if each.sender != top})


def _describe(missed: Counter[_Ending]) -> str:
    statuses = sorted({each.status for each in missed} - {CLIENT_LEFT})
    ways = [f"failed with {' or '.join(map(str, statuses))}"] if statuses else []
    if any(each.outcome == "abandoned" for each in missed):
        ways.append("waited until their clients gave up")
    return ", or ".join(ways)
