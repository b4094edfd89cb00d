"""The scheduler, as a worker's data path sees it."""

from itertools import count

from ..messages import (
    Arrival,
    Assignment,
    Contents,
    Fault,
    Offer,
    Outcome,
    Scheduling,
    Step,
    Stream,
    Trial,
)
from ..upstream.errors import Symptom
from .channel import Channel
from .lease import Lease, LeasedRoom
from .scheduler_end import SchedulerEnd


class RemoteScheduler(Scheduling[int]):
    """Sends each call over the channel. The usual request waits only for `place`."""

    def __init__(self, channel: Channel, lease: Lease) -> None:
        self.streams: dict[int, Stream] = {}
        self._channel, self._lease = channel, lease
        self._rooms: dict[int, LeasedRoom] = {}
        self._capped: set[int] = set()  # those whose clients have a `max_concurrent`
        self._numbers = count()

    async def arrived(self, arrival: Arrival) -> int:
        await self._channel.keep_pace()
        number = next(self._numbers)
        self._rooms[number] = LeasedRoom(self._lease, self._channel, number)
        if arrival.client.max_concurrent:
            self._capped.add(number)
        self._channel.tell(SchedulerEnd.arrived, number, arrival)
        return number

    async def admit(self, request: int, is_short_of_sockets: bool) -> None:
        await self._channel.ask(SchedulerEnd.admit, request, is_short_of_sockets)

    def room_for(self, request: int) -> LeasedRoom:
        return self._rooms[request]

    async def may_spool(self, request: int, model: str | None, size: int) -> bool:
        return await self._channel.ask(SchedulerEnd.may_spool, request, model, size)

    async def place(self, request: int, contents: Contents, stream: Stream) -> Assignment:
        self.streams[request] = stream
        return await self._channel.ask(SchedulerEnd.place, request, contents)

    async def retry(self, request: int, attempt: int, fault: Fault) -> Assignment | Step:
        return await self._channel.ask(SchedulerEnd.retry, request, attempt, fault)

    def answered(self, request: int, attempt: int, status: int, response_id: str | None) -> None:
        self._channel.tell(SchedulerEnd.answered, request, attempt, status, response_id)

    def finished(self, request: int, outcome: Outcome) -> None:
        self._rooms.pop(request).shrink_to(0)
        stream = self.streams.pop(request, None)
        progress = (stream.output, stream.is_backed_up) if stream else (0, False)
        self._channel.tell(SchedulerEnd.finished, request, outcome, progress)
        if request in self._capped:
            # Ahead of the reply, or the client's next request could find its place still taken.
            self._capped.remove(request)
            self._channel.flush()

    async def begin_trial(self, offer: Offer) -> Trial | None:
        return await self._channel.ask(SchedulerEnd.begin_trial, offer)

    def end_trial(self, engine: str, status: int | None, symptom: Symptom | None) -> None:
        self._channel.tell(SchedulerEnd.end_trial, engine, status, symptom)
