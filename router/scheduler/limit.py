"""How many requests to give one engine: those that it runs, and a margin that waits in its queue.

It goes by what the engine's gauges state. Where they state nothing, or nothing that fits what the
router knows, the limit opens. So a wrong reading can cost order, but not throughput.
"""

from math import exp, inf
from typing import NamedTuple

from ..placement.policy import Gauges

# Times are in the router's units: seconds, unless the whole router is sped up.
_RECENT = 2  # over which the rate of starts is taken
_REMEMBERED = 60  # for which an unused limit stands, so that a job's next step starts at full speed
_FROZEN_AFTER = 2
_WHILE_GROWING, _WHILE_HOLDING = 0.1, 0.5  # between readings
_AS_GOOD_AS_OPEN = 4096
_MOSTLY_OURS, _HARDLY_OURS, _LONG_QUEUE = 3 / 4, 1 / 16, 32


class Margin(NamedTuple):
    """What may wait in an engine's own queue: the most of the first three."""

    requests: int
    time: float  # as many as it starts in this time
    batches: float  # this many times as many as it runs
    timeout: float  # a limit that the gauges do not bear out doubles after this long


# A question that passes the router's queue still waits behind this margin, so it is small.
CLOSE = Margin(requests=2, time=1, batches=0, timeout=4)
# With nobody to let past, holding back only saves a backlog for the quickest engine, or a new one.
LOOSE = Margin(requests=32, time=5, batches=1, timeout=0.5)


class _Load(NamedTuple):
    """This router's part of what one reading shows."""

    running: float
    queued: float
    uncounted: float  # sent, but in no gauge: an API server may still be fetching their media
    rate: float  # at which they start
    least_wait: float  # for which each counts as queued, even where seats are free


class _Bound:
    """The limit for one margin."""

    def __init__(self, margin: Margin) -> None:
        self.limit: float = margin.requests
        self._margin = margin
        self._moved = self._used = -inf

    def follow(self, now: float, sent: int, load: _Load) -> None:
        least, time, batches, _ = self._margin
        margin = max(least, (time + load.least_wait) * load.rate, batches * load.running)
        if sent + margin >= self.limit:
            self._used = now
        if load.queued > margin or load.uncounted < margin:
            needed = int(sent + margin - load.queued - min(load.uncounted, margin / 2))
            is_proven = not load.queued and now - self._used < _REMEMBERED
            self.limit, self._moved = max(needed, self.limit if is_proven else least), now
        elif load.queued or sent < self.limit:
            self._moved = now
        else:
            self.doubt(now)

    def doubt(self, now: float) -> None:
        if now - self._moved >= self._margin.timeout:
            self.limit, self._moved = 2 * self.limit if self.limit < _AS_GOOD_AS_OPEN else inf, now


class Limit:
    """One router's limits for one engine. It has no clock: callers tell it the time."""

    def __init__(self) -> None:
        self.sent = 0  # requests that are on the engine now
        self.restart()

    def restart(self) -> None:
        """Until its first reading it gets little, or an engine that joins would take a backlog."""
        self.close, self.loose = _Bound(CLOSE), _Bound(LOOSE)
        self.is_full = False  # its last two readings showed a queue
        self.is_in_doubt = False  # its gauges cannot tell this router what to send
        self.is_crowded_out = False  # others keep a queue there, however this router gives way
        self.reading_interval = _WHILE_GROWING  # for as long as requests wait for it
        self._ended = 0  # since the gauges last changed
        self._latest: Gauges | None = None
        self._changed = -inf
        self._running = self._starts = self._least_wait = 0.0
        self._queued_while_idle = inf  # since when

    def on_end(self) -> None:
        self.sent -= 1
        self._ended += 1

    def read(self, now: float, gauges: Gauges | None) -> None:
        """Takes None when a reading is missing or late."""
        self.reading_interval = _WHILE_HOLDING
        self.is_in_doubt = gauges is None or self._is_frozen(now, gauges)
        if gauges is None or self.is_in_doubt:
            self.is_full, self.loose.limit = False, inf
            self.close.doubt(now)
            if self._latest is None:  # it has no gauges
                self.close.limit = inf
            return
        # An engine that queues requests while it runs none is not short of seats.
        is_idle = gauges.queued and not (gauges.running or gauges.is_asleep)
        self._queued_while_idle = min(self._queued_while_idle, now) if is_idle else inf
        self._least_wait = min(LOOSE.time, max(self._least_wait, now - self._queued_while_idle))
        queued = gauges.queued if gauges.running else 0
        counted = gauges.running + gauges.waiting if gauges.running else 0
        # Other routers, or other programs, may have sent the rest. Each gives up its own part.
        share = min(1, self.sent / counted) if counted else 1
        self.is_full = bool(queued and self._latest and self._latest.queued)
        if not gauges.repeats(self._latest):
            self._count_starts(now, gauges, share * gauges.running)
        elif queued and self._ended:  # it has yet to notice them, so its queue would count twice
            return
        uncounted = max(0, self.sent - counted)
        rate = self._starts * exp((self._changed - now) / _RECENT) / _RECENT
        load = _Load(self._running, share * queued, uncounted, rate, self._least_wait)
        self.close.follow(now, self.sent, load)
        self.loose.follow(now, self.sent, load)
        if share < _MOSTLY_OURS and queued:  # holding back would only hand the seats to others
            self.loose.limit = inf
        if queued < _LONG_QUEUE:
            self.is_crowded_out = False
        elif share < _HARDLY_OURS and self.sent >= self.close.limit:
            self.is_crowded_out = True
        self.is_in_doubt = self.is_crowded_out
        if not (queued or uncounted > CLOSE.requests):
            self.reading_interval = _WHILE_GROWING

    def _count_starts(self, now: float, gauges: Gauges, running: float) -> None:
        elapsed = now - self._changed
        started = max(0, running - self._running + self._ended)
        if self._ended and elapsed > _RECENT:
            started *= _RECENT / elapsed
        self._starts = self._starts * exp(-elapsed / _RECENT) + started
        expected = self._starts / _RECENT * self._least_wait
        if gauges.queued < expected / 2 - 2 * CLOSE.requests:  # they no longer all wait
            self._least_wait /= 2
        self._running, self._ended, self._latest, self._changed = running, 0, gauges, now

    def _is_frozen(self, now: float, gauges: Gauges) -> bool:
        """Whether requests have ended, and yet the gauges stand at a count that is not theirs."""
        if not gauges.repeats(self._latest) or gauges.running + gauges.waiting == self.sent:
            return False
        return self._ended > 0 and now - self._changed > _FROZEN_AFTER
