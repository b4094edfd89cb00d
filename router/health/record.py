"""What lately became of one engine's requests."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from ..placement.policy import Gauges
from ..upstream.errors import Symptom

_OUTCOMES = 10
_HALF_LIFE = 1800  # seconds, of the memory of a stall


class Failure(NamedTuple):
    """A failed request that may be the engine's doing."""

    symptom: Symptom
    sent: float
    ended: float
    key: Hashable  # what placed it there. None if the request is known to be sound.


class Attempt(Protocol):
    """A request that an engine has now."""

    @property
    def sent(self) -> float: ...

    @property
    def is_streamed(self) -> bool: ...

    @property
    def output(self) -> int:
        """The events of its stream, once it has more than those that any stream opens with."""

    @property
    def is_backed_up(self) -> bool:
        """Whether its stream waits for a client that reads slowly."""

    def restart_timeout(self) -> None:
        """Its engine is paused, so its silence must not time it out."""

    def rescue(self, *, is_overdue: bool) -> None:
        """Its engine is silent. Hedges it if that is safe, or gives it up if it is overdue."""


@dataclass(slots=True)
class StreamProgress:
    """How much output an attempt had when it was last seen to grow."""

    output: int = 0
    since: float = inf


class EngineRecord:
    """One engine's open requests, latest outcomes and signs of work, in bounded memory."""

    def __init__(self) -> None:
        self.attempts: dict[Attempt, StreamProgress] = {}  # the oldest first
        self.outcomes: deque[Failure | None] = deque(maxlen=_OUTCOMES)  # None is a success
        self.cleared = -inf  # nothing that was sent before then is held against it
        self.finished = -inf  # when it last finished a request
        self.served = -inf  # the same, or it advanced a stream
        self.worked = -inf  # the same, or its counters rose, or it answered a probe
        self.progressed = -inf  # its counters last rose by its clients' work, and not by a probe
        self.read_at = -inf  # when its gauges were last read
        self.silent_since = inf  # it has had work to do since then, and shown none
        self.probed = inf  # when the first probe went out that it has yet to answer
        self.heard = -inf  # when a reply of any kind last began
        self.probe_ended = self.trial_ended = -inf
        self.failed_probe: Symptom | None = None  # until it next serves a request
        self.longest_stall = 0.0  # for which it kept a probe waiting, and then went on working
        self.gauges: Gauges | None = None
        self.ejected_until, self.ejected_for = -inf, 0.0

    @property
    def failures(self) -> list[Failure]:
        return list(filter(None, self.outcomes))

    @property
    def last_sign_of_life(self) -> float:
        return max(self.worked, self.heard)

    @property
    def has_counter(self) -> bool:
        return self.gauges is not None and self.gauges.tokens is not None

    def on_send(self, attempt: Attempt) -> None:
        self.attempts[attempt] = StreamProgress()
        self.silent_since = min(self.silent_since, attempt.sent)

    def on_success(self, attempt: Attempt, now: float) -> None:
        del self.attempts[attempt]
        self.outcomes.append(None)
        self.finished, self.served, self.failed_probe = now, now, None
        self.on_work(now)

    def on_refusal(self, attempt: Attempt, status: int, now: float) -> None:
        """An API server may refuse a bad request without asking its model, which shows nothing."""
        del self.attempts[attempt]
        if status >= 429 or not (self.attempts or self.silent_since < attempt.sent):
            self.on_reply(now)

    def on_failure(self, failure: Failure) -> None:
        if failure.sent >= self.cleared:
            self.outcomes.append(failure)

    def forgive_doubtful(self) -> None:
        """The failures that their own requests may have caused."""
        kept = [each for each in self.outcomes if not each or each.key is None]
        self.outcomes = deque(kept, _OUTCOMES)

    def on_work(self, now: float) -> None:
        self.longest_stall *= 0.5 ** ((now - self.worked) / _HALF_LIFE)
        self.worked, self.longest_stall = now, max(self.longest_stall, now - self.probed)
        self.on_reply(now)

    def on_reply(self, now: float) -> None:
        """Even a refusal shows that it is not hung."""
        self.silent_since, self.probed = now if self.attempts else inf, inf

    def on_gauges(self, now: float, gauges: Gauges | None) -> bool:
        """Returns whether they show work since the last reading."""
        before, self.gauges = self.gauges, gauges
        if not (before and gauges):
            return False
        # A long prompt adds to no counter until its end, but takes KV memory as it goes.
        takes_memory = (gauges.kv_usage or 0) > (before.kv_usage or 1)
        has_counted = (gauges.tokens or 0) > (before.tokens or 0)
        if has_worked := has_counted or (takes_memory and gauges.running == before.running):
            self.on_work(now)
        return has_worked

    def watch(self, attempt: Attempt, progress: StreamProgress, now: float) -> None:
        if (output := attempt.output) > progress.output:
            progress.output, progress.since, self.served = output, now, now
            self.on_work(now)
        elif attempt.is_backed_up:
            progress.since = now

    def clear(self, now: float) -> None:
        self.cleared, self.failed_probe = now, None
        self.outcomes.clear()
