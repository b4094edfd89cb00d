"""What the clients of one model have lately got, and what is amiss with that."""

from dataclasses import dataclass
from math import inf

from ..scheduler.request import Request
from .sliding_counter import WINDOW, SlidingCounter
from .verdict import Finding, Verdict, counted, span

_LATELY = 20  # seconds, so that a verdict recovers long before the whole window has passed
_DEGRADED_SHARE, _FAILING_SHARE = 0.01, 0.5
_FEWEST = 3  # one bad request is all of an idle fleet's traffic
# These are in the judge's units: seconds, unless the whole router is sped up.
_STALLED_AFTER, _SLOW_AFTER = 30, 60
_GIVING_UP_FOR = 15  # a job that is cancelled leaves all at once, and is no fault
_FADING = 0.9994  # of the longest answer at each look, which halves it in about an hour
_SERVED = "served"
_MAY_BE_EARNED = (404, 500)  # engines also give these for an image that they cannot fetch or read


class _Senders:
    """The last two clients that something happened to, which tells one client from several."""

    def __init__(self) -> None:
        self.latest: str | None = None
        self.time = self.others_time = -inf

    def add(self, request: Request, now: float) -> None:
        client = request.client
        sender = client.name if client.scope else request.peer
        if sender != self.latest:
            self.latest, self.others_time = sender, self.time
        self.time = now

    def time_without(self, sender: str | None) -> float:
        return self.others_time if sender == self.latest else self.time


@dataclass(slots=True)
class _Run:
    """Requests that ended in one way, since the last that ended well."""

    began: float
    ended: float
    requests: int = 0
    status: int = 0


class Service:
    """One model's requests, in bounded memory. Callers tell it the time."""

    def __init__(self, now: float, unit: float) -> None:
        self.open: dict[int, Request] = {}  # sent to an engine at least once, the oldest first
        self.routes: set[str] = set()  # on which it has served a request
        self.longest_answer = 0.0
        self._looked = now
        self._answered = now  # when a client last got something, or none was waiting
        self._worked = now  # when an engine was last seen to prepare an answer
        self._unit = unit
        self._ends = SlidingCounter()  # `_SERVED`, or the status of a failure
        self._served, self._failed, self._refused = _Senders(), _Senders(), _Senders()
        self._surely_failed = -inf  # in a way that no input could earn
        self._failures: _Run | None = None
        self._refusals: _Run | None = None
        self._departures: _Run | None = None
        self._served_meanwhile = 0  # during those departures
        self._turned_away = -inf, 0  # when an engine was last busy, and the status that it gave

    @property
    def last_served(self) -> float:
        return self._served.time

    def on_served(self, request: Request, now: float) -> None:
        self._ends.add(_SERVED)
        self._served.add(request, now)
        self.routes.add(request.route)
        self._answered, self._failures, self._refusals = now, None, None
        if request.attempts:
            self.longest_answer = max(self.longest_answer, now - request.attempts[-1].sent)
        if run := self._departures:
            self._served_meanwhile += 1
            is_over = now - run.ended > _GIVING_UP_FOR * self._unit
            if is_over or self._served_meanwhile >= run.requests:
                self.forget_departures()

    def on_failed(self, request: Request, now: float) -> None:
        self._ends.add(str(status := request.status))
        self._failed.add(request, now)
        self._failures = _extend(self._failures, now, status)
        self._answered = now  # an error is an answer, and has a finding of its own
        if status not in _MAY_BE_EARNED or status != request.engine_status:
            self._surely_failed = now

    def on_refused(self, request: Request, now: float) -> None:
        self._refused.add(request, now)
        self._refusals = _extend(self._refusals, now, request.status)

    def on_given_up(self, now: float) -> None:
        self._departures = _extend(self._departures, now, 0)

    def on_turned_away(self, status: int, now: float) -> None:
        self._turned_away = now, status

    def on_look(self, now: float, *, answered: float, worked: float) -> None:
        self._looked = now
        self._answered, self._worked = max(self._answered, answered), max(self._worked, worked)
        self.longest_answer *= _FADING

    def forget_departures(self) -> None:
        self._departures, self._served_meanwhile = None, 0

    def findings(self, subject: str, now: float) -> list[Finding]:
        """`subject` follows the word "request", to say which are meant."""
        silence = self._on_departures(subject, now)
        if not (silence and silence.verdict is Verdict.FAILING):
            silence = self._on_stall(subject) or silence or self._on_delay(subject)
        found = silence, self._on_failures(subject, now), self._on_refusals(subject, now)
        return list(filter(None, found))

    def _on_stall(self, subject: str) -> Finding | None:
        if self._looked - max(self._answered, self._worked) < _STALLED_AFTER * self._unit:
            return None
        why = self._why_busy(self._answered) or ": no engine is at work on them"
        return Finding(Verdict.FAILING, f"{self._describe_wait(subject)}{why}.")

    def _on_delay(self, subject: str) -> Finding | None:
        if self._looked - self._answered < _SLOW_AFTER * self._unit:
            return None
        cause = f"{self._describe_wait(subject)}, but engines seem to be writing long ones."
        return Finding(Verdict.SERVING, cause)

    def _describe_wait(self, subject: str) -> str:
        return f"Requests{subject} have had no answer for {span(self._looked - self._answered)}"

    def _on_departures(self, subject: str, now: float) -> Finding | None:
        run, least = self._departures, _GIVING_UP_FOR * self._unit
        if not (run and _stands(run, now)) or run.ended - run.began < least:
            return None
        if any(request.arrived < run.began for request in self.open.values()):
            return None  # a more patient client is still there, and tells whether it has stalled
        cause = (
            f"Clients gave up waiting on {counted(run.requests, 'request')}{subject} "
            f"in {span(run.ended - run.began)}{self._why_busy(run.began)}."
        )
        is_failing = self.last_served < run.ended - least
        return Finding(Verdict.FAILING if is_failing else Verdict.DEGRADED, cause)

    def _why_busy(self, since: float) -> str:
        when, status = self._turned_away
        return f": engines turn them away with {status}" if when > since else ""

    def _on_failures(self, subject: str, now: float) -> Finding | None:
        ends, since = self._ends.totals(_LATELY), now - _LATELY
        if not ends and (run := self._failures) and now - run.ended < WINDOW:
            ends[str(run.status)], since = run.requests, run.began  # a lull is no recovery
        total = ends.total()
        failed = total - ends.pop(_SERVED, 0)
        if not failed or failed < _DEGRADED_SHARE * total:
            return None
        which = f"{failed:,} of the last {total:,} requests" if total > 1 else "The last request"
        cause = f"{which}{subject} failed with {' or '.join(sorted(ends))}"
        is_one_client = max(self._failed.others_time, self._surely_failed) < since
        others_served = self._served.time_without(self._failed.latest)
        if is_one_client and others_served > self._failed.time - _LATELY:
            return Finding(Verdict.SERVING, f"{cause}, for one client alone. Others are served.")
        is_failing = failed > _FAILING_SHARE * total and failed >= _FEWEST
        return Finding(Verdict.FAILING if is_failing else Verdict.DEGRADED, f"{cause}.")

    def _on_refusals(self, subject: str, now: float) -> Finding | None:
        if not ((run := self._refusals) and _stands(run, now)):
            return None
        if run.ended - run.began < _GIVING_UP_FOR * self._unit:
            return None
        cause = (
            f"The last {run.requests:,} requests{subject} were refused, lately with {run.status}"
        )
        if self._refused.others_time < max(run.began, run.ended - _LATELY):
            return Finding(Verdict.SERVING, f"{cause}. One client sent them.")
        return Finding(Verdict.DEGRADED, f"{cause}. Several clients sent them.")


def _extend(run: _Run | None, now: float, status: int) -> _Run:
    if run is None or now - run.ended > WINDOW:
        run = _Run(now, now)
    run.requests, run.ended, run.status = run.requests + 1, now, status
    return run


def _stands(run: _Run, now: float) -> bool:
    return run.requests >= _FEWEST and now - run.ended < WINDOW
