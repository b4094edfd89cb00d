"""What lately became of one engine's requests. It has no clock: callers tell it the time."""

from collections import deque
from collections.abc import Hashable
from enum import StrEnum
from math import inf
from typing import NamedTuple, Protocol

from ..placement.gauges import Gauges

# These stand for the wait of a request with no answer, and sort after every real wait.
NEVER_ANSWERED, FAILED = 1e9, inf

_OUTCOMES, _FAULTS = 64, 32


class Symptom(StrEnum):
    """How a request failed. The value is shown as the engine's trouble."""

    ERROR = "it fails requests that other engines serve"
    CUT = "it cuts its replies short"
    SILENCE = "its requests time out"


class Fault(NamedTuple):
    """A failed request that may be the engine's doing."""

    symptom: Symptom
    sent: float
    ended: float
    key: Hashable  # what placed it on this engine, or None if any engine was as likely
    number: int  # among all the engine's outcomes


class Attempt(Protocol):
    """A request that an engine has now."""

    @property
    def sent(self) -> float: ...

    @property
    def key(self) -> Hashable: ...

    @property
    def is_answered(self) -> bool: ...

    def has_advanced(self) -> bool:
        """Whether it has had more output since this was last asked."""

    def take_back(self) -> None:
        """Moves it to another engine, if that is safe."""


class TrackRecord:
    """One engine's open requests, latest outcomes and signs of life, in bounded memory."""

    def __init__(self) -> None:
        self.attempts: dict[Attempt, None] = {}  # the oldest first
        # When each ended, its wait for a first byte, and its key.
        self.outcomes: deque[tuple[float, float, Hashable]] = deque(maxlen=_OUTCOMES)
        self.count = 0  # of all outcomes so far
        self.faults: deque[Fault] = deque(maxlen=_FAULTS)  # errors and cuts
        self.faulty_since = inf  # when the first of them ended
        self.silences: deque[Fault] = deque(maxlen=_FAULTS)  # since its last sign of life
        self.silent_since = inf  # when the first of them was sent
        self.last_success = self.last_heard = -inf
        self._cleared = -inf
        self._gauges: Gauges | None = None

    def on_success(self, now: float, wait: float, key: Hashable = None) -> None:
        self.outcomes.append((now, wait, key))
        self.count += 1
        self.last_success = now
        self.on_progress(now)

    def on_progress(self, now: float) -> None:
        """The model has produced something, so the engine is not hung."""
        self.last_heard = now
        if self.silences:
            self.silences.clear()

    def on_gauges(self, now: float, gauges: Gauges | None) -> None:
        """The same requests in more KV memory have generated tokens, even if none is streamed."""
        before, self._gauges = self._gauges, gauges
        if not (before and gauges and before.running == gauges.running):
            return
        if (gauges.kv_usage or 0) > (before.kv_usage or inf):
            self.on_progress(now)

    def on_fault(self, symptom: Symptom, sent: float, now: float, key: Hashable = None) -> None:
        if sent < self._cleared:
            return
        self.count += 1
        fault = Fault(symptom, sent, now, key, self.count)
        self.outcomes.append((now, NEVER_ANSWERED if symptom is Symptom.SILENCE else FAILED, key))
        if symptom is not Symptom.SILENCE:
            self.faulty_since = self.faulty_since if self.faults else now
            self.faults.append(fault)
        elif sent > self.last_heard:
            self.silent_since = min(sent, self.silent_since) if self.silences else sent
            self.silences.append(fault)

    def forget_before(self, time: float) -> None:
        for faults in (self.faults, self.silences):
            while faults and faults[0].ended < time:
                faults.popleft()

    def clear(self, now: float) -> None:
        """Holds nothing against the engine that was sent before now."""
        self._cleared = now
        self.outcomes.clear()
        self.faults.clear()
        self.silences.clear()

    def oldest_wait(self, now: float) -> float:
        """Of the open requests that have no answer yet."""
        return next((now - each.sent for each in self.attempts if not each.is_answered), 0)

    def longest_wait(self, now: float) -> float:
        """Of those, and of the latest requests that were served."""
        served = (wait for _, wait, _ in self.outcomes if wait < NEVER_ANSWERED)
        return max(self.oldest_wait(now), max(served, default=0))
