"""An engine model with a number of seats, and requests that hold one for a fixed time."""

from collections import deque
from functools import partial

from limpet.router.placement.policy import Gauges

from .clock import Clock
from .engine import Job

SECONDS_PER_TOKEN = 0.01


class SeatEngine:
    """Serves in order of arrival, and has no cache.

    A request first spends `fetching` seconds where no gauge counts it, as in an API server. Then it
    is `deferred` for as many, while it counts as waiting whether or not a seat is free.
    """

    def __init__(
        self,
        clock: Clock,
        seats: int,
        fetching: float = 0,
        deferred: float = 0,
        *,
        names_deferred: bool = True,  # as vLLM does, and others do not
    ) -> None:
        self.work_seconds = 0.0
        self.hits = self.queries = 0
        self._clock, self._seats = clock, seats
        self._fetching, self._deferral, self._names_deferred = fetching, deferred, names_deferred
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, float] = {}  # with the time that each began
        self._deferred = self._generated = 0

    def submit(self, job: Job) -> None:
        self._clock.call_at(self._clock.now + self._fetching, partial(self._defer, job))

    def gauges(self) -> Gauges:
        so_far = sum(self._clock.now - began for began in self._running.values())
        return Gauges(
            running=len(self._running),
            waiting=len(self._waiting) + self._deferred,
            deferred=self._deferred if self._names_deferred else 0,
            tokens=self._generated + int(so_far / SECONDS_PER_TOKEN),
        )

    def _defer(self, job: Job) -> None:
        self._deferred += 1
        self._clock.call_at(self._clock.now + self._deferral, partial(self._enqueue, job))

    def _enqueue(self, job: Job) -> None:
        self._deferred -= 1
        self._waiting.append(job)
        self._fill_seats()

    def _fill_seats(self) -> None:
        while self._waiting and len(self._running) < self._seats:
            job, now = self._waiting.popleft(), self._clock.now
            self._running[job] = now
            self.queries += job.request.prompt_tokens
            job.on_first_token()
            length = job.request.answer_tokens * SECONDS_PER_TOKEN
            self._clock.call_at(now + length, partial(self._end, job))

    def _end(self, job: Job) -> None:
        del self._running[job]
        self._generated += job.request.answer_tokens
        self._fill_seats()
        job.on_end()
