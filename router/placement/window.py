"""How many requests to give one engine: enough to keep it saturated, and little more.

It works like TCP's congestion window. The limit grows while the engine starts all that it is given,
and shrinks by as much as stands in the engine's own queue. Each router gives up only its own share
of that queue, so several need not know of each other.
"""

from collections.abc import Hashable
from math import exp, inf
from typing import NamedTuple

from .gauges import Gauges

TOLERATED_WAIT = 1.0  # seconds in the engine's own queue
READINGS_PER_WAIT = 2  # while an engine is near its limit
_RATE_MEMORY, _SATURATED_FOR, _LATE_FOR = 5, 10, 60  # in tolerated waits

_FIRST_LIMIT, _FIRST_STEP = 16, 4
_BURST = 32  # a limit that was never used proves nothing, so it stays this near to the load
_LEAST_LIMIT, _LEAST_QUEUE = 2, 2
_LEAST_BLIND_LIMIT = 8  # a late first token is weaker evidence than a gauge
_NEARLY_IDLE = 4
_SLACK, _MOST_SLACK = 0.5, 24  # so far below its limit, an engine loses next to no throughput
# Requests that an engine has yet to count are in its API server. They may be queued for a CPU, but
# may as well be fetching images side by side, so they only stop growth, and only when many.
_UNCOUNTED_WAIT = 4


def tolerated_wait(health_interval: float) -> float:
    """It shortens with the probes, so that a test or a benchmark can speed up the whole router."""
    return min(TOLERATED_WAIT, health_interval / 2)


class _Sent(NamedTuple):
    """When a stream was sent, and how many of this router's requests were there before it."""

    time: float
    ahead: int


class _FirstToken(NamedTuple):
    """How long a stream took to begin, and behind how many requests."""

    delay: float
    ahead: int


class Window:
    """One router's limit for one engine. It has no clock: callers tell it the time."""

    def __init__(self, tolerated_wait: float = TOLERATED_WAIT) -> None:
        self.limit: float = _FIRST_LIMIT
        self.is_saturated = False  # it has lately had more requests than it could start
        self._tolerated_wait = tolerated_wait
        self._step: float = _FIRST_STEP
        self._saturated_until = -inf
        self._read_at: float | None = None
        self._ended = 0  # since then
        self._rate = 0.0  # of this router's requests that end, a second
        self._was_waiting = 0
        self._had_uncounted = False
        self._unanswered: set[Hashable] = set()
        self._silent_streams: dict[Hashable, _Sent] = {}  # the oldest first
        self._quickest: _FirstToken | None = None  # since the last reading
        self._idle_delay = 0.0

    def is_hungry(self, in_flight: int) -> bool:
        """Whether the engine is so far below its limit that it may be short of work."""
        return in_flight < self.limit - min(_SLACK * self.limit, _MOST_SLACK)

    def restart(self) -> None:
        """Eases in an engine whose caches may be cold."""
        self.limit, self._step = _FIRST_LIMIT, _FIRST_STEP

    def on_send(self, request: Hashable, now: float, ahead: int, is_streamed: bool) -> None:
        self._unanswered.add(request)
        if is_streamed:
            self._silent_streams[request] = _Sent(now, ahead)

    def on_answer(self, request: Hashable, now: float) -> None:
        self._unanswered.discard(request)
        if sent := self._silent_streams.pop(request, None):
            first_token = _FirstToken(now - sent.time, sent.ahead)
            self._quickest = min(first_token, self._quickest or first_token)
            if sent.ahead < _NEARLY_IDLE:
                self._idle_delay += (first_token.delay - self._idle_delay) / 2

    def on_release(self, request: Hashable) -> None:
        self._unanswered.discard(request)
        self._silent_streams.pop(request, None)
        self._ended += 1

    def read(self, now: float, in_flight: int, gauges: Gauges | None) -> None:
        """Moves the limit. It should be called often while the engine is not hungry."""
        has_uncounted = bool(gauges and in_flight and not gauges.running + gauges.waiting)
        # Gauges that stay at 0 while requests come and go are not being kept.
        is_stuck = has_uncounted and self._had_uncounted and self._ended
        self._measure_rate(now)
        if gauges and not is_stuck:
            self._follow_gauges(now, in_flight, gauges)
        else:
            self._follow_first_tokens(now, in_flight)
        self._had_uncounted, self._quickest = has_uncounted, None
        self.is_saturated = now < self._saturated_until

    def _measure_rate(self, now: float) -> None:
        if self._read_at is not None and (elapsed := now - self._read_at) > 0:
            weight = 1 - exp(-elapsed / (_RATE_MEMORY * self._tolerated_wait))
            self._rate += weight * (self._ended / elapsed - self._rate)
        self._read_at, self._ended = now, 0

    def _follow_gauges(self, now: float, in_flight: int, gauges: Gauges) -> None:
        total = gauges.running + gauges.waiting
        share = min(1, in_flight / total) if total and in_flight else 1
        # By Little's law, a queue of this length takes the tolerated time.
        tolerated = max(_LEAST_QUEUE, self._rate * self._tolerated_wait / share)
        # A queue that is seen once may be a burst, which the engine's next step takes whole.
        standing, self._was_waiting = min(gauges.waiting, self._was_waiting), gauges.waiting
        uncounted = len(self._unanswered) - total
        if standing and not self.is_hungry(in_flight):
            self._saturated_until = now + _SATURATED_FOR * self._tolerated_wait

        if standing > tolerated:
            self._shrink(max(_LEAST_LIMIT, in_flight - share * (standing - tolerated)))
        elif gauges.waiting:
            self._step = _FIRST_STEP
            self.limit = max(self.limit, in_flight + share * (tolerated - gauges.waiting))
        elif uncounted < max(_FIRST_LIMIT, _UNCOUNTED_WAIT * tolerated):
            self._grow(in_flight)

        room = self._burst()
        if gauges.kv_usage and gauges.running:
            seats = gauges.running * max(0, 1 - gauges.kv_usage) / gauges.kv_usage
            room = min(room, seats + tolerated + _LEAST_QUEUE)
        self.limit = min(self.limit, in_flight + room)

    def _follow_first_tokens(self, now: float, in_flight: int) -> None:
        usual = 2 * self._idle_delay + self._tolerated_wait
        evidence = self._quickest
        oldest = next(iter(self._silent_streams.values()), None)
        if evidence is None and oldest and now - oldest.time > usual:
            evidence = _FirstToken(now - oldest.time, oldest.ahead)

        if evidence and evidence.delay > usual:
            self._saturated_until = now + _LATE_FOR * self._tolerated_wait
            excess = min(max(1, self._rate * (evidence.delay - usual)), evidence.ahead / 2)
            self._shrink(max(_LEAST_BLIND_LIMIT, evidence.ahead - excess))
        elif now >= self._saturated_until:
            self._grow(in_flight)
        elif evidence:
            self.limit = max(self.limit, evidence.ahead + _FIRST_STEP)
        self.limit = min(self.limit, in_flight + self._burst())

    def _grow(self, in_flight: int) -> None:
        """The step doubles only while the engine takes in the whole of the last one."""
        self.limit += self._step
        is_used = in_flight >= self.limit - self._step
        self._step = min(2 * self._step, self._burst()) if is_used else _FIRST_STEP

    def _shrink(self, limit: float) -> None:
        self.limit = min(self.limit, (self.limit + limit) / 2)  # halfway, as a reading is noisy
        self._step = _FIRST_STEP

    def _burst(self) -> float:
        return max(_BURST, self._rate * self._tolerated_wait)
