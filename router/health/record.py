"""What has lately become of one engine's requests. It only keeps notes, and judges nothing."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from ..messages import ForwarderHandle
from ..placement.policy import Gauges
from ..upstream.errors import Symptom

_OUTCOMES_KEPT = 10
_STALL_HALF_LIFE = 1800  # seconds, in which the memory of a long silence fades by half


class Failure(NamedTuple):
    """A failed request that may be the engine's doing."""

    symptom: Symptom
    sent: float
    ended: float
    key: Hashable  # what placed the request there, or None if another engine then served it


class OpenAttempt(Protocol):
    """A request that the engine has now."""

    number: int
    sent: float
    is_streamed: bool
    forwarder: ForwarderHandle

    def rescue(self, *, is_overdue: bool) -> None:
        """Its engine is silent. Hedges it if that is safe, or gives it up if it is overdue."""


@dataclass(slots=True)
class StreamProgress:
    """How much output an attempt had when it was last seen to grow, and when that was."""

    output: int = 0
    since: float = inf


class EngineRecord:
    """One engine's open requests, latest outcomes and signs of work, in bounded memory."""

    def __init__(self) -> None:
        self.attempts: dict[OpenAttempt, StreamProgress] = {}  # the oldest first
        self.outcomes: deque[Failure | None] = deque(maxlen=_OUTCOMES_KEPT)  # None is a success.
        self.gauges: Gauges | None = None
        self.read_at = -inf
        self.cleared_at = -inf  # Nothing that was sent before this is held against the engine.

        # Each of these three includes the one before it.
        self.finished_at = -inf  # It finished a request.
        self.served_at = -inf  # Or one of its streams advanced.
        self.worked_at = -inf  # Or its counters rose, or it answered a probe.
        self.counted_at = -inf  # Its counters rose while no probe could have raised them.
        self.replied_at = -inf  # A reply of any kind began.
        self.silent_since = inf  # It has had work to do since then, and has shown none.
        self.longest_stall = 0.0  # seconds for which it kept a probe waiting, and then went on

        self.probed_since = inf  # when the first probe of its present silence went out
        self.probe_ended_at = -inf  # It is infinite while a probe is under way.
        self.failed_probe: Symptom | None = None  # This stands until its next probe or success.
        self.trial_ended_at = -inf
        self.ejected_until = -inf
        self.ejected_for = 0.0

    @property
    def failures(self) -> list[Failure]:
        return list(filter(None, self.outcomes))

    @property
    def last_sign_of_life(self) -> float:
        return max(self.worked_at, self.replied_at)

    @property
    def has_counter(self) -> bool:
        """Whether it has a counter that rises with each token."""
        return self.gauges is not None and self.gauges.tokens is not None

    @property
    def may_be_writing(self) -> bool:
        """Whether it could be writing a long answer, with no stream or counter to show that."""
        return not (self.has_counter or all(attempt.is_streamed for attempt in self.attempts))

    def on_send(self, attempt: OpenAttempt) -> None:
        self.attempts[attempt] = StreamProgress()
        self.silent_since = min(self.silent_since, attempt.sent)

    def on_success(self, attempt: OpenAttempt, now: float) -> None:
        del self.attempts[attempt]
        self.outcomes.append(None)
        self.finished_at = self.served_at = now
        self.failed_probe = None
        self.on_work(now)

    def on_refusal(self, attempt: OpenAttempt, status: int, now: float) -> None:
        """An API server can refuse a bad request while its model hangs, so a 400 ends no silence.

        A 429 or a 5xx does end one, and so does any status if only this request had begun it.
        """
        del self.attempts[attempt]
        if status >= 429 or not (self.attempts or self.silent_since < attempt.sent):
            self.end_silence(now)

    def on_failure(self, failure: Failure) -> None:
        if failure.sent >= self.cleared_at:
            self.outcomes.append(failure)

    def forgive_doubtful(self) -> None:
        """Forgets the failures that their own requests may have caused."""
        kept = [each for each in self.outcomes if not each or each.key is None]
        self.outcomes = deque(kept, _OUTCOMES_KEPT)

    def on_work(self, now: float) -> None:
        self.longest_stall *= 0.5 ** ((now - self.worked_at) / _STALL_HALF_LIFE)
        self.longest_stall = max(self.longest_stall, now - self.probed_since)
        self.worked_at = now
        self.end_silence(now)

    def end_silence(self, now: float) -> None:
        self.silent_since = now if self.attempts else inf
        self.probed_since = inf

    def on_gauges(self, now: float, gauges: Gauges | None, probe_lag: float) -> None:
        """`probe_lag` is how long after a probe's end its tokens may still reach the counters."""
        before = self.gauges
        was_probed = self.probe_ended_at >= self.read_at - probe_lag
        self.gauges = gauges
        self.read_at = now
        if not (before and gauges):
            return
        # A long prompt adds to no counter until its end, but takes KV memory as it goes. Growth
        # from nothing shows only that a request was let in, which a hung engine may do too.
        takes_memory = (gauges.kv_usage or 0) > (before.kv_usage or 1)
        has_counted = (gauges.tokens or 0) > (before.tokens or 0)
        if has_counted or (takes_memory and gauges.running == before.running):
            self.on_work(now)
            if not was_probed:
                self.counted_at = now

    def on_output(self, progress: StreamProgress, output: int, now: float) -> None:
        if output > progress.output:
            progress.output = output
            progress.since = self.served_at = now
            self.on_work(now)

    def clear(self, now: float) -> None:
        self.cleared_at = now
        self.failed_probe = None
        self.outcomes.clear()
