"""Joins a worker's data path to the scheduler in another process.

`RemoteScheduling` is the worker's end, and `WorkerLink` the scheduler's. A request's two handles
are proxies that share one number. Two things are batched, since they would otherwise cost the
scheduler a message for each token or each body: the progress of streams, and the byte budget.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from itertools import count
from typing import NamedTuple, Protocol, cast

from ..clients.registry import ClientRegistry
from ..config.settings import RouterSettings
from ..messages import (
    AdminReply,
    AdminRequest,
    Arrival,
    ForwarderHandle,
    RequestEnd,
    RequestHandle,
    Room,
    Scheduling,
    TrialHandle,
    TrialOffer,
)
from ..scheduler.budget import Reservation
from ..scheduler.request import ActiveRequest
from ..scheduler.scheduler import Scheduler
from .channel import ROOT, Channel, Proxy

_LEASE_BLOCKS = 128  # in the whole budget


class Heartbeat(NamedTuple):
    """What a worker reports twice a second."""

    progress: dict[int, tuple[int, bool]]  # each request's `output` and `is_backed_up`
    connections: int
    taken: int  # connections from its inbox, since the last heartbeat
    is_held_up: bool
    lease: tuple[int, int, int]  # the bytes that it uses, keeps and wants, as for `Budget.lend`


class WorkerCalls(Protocol):
    """What the scheduler's process may ask of a worker as a whole."""

    async def start(self, settings: RouterSettings, clients: ClientRegistry, beat: float) -> None:
        """Returns once the worker serves. It is to send a heartbeat every `beat` seconds."""

    def set_clients(self, clients: ClientRegistry) -> None: ...

    async def finish_requests(self) -> None: ...

    async def wind_down(self) -> None: ...

    async def give_up(self) -> int: ...


class _RemoteForwarder(Proxy):
    """A request in a worker. Its progress is that of the worker's last heartbeat."""

    output = 0
    is_backed_up = False


class WorkerLink:
    """One worker, in the scheduler's process. It owns all that the worker's requests hold."""

    def __init__(
        self,
        channel: Channel,
        scheduler: Scheduler,
        answer_own: Callable[[AdminRequest], Awaitable[AdminReply]],
    ) -> None:
        self.worker = channel.proxy(WorkerCalls)
        self.silence = 0.0  # seconds since its last heartbeat
        self.connections = 0
        self.in_inbox = 0
        self.is_held_up = False
        self._channel = channel
        self._scheduler = scheduler
        self._answer_own = answer_own
        self._lease = Reservation(scheduler.budget, "(workers)")

    async def serve(self) -> None:
        """Returns when the worker ends, however it does, having given back all that it held."""
        try:
            await self._channel.serve(self)
        finally:
            for handle in reversed(self._channel.objects.values()):  # A list's parts come first.
                handle.close(RequestEnd(500))
            self._scheduler.budget.lend(self._lease, used=0, kept=0, wanted=0)

    def _forwarder(self, number: int) -> ForwarderHandle:
        return cast(ForwarderHandle, _RemoteForwarder(self._channel, ForwarderHandle, number))

    # The worker calls the rest.

    def open(self, number: int, arrival: Arrival) -> None:
        forwarder = self._forwarder(number)
        self._channel.objects[number] = ActiveRequest(self._scheduler, arrival, forwarder)

    def open_part(self, number: int, whole: int) -> None:
        objects = self._channel.objects
        objects[number] = objects[whole].open_part(self._forwarder(number))

    def open_trial(self, number: int, offer: TrialOffer) -> None:
        self._channel.objects[number] = self._scheduler.trials.open(offer)

    async def answer_own(self, request: AdminRequest) -> AdminReply:
        return await self._answer_own(request)

    async def on_heartbeat(self, heartbeat: Heartbeat) -> tuple[int, bool]:
        """Returns the bytes that the worker may use without asking, and `may_have_vllm`."""
        self.silence = 0
        self.connections = heartbeat.connections
        self.in_inbox = max(0, self.in_inbox - heartbeat.taken)
        self.is_held_up = heartbeat.is_held_up
        for number, progress in heartbeat.progress.items():
            if request := self._channel.objects.get(number):
                request.forwarder.output, request.forwarder.is_backed_up = progress
        lent = self._scheduler.budget.lend(self._lease, *heartbeat.lease)
        return lent, self._scheduler.sent_files.may_have_vllm

    def log(self, record: logging.LogRecord) -> None:
        """There is one log, and it is this process that keeps it from blocking."""
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


class Lease:
    """A worker's part of the byte budget. A body that fits in it costs no message.

    The scheduler lends only while the budget has plenty of room. The lease follows the most that
    the worker's bodies have lately needed, with a block to spare.
    """

    def __init__(self, budget: int) -> None:
        self.size = 0
        self.used = 0
        self._block = max(1, budget // _LEASE_BLOCKS)
        self._needed = 0
        self._most_needed = 0

    def count(self, change: int) -> None:
        self._needed += change
        self._most_needed = max(self._most_needed, self._needed)

    def renew(self) -> tuple[int, int, int]:
        """Returns the bytes that are used, kept and wanted. What it gives up goes at once."""
        wanted = (self._most_needed // self._block + 2) * self._block
        self.size = min(self.size, wanted)
        self._most_needed = self._needed
        return self.used, max(self.used, self.size), wanted


class _LeasedRoom(Room):
    """One body's bytes. Past the lease it asks the scheduler, and so waits its turn like any."""

    def __init__(self, lease: Lease, channel: Channel, number: int) -> None:
        self.expected = 0
        self._lease = lease
        self._channel = channel
        self._number = number
        self._leased = 0
        self._granted = 0

    @property
    def size(self) -> int:
        return self._leased + self._granted

    @property
    def is_in_demand(self) -> bool:
        return self._granted > 0

    async def grow_to(self, size: int) -> None:
        more = size - self.size
        if more <= 0:
            return
        if not self._granted and self._lease.used + more <= self._lease.size:
            self._resize(size, 0)
        else:
            wanted = size - self._leased, self.expected - self._leased
            self._resize(
                self._leased, await self._channel.ask(self._number, "room.reserve", *wanted)
            )

    def shrink_to(self, size: int) -> None:
        """What was granted goes back first, since others may be waiting for it."""
        granted = max(0, size - self._leased)
        if granted < self._granted:
            self._channel.tell(self._number, "room.shrink_to", granted)
        self._resize(min(size, self._leased), granted)

    def _resize(self, leased: int, granted: int) -> None:
        self._lease.count(leased + granted - self.size)
        self._lease.used += leased - self._leased
        self._leased = leased
        self._granted = granted


class _RemoteRequest(Proxy):
    """A request in the scheduler. The usual one waits for a reply only in `place`."""

    def __init__(
        self,
        channel: Channel,
        numbers: Iterator[int],
        lease: Lease,
        forwarder: ForwarderHandle,
        is_capped: bool,
    ) -> None:
        self.number = next(numbers)
        super().__init__(channel, RequestHandle, self.number)
        channel.objects[self.number] = forwarder
        self.room = _LeasedRoom(lease, channel, self.number)
        self._numbers = numbers
        self._lease = lease
        self._is_capped = is_capped

    def open_part(self, forwarder: ForwarderHandle) -> "_RemoteRequest":
        part = _RemoteRequest(self._channel, self._numbers, self._lease, forwarder, is_capped=False)
        self._channel.proxy(WorkerLink).open_part(part.number, self.number)
        return part

    def close(self, end: RequestEnd) -> None:
        self.room.shrink_to(0)
        del self._channel.objects[self._target]
        self._channel.tell(self._target, "close", end)
        if self._is_capped:
            # A client at its `max_concurrent` may send its next request as soon as it has this
            # reply, so the scheduler must hear first that the place is free.
            self._channel.flush()


class RemoteScheduling(Scheduling):
    """Opens handles on the scheduler of another process."""

    may_have_vllm = True  # The reply to each heartbeat sets it.

    def __init__(self, channel: Channel, lease: Lease) -> None:
        self._channel = channel
        self._link = channel.proxy(WorkerLink)
        self._lease = lease
        self._numbers = count()

    def progress(self) -> dict[int, tuple[int, bool]]:
        requests = (each for each in self._channel.objects.items() if each[0] != ROOT)
        return {number: (each.output, each.is_backed_up) for number, each in requests}

    async def open(self, arrival: Arrival, forwarder: ForwarderHandle) -> RequestHandle:
        await self._channel.keep_pace()
        is_capped = bool(arrival.client.max_concurrent)
        request = _RemoteRequest(self._channel, self._numbers, self._lease, forwarder, is_capped)
        self._link.open(request.number, arrival)
        return cast(RequestHandle, request)

    def open_trial(self, offer: TrialOffer) -> TrialHandle:
        number = next(self._numbers)
        self._link.open_trial(number, offer)
        return self._channel.proxy(TrialHandle, number)
