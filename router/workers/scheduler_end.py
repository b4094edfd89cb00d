"""One worker, as the scheduler's process sees it: the calls that it makes, and what it holds."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..clients.registry import ClientRegistry
from ..config.settings import RouterSettings
from ..messages import (
    AdminReply,
    AdminRequest,
    Arrival,
    Assignment,
    Contents,
    Fault,
    Offer,
    Outcome,
    Step,
    Trial,
)
from ..scheduler.budget import Reservation
from ..scheduler.record import Request
from ..scheduler.scheduler import Scheduler
from ..upstream.errors import Symptom
from .channel import Channel

Progress = tuple[int, bool]  # a stream's output, and whether it is backed up


class Pulse(NamedTuple):
    """What a worker reports twice a second. So a token costs the scheduler nothing."""

    streams: dict[int, Progress]
    connections: int
    taken: int  # from its inbox, since the last pulse
    is_held_up: bool
    # Bytes of the budget that it has leased: those in use, the most that may be by the time that
    # it hears back, and those that it would like.
    used: int
    kept: int
    wanted: int


class WorkerCalls(Protocol):
    """What the scheduler's process may ask of a worker."""

    async def start(self, settings: RouterSettings, clients: ClientRegistry, beat: float) -> None:
        """Returns once it serves. It is to send a pulse every `beat` seconds."""

    def set_clients(self, clients: ClientRegistry) -> None: ...

    def hedge(self, number: int, attempt: int) -> None: ...

    def restart_timeout(self, number: int, attempt: int) -> None: ...

    def abort(self, number: int, attempt: int, is_answered: bool) -> None: ...

    async def finish_requests(self) -> None: ...

    async def wind_down(self) -> None: ...

    async def give_up(self) -> int: ...


@dataclass(slots=True)
class _Mirror:
    """A worker's stream, as of its last pulse."""

    channel: Channel
    number: int
    output: int = 0
    is_backed_up: bool = False

    def hedge(self, attempt: int) -> None:
        self.channel.tell(WorkerCalls.hedge, self.number, attempt)

    def restart_timeout(self, attempt: int) -> None:
        self.channel.tell(WorkerCalls.restart_timeout, self.number, attempt)

    def abort(self, attempt: int, is_answered: bool) -> None:
        self.channel.tell(WorkerCalls.abort, self.number, attempt, is_answered)


class SchedulerEnd:
    """Passes a worker's calls to the scheduler. The worker knows each request by a number."""

    def __init__(
        self,
        channel: Channel,
        scheduler: Scheduler,
        ask: Callable[[AdminRequest], Awaitable[AdminReply]],
    ) -> None:
        self.channel = channel
        self.silence = 0.0  # seconds since its last pulse
        self.connections = self.in_inbox = 0
        self.is_held_up = False
        self._scheduler, self._ask = scheduler, ask
        self._requests: dict[int, Request] = {}
        self._streams: dict[int, _Mirror] = {}
        self._trials: set[str] = set()
        self._lease = Reservation(scheduler.budget, "(workers)")

    async def serve(self) -> None:
        """However the worker ends, this gives back all that it held."""
        try:
            await self.channel.serve(self)
        finally:
            for number, request in list(self._requests.items()):
                self.finished(number, Outcome(request.id, 500), (0, False))
            for engine in list(self._trials):
                self.end_trial(engine, None, None)
            self._scheduler.budget.lend(self._lease, used=0, kept=0, wanted=0)

    def arrived(self, number: int, arrival: Arrival) -> None:
        self._streams[number] = _Mirror(self.channel, number)
        self._requests[number] = self._scheduler.open(arrival)

    async def admit(self, number: int, is_short_of_sockets: bool) -> None:
        await self._scheduler.admit(self._requests[number], is_short_of_sockets)

    async def grow(self, number: int, size: int, expected: int) -> int:
        """For a body that the worker's lease has no room for. Returns its new size."""
        room = self._scheduler.room_for(self._requests[number])
        room.expected = room.expected if room.size else expected
        await room.grow_to(size)
        return room.size

    def shrink(self, number: int, size: int) -> None:
        self._scheduler.room_for(self._requests[number]).shrink_to(size)

    async def may_spool(self, number: int, model: str | None, size: int) -> bool:
        return await self._scheduler.may_spool(self._requests[number], model, size)

    async def place(self, number: int, contents: Contents) -> Assignment:
        return await self._scheduler.place(self._requests[number], contents, self._streams[number])

    async def retry(self, number: int, attempt: int, fault: Fault) -> Assignment | Step:
        return await self._scheduler.retry(self._requests[number], attempt, fault)

    def answered(self, number: int, attempt: int, status: int, response_id: str | None) -> None:
        self._scheduler.answered(self._requests[number], attempt, status, response_id)

    def finished(self, number: int, outcome: Outcome, progress: Progress) -> None:
        stream = self._streams.pop(number)
        stream.output, stream.is_backed_up = progress
        self._scheduler.finished(self._requests.pop(number), outcome)

    async def begin_trial(self, offer: Offer) -> Trial | None:
        if trial := await self._scheduler.begin_trial(offer):
            self._trials.add(trial.order.engine)
        return trial

    def end_trial(self, engine: str, status: int | None, symptom: Symptom | None) -> None:
        self._trials.remove(engine)
        self._scheduler.end_trial(engine, status, symptom)

    async def answer(self, question: AdminRequest) -> AdminReply:
        return await self._ask(question)

    async def pulse(self, pulse: Pulse) -> int:
        """Returns how many bytes the worker may use without asking."""
        self.silence, self.in_inbox = 0, max(0, self.in_inbox - pulse.taken)
        self.connections, self.is_held_up = pulse.connections, pulse.is_held_up
        for number, progress in pulse.streams.items():
            if stream := self._streams.get(number):
                stream.output, stream.is_backed_up = progress
        return self._scheduler.budget.lend(self._lease, pulse.used, pulse.kept, pulse.wanted)

    def log(self, record: logging.LogRecord) -> None:
        """There is one log, and it is this process that keeps it from blocking."""
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
