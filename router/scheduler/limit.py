"""Works out how many requests to give one engine: those that it runs, and a few that wait there.

A request can pass another only while that one is still in the router. So the router wants few
requests in an engine's own queue, but enough that the engine is never idle. That number is the
*margin*. After each reading of the engine's gauges:

    limit = requests sent + margin - requests that wait in the engine's queue

So the limit grows while the engine's queue is shorter than the margin, and shrinks while it is
longer. There are two limits, for two margins. The *close* one holds work that another request may
need to pass, and the *loose* one holds all other work.

Where the gauges are missing, stuck, or at odds with what the router has sent, the limits open. A
wrong reading can then spoil the order of requests, but should not leave a GPU idle.
"""

from math import exp, inf
from typing import NamedTuple

from ..placement.policy import Gauges

# Times are in seconds, unless the whole router is sped up.
_RATE_WINDOW = 2  # over which the rate of starts is averaged
_UNUSED_LIMIT_LASTS = 60  # so that a job's next step starts at full speed
_STUCK_AFTER = 2  # for gauges that stand still while requests end
_READ_WHILE_GROWING = 0.1
_READ_WHILE_HOLDING = 0.5

_AS_GOOD_AS_OPEN = 4096  # requests
_LONG_QUEUE = 32  # requests
# These are this router's share of all the requests that the engine has.
_MOSTLY_OURS = 3 / 4
_HARDLY_OURS = 1 / 16


class Margin(NamedTuple):
    """How many requests may wait in an engine's own queue: the largest of the first three."""

    requests: int
    seconds: float  # as many as the engine starts in this time
    batches: float  # this many times as many as it runs
    doubles_after: float  # seconds, for which a limit stands that the gauges do not explain


# An urgent request that passes the router's queue still waits behind this margin, so it is small.
CLOSE = Margin(requests=2, seconds=1, batches=0, doubles_after=4)
# When nobody needs to pass, a backlog is held only so that it can go to whichever engine is free.
LOOSE = Margin(requests=32, seconds=5, batches=1, doubles_after=0.5)


class _Load(NamedTuple):
    """This router's part of what one reading shows."""

    running: float
    queued: float
    uncounted: float  # sent, but in no gauge: the API server may still be fetching their media
    start_rate: float  # requests a second
    least_wait: float  # seconds for which any request shows as queued, even with seats free


class _Limit:
    """The limit for one margin."""

    def __init__(self, margin: Margin) -> None:
        self.limit: float = margin.requests
        self._margin = margin
        self._explained_at = -inf  # when the gauges last accounted for the limit
        self._reached_at = -inf  # when the requests last came within the margin of it

    def follow(self, now: float, sent: int, load: _Load) -> None:
        least, seconds, batches, _ = self._margin
        margin = max(least, (seconds + load.least_wait) * load.start_rate, batches * load.running)
        if sent + margin >= self.limit:
            self._reached_at = now
        # The gauges can be trusted if they show a long queue, or nearly all that was sent.
        if load.queued > margin or load.uncounted < margin:
            # Requests that no gauge counts yet are about to join the queue. They may fill half of
            # the margin, so that a slow API server cannot stop the limit from growing.
            needed = int(sent + margin - load.queued - min(load.uncounted, margin / 2))
            # With no queue, the engine has coped with the present limit, so that need not fall.
            is_proven = not load.queued and now - self._reached_at < _UNUSED_LIMIT_LASTS
            self.limit = max(needed, self.limit if is_proven else least)
            self._explained_at = now
        elif load.queued or sent < self.limit:
            self._explained_at = now
        else:
            # The limit holds requests back, yet a margin's worth of them show in no gauge.
            self.doubt(now)

    def doubt(self, now: float) -> None:
        """Doubles the limit if nothing has explained it for a while, and in the end opens it."""
        if now - self._explained_at >= self._margin.doubles_after:
            self.limit = 2 * self.limit if self.limit < _AS_GOOD_AS_OPEN else inf
            self._explained_at = now


class EngineLimits:
    """This router's two limits for one engine. It has no clock: callers tell it the time."""

    def __init__(self) -> None:
        self.sent = 0  # this router's requests that are on the engine now
        self.reset()

    def reset(self) -> None:
        """Starts with small limits, or an engine that has just joined would take the backlog."""
        self.close = _Limit(CLOSE)
        self.loose = _Limit(LOOSE)
        self.is_full = False  # Its last two readings both showed a queue.
        self.is_in_doubt = False  # Its gauges cannot tell this router how much to send.
        self.is_crowded_out = False  # Others keep a queue there, however little this router sends.
        self.reading_interval = _READ_WHILE_GROWING  # for as long as requests wait for it
        self._latest: Gauges | None = None
        self._changed_at = -inf  # when the gauges last changed
        self._ended = 0  # requests that have ended since then
        self._running = 0.0
        self._recent_starts = 0.0  # a count that fades over `_RATE_WINDOW`
        self._least_wait = 0.0
        self._idle_with_queue_since = inf

    def on_end(self) -> None:
        self.sent -= 1
        self._ended += 1

    def read(self, now: float, gauges: Gauges | None) -> None:
        """Moves both limits. `gauges` is None when a reading is missing or late."""
        self.reading_interval = _READ_WHILE_HOLDING
        self.is_in_doubt = gauges is None or self._are_stuck(now, gauges)
        if gauges is None or self.is_in_doubt:
            self._open()
            self.close.doubt(now)
            return
        self._learn_least_wait(now, gauges)
        # An engine that queues requests while it runs none is not short of seats.
        queued = gauges.queued if gauges.running else 0
        counted = gauges.running + gauges.waiting if gauges.running else 0
        # Other routers or programs may have sent the rest. Each answers for its share of the queue.
        share = min(1, self.sent / counted) if counted else 1
        self.is_full = bool(queued and self._latest and self._latest.queued)
        if not gauges.repeats(self._latest):
            self._count_starts(now, gauges, share * gauges.running)
        elif queued and self._ended:
            return  # The gauges have yet to notice those ends, so they overstate the queue.

        uncounted = max(0, self.sent - counted)
        rate = self._recent_starts * exp((self._changed_at - now) / _RATE_WINDOW) / _RATE_WINDOW
        load = _Load(self._running, share * queued, uncounted, rate, self._least_wait)
        self.close.follow(now, self.sent, load)
        self.loose.follow(now, self.sent, load)
        self._allow_for_others(queued, share)
        if not (queued or uncounted > CLOSE.requests):
            self.reading_interval = _READ_WHILE_GROWING

    def _open(self) -> None:
        """The close limit opens at once only for an engine that has shown no gauges yet."""
        self.is_full = False
        self.loose.limit = inf
        if self._latest is None:
            self.close.limit = inf

    def _allow_for_others(self, queued: int, share: float) -> None:
        """If other programs keep the engine's queue full, holding back only loses our share."""
        if share < _MOSTLY_OURS and queued:
            self.loose.limit = inf
        if queued < _LONG_QUEUE:
            self.is_crowded_out = False
        elif share < _HARDLY_OURS and self.sent >= self.close.limit:
            self.is_crowded_out = True
        self.is_in_doubt = self.is_crowded_out

    def _learn_least_wait(self, now: float, gauges: Gauges) -> None:
        """Some engines show every request as queued for a while, as during a KV transfer.

        That time shows when the engine has a queue and runs nothing. The margin must cover it.
        """
        if gauges.queued and not (gauges.running or gauges.is_asleep):
            self._idle_with_queue_since = min(self._idle_with_queue_since, now)
            longest = max(self._least_wait, now - self._idle_with_queue_since)
            self._least_wait = min(LOOSE.seconds, longest)
        else:
            self._idle_with_queue_since = inf

    def _count_starts(self, now: float, gauges: Gauges, running: float) -> None:
        elapsed = now - self._changed_at
        started = max(0, running - self._running + self._ended)
        if self._ended and elapsed > _RATE_WINDOW:
            started *= _RATE_WINDOW / elapsed  # since only some of those starts were recent
        self._recent_starts = self._recent_starts * exp(-elapsed / _RATE_WINDOW) + started
        # If every request still had that wait, the queue would be this long. One that is under half
        # of it, by more than a few requests of chance, shows that the wait has shrunk.
        expected = self._recent_starts / _RATE_WINDOW * self._least_wait
        if gauges.queued < expected / 2 - 2 * CLOSE.requests:
            self._least_wait /= 2
        self._running = running
        self._ended = 0
        self._latest = gauges
        self._changed_at = now

    def _are_stuck(self, now: float, gauges: Gauges) -> bool:
        """Whether requests have ended, and yet the gauges stand at a count that is not ours."""
        if not gauges.repeats(self._latest) or gauges.running + gauges.waiting == self.sent:
            return False
        return self._ended > 0 and now - self._changed_at > _STUCK_AFTER
