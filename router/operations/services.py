"""Judges each model by what its clients get: an answer, an error, or nothing."""

import time
from collections.abc import Mapping, Sequence
from math import inf

from ..fleet.engine import Engine, State
from ..fleet.exposition import Reading
from ..messages import CLIENT_LEFT
from ..scheduler.request import Observer, Request, RetryCause
from ..scheduler.scheduler import Scheduler
from .history import History
from .model_load import OTHER_MODEL
from .outcomes import Outcome, Outcomes
from .service import Service
from .verdict import Finding

# In the judge's units: seconds, unless the whole router is sped up.
LOOK_EVERY = 3
_WORTH_WAITING = 1  # a client that leaves sooner has changed its mind
_LONG_ANSWER = 10
_STALE_AFTER = 15  # of gauges, which are read every few units while an engine is silent
_IN_USE = 60  # seconds
_USUAL_ROUTE = "/v1/chat/completions"


class Services(Observer):
    """Owns a `Service` for each model that engines list, and one for all other names."""

    def __init__(self, scheduler: Scheduler, history: History) -> None:
        self.outcomes, self.history = Outcomes(), history
        self._fleet, self._catalog = scheduler.fleet, scheduler.catalog
        self._dispatcher, self._judge = scheduler.dispatcher, scheduler.judge
        self._engines: Mapping[str, Sequence[Engine]] = {}
        self._services: dict[str, Service] = {}
        self._sent: dict[int, Service] = {}  # by the id of each open request
        self._read_at: dict[Engine, float] = {}
        self._on_fleet_change()
        self._fleet.observers.append(self._on_fleet_change)

    def on_attempt(self, request: Request) -> None:
        if (key := id(request)) not in self._sent and request.runs_model:
            service = self._sent[key] = self._service_of(_model(request))
            service.open[key] = request

    def on_retry(self, request: Request, cause: RetryCause) -> None:
        self.outcomes.add("retried", request.engine)
        if cause == "busy" and (service := self._sent.get(id(request))):
            status = 429 if request.engine_status == 429 else 503
            service.on_turned_away(status, time.monotonic())

    def on_finish(self, request: Request) -> None:
        now = time.monotonic()
        if service := self._sent.pop(id(request), None):
            del service.open[id(request)]
        else:
            service = self._service_of(_model(request))
        outcome = self._outcome(request, service)
        self.outcomes.add(outcome, request.engine)
        has_given_up = outcome == "abandoned" and self._has_given_up(request, now)
        self.history.add(request, outcome, now, has_given_up=has_given_up)
        if outcome == "failed":
            is_gone = request.status == 404 and not request.attempts
            (self._services[OTHER_MODEL] if is_gone else service).on_failed(request, now)
        elif not (request.hints and request.runs_model):
            pass  # a stranger with no key proves nothing, and even a hung engine can tokenize
        elif outcome == "served" or (outcome == "abandoned" and self._was_flowing(request, now)):
            service.on_served(request, now)
        elif has_given_up:
            service.on_given_up(now)
        elif outcome == "refused" and request.status != 429:  # a quota is meant to refuse
            service.on_refused(request, now)

    def on_reading(self, engine: Engine, reading: Reading) -> None:
        if reading.gauges:
            self._read_at[engine] = time.monotonic()

    def look(self) -> None:
        """Notes which models make progress. It is due every `LOOK_EVERY` units."""
        now = time.monotonic()
        oldest: dict[str | None, float] = {}
        for ticket in self._dispatcher.tickets:
            oldest[ticket.model] = min(ticket.issued, oldest.get(ticket.model, inf))
        queued = {self._service_of(model) for model in oldest}
        longest_wait = now - min(oldest.values(), default=now)
        held: dict[int, bool] = {}  # by the id of the engines, which adapters share
        for model, service in self._services.items():
            engines = self._engines.get(model) or self._fleet.engines
            sent = [each for each in service.open.values() if not each.is_in_background]
            unanswered = (each.arrived for each in sent if each.first_byte_after is None)
            longest_wait = max(longest_wait, now - min(unanswered, default=now))
            if id(engines) not in held:
                held[id(engines)] = self._is_held(engines)
            if is_held := held[id(engines)]:
                service.forget_departures()
            if is_held or not (sent or service in queued):
                service.on_look(now, answered=now, worked=now)
            else:
                answered = max((self._judge.records[e].served for e in engines), default=-inf)
                worked = max((self._last_work(e, service, now) for e in engines), default=-inf)
                service.on_look(now, answered=answered, worked=worked)
        self.history.look(now, longest_wait)

    def findings(self) -> dict[str, list[Finding]]:
        now, found = time.monotonic(), {}
        for model, service in self._services.items():
            subject = f" for {model}"
            if model == OTHER_MODEL:
                subject = " for a model that no engine lists" if self._engines else ""
            found[model] = service.findings(subject, now)
        return found

    def in_use(self) -> set[str]:
        """The models that have lately served a request, or have one on an engine."""
        since = time.monotonic() - _IN_USE
        return {m for m, each in self._services.items() if each.open or each.last_served > since}

    def _service_of(self, model: str | None) -> Service:
        """With one model, a request goes to its engines whatever name it gives."""
        services = self._services
        return services.get(model or "") or services.get(f"{model}:latest") or self._for_other_names

    def _outcome(self, request: Request, service: Service) -> Outcome:
        if (status := request.status) < 400:
            return "served"
        if status == CLIENT_LEFT:
            return "abandoned"
        return "failed" if status >= 500 or self._is_sound(request, service) else "refused"

    def _is_sound(self, request: Request, service: Service) -> bool:
        """Whether a request got a 4xx that nothing in it can explain."""
        hints, status = request.hints, request.status
        if not (hints and request.is_telling):
            return False
        if status in (401, 403):  # the engine never saw the client's key, only the router's
            return request.has_our_key and status == request.engine_status
        if status not in (404, 405) or hints.previous_response:
            return False
        if not request.attempts:  # the router's own 404, for a model that the fleet once had
            catalog, model = self._catalog, hints.model
            return not (catalog.is_unknown(model) or catalog.engines_for(model))
        if self._engines and hints.model not in self._engines:
            return False
        # A model may lack a route: one for embeddings cannot chat.
        return request.route in (service.routes or (_USUAL_ROUTE,))

    def _has_given_up(self, request: Request, now: float) -> bool:
        """Whether a client that left was waiting for the fleet, and not for its own quota."""
        if not request.hints or (request.client.tokens_per_minute and not request.attempts):
            return False
        has_waited = now - request.arrived >= _WORTH_WAITING * self._judge.unit
        return has_waited and not self._was_flowing(request, now)

    def _was_flowing(self, request: Request, now: float) -> bool:
        """Whether its reply had begun, on an engine that was still writing."""
        if request.first_byte_after is None:
            return False
        lately = now - 2 * _WORTH_WAITING * self._judge.unit
        records = self._judge.records.items()
        return any(e.name == request.engine and record.served > lately for e, record in records)

    def _is_held(self, engines: Sequence[Engine]) -> bool:
        """Whether requests wait because somebody wants them to, or for a first start."""
        states = {engine.state for engine in engines if not engine.is_drained}
        is_asleep = State.ASLEEP in states and State.UP not in states
        is_new = not any(engine.has_started for engine in engines)
        is_paused = self._dispatcher.is_paused or any(engine.is_paused for engine in engines)
        is_restarting = all(engine.holds for engine in engines)
        return is_paused or is_restarting or is_asleep or is_new

    def _last_work(self, engine: Engine, service: Service, now: float) -> float:
        """When it was last at work for clients. A probe that passes gives a client nothing."""
        record = self._judge.records[engine]
        if any(attempt.is_backed_up for attempt in record.attempts):
            return now  # it waits for a client that reads slowly
        is_fresh = now - self._read_at.get(engine, -inf) < _STALE_AFTER * self._judge.unit
        gauges = record.gauges if is_fresh else None
        if gauges and not gauges.running:
            return -inf
        if engine.in_flight > len(record.attempts):
            return now  # it has a background response, whose client does not wait
        oldest = next((attempt.sent for attempt in record.attempts), now)
        if now - oldest < _LONG_ANSWER * self._judge.unit:
            return -inf
        if gauges and gauges.tokens is not None:
            return record.worked
        if all(attempt.is_streamed for attempt in record.attempts):
            return record.worked if gauges else -inf
        # With no counter to go by, a probe may be waiting for a seat behind long answers.
        return min(now, record.probed + service.longest_answer)

    def _on_fleet_change(self) -> None:
        self._engines = self._catalog.listed
        self._read_at = {e: self._read_at[e] for e in self._fleet.engines if e in self._read_at}
        now, before = time.monotonic(), self._services
        self._services = {
            model: before.get(model) or Service(now, self._judge.unit)
            for model in (*sorted(self._engines), OTHER_MODEL)
        }
        only = next(iter(self._engines)) if len(self._engines) == 1 else OTHER_MODEL
        self._for_other_names = self._services[only]


def _model(request: Request) -> str | None:
    return request.hints.model if request.hints else None
