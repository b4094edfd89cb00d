"""Starts the workers, deals connections among them, and replaces one that dies or hangs."""

import asyncio
import logging
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

from ..clients.registry import ClientRegistry
from ..config.errors import SettingsError
from ..config.settings import RouterSettings
from ..datapath.acceptor import Acceptor
from ..fleet.supervisor import supervise
from ..http.errors import Refusal
from ..messages import AdminReply, AdminRequest
from ..scheduler.scheduler import Scheduler
from .channel import Channel
from .remote import WorkerCalls, WorkerLink

log = logging.getLogger(__name__)

T = TypeVar("T")

_LATE_AFTER = 3  # missed heartbeats, after which engines are not blamed for its requests
_SHUNNED_AFTER = 2  # seconds with no heartbeat, after which it gets new connections last
_HUNG_AFTER = 10  # seconds with no heartbeat, after which it is replaced
_STARTS_WITHIN = 60
_LOOK_EVERY = 0.02


class _Inbox:
    """Carries connections to a worker. Those still in it when that dies go to its successor."""

    def __init__(self, our_end: socket.socket, its_end: socket.socket) -> None:
        self.our_end = our_end
        self.its_end = its_end
        our_end.setblocking(False)
        its_end.setblocking(False)


@dataclass(eq=False)
class _Worker:
    """A process that is serving."""

    pid: int
    link: WorkerLink
    serving: asyncio.Task[None]
    inbox: _Inbox

    @property
    def load(self) -> tuple[bool, int]:
        return self.link.silence > _SHUNNED_AFTER, self.link.connections + self.link.in_inbox

    def take(self, client: socket.socket) -> bool:
        try:
            socket.send_fds(self.inbox.our_end, [b"."], [client.fileno()])
        except OSError:  # its inbox is full
            return False
        self.link.in_inbox += 1
        return True


class Workers:
    """Takes the place of a single data path. This process listens, and deals out the clients."""

    def __init__(
        self,
        settings: RouterSettings,
        sockets: list[socket.socket],
        count_engines: Callable[[], int],
        *,
        scheduler: Scheduler,
        answer_own: Callable[[AdminRequest], Awaitable[AdminReply]],
        clients: ClientRegistry,
    ) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self._answer_own = answer_own
        self._clients = clients
        self._beat = scheduler.outliers.unit / 2
        self._acceptor = Acceptor(sockets, self._hand_over, count_engines)
        self._workers: dict[str, _Worker] = {}  # the last to be given a connection comes last
        self._keepers: list[asyncio.Task[None]] = []
        self._inboxes = ExitStack()
        self._dealing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.push_async_exit(self)
            starts = []
            for number in range(self._settings.workers or 1):
                starts.append(start := asyncio.get_running_loop().create_future())
                name = f"worker-{number}"
                inbox = _Inbox(*map(self._inboxes.enter_context, socket.socketpair()))
                keep_running = partial(self._keep_running, name, inbox, start)
                self._keepers.append(supervise(name, keep_running))
            if cause := next(filter(None, await asyncio.gather(*starts)), None):
                raise SettingsError(f"--workers: a worker cannot start: {cause}")
            self._acceptor.resume()
            stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._acceptor.close()
        await asyncio.sleep(0)  # so that each socket just accepted has a task that will close it
        for task in (tasks := [*self._acceptor.clients, *self._keepers]):
            task.cancel()
        with self._inboxes:
            await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def is_held_up(self) -> bool:
        """Whether requests wait in some worker, which is short of sockets or late."""
        links = (worker.link for worker in self._workers.values())
        return any(each.is_held_up or each.silence >= _LATE_AFTER * self._beat for each in links)

    def processes(self) -> dict[str, int]:
        return {name: worker.pid for name, worker in sorted(self._workers.items())}

    def set_clients(self, clients: ClientRegistry) -> None:
        self._clients = clients
        for worker in self._workers.values():
            worker.link.worker.set_clients(clients)

    async def finish_requests(self) -> None:
        await self._ask_all(lambda worker: worker.finish_requests())

    async def wind_down(self) -> None:
        while not self._acceptor.close_if_none_wait() or self._acceptor.clients:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_EVERY)
        await self._ask_all(lambda worker: worker.wind_down())

    async def give_up(self) -> int:
        self._acceptor.close()
        return sum(await self._ask_all(lambda worker: worker.give_up()))

    async def _ask_all(self, call: Callable[[WorkerCalls], Awaitable[T]]) -> list[T]:
        calls = [call(worker.link.worker) for worker in self._workers.values()]
        answers = await asyncio.gather(*calls, return_exceptions=True)  # one may die meanwhile
        return [each for each in answers if not isinstance(each, BaseException)]

    async def _hand_over(self, client: socket.socket) -> None:
        """Gives a connection to the worker that has the fewest.

        A gateway keeps only a few connections, and the kernel would deal those out unevenly.
        """
        with client:
            async with self._dealing:
                while True:
                    for name in sorted(self._workers, key=lambda name: self._workers[name].load):
                        if self._workers[name].take(client):
                            self._workers[name] = self._workers.pop(name)
                            return
                    await asyncio.sleep(_LOOK_EVERY)

    async def _keep_running(
        self, name: str, inbox: _Inbox, first_start: asyncio.Future[str | None]
    ) -> None:
        while True:
            try:
                async with self._started(inbox) as worker:
                    self._workers[name] = worker
                    # They may have been reloaded while it started.
                    worker.link.worker.set_clients(self._clients)
                    if not first_start.done():
                        first_start.set_result(None)
                    try:
                        fate = await self._until_lost(worker)
                    finally:
                        del self._workers[name]
                log.error("%s has %s, and its connections are lost. Starting another", name, fate)
            except (OSError, Refusal) as error:
                if first_start.done():
                    raise
                return first_start.set_result(str(error) or "it ended, or took too long")

    async def _until_lost(self, worker: _Worker) -> str:
        """Counts missed beats and reads no clock, so that a stall of this process blames nobody."""
        while worker.link.silence < _HUNG_AFTER:
            await asyncio.wait([worker.serving], timeout=self._beat)
            if worker.serving.done():
                return "died"
            worker.link.silence += self._beat
        return "hung"

    @asynccontextmanager
    async def _started(self, inbox: _Inbox) -> AsyncIterator[_Worker]:
        async with AsyncExitStack() as stack:
            calls, its_calls = map(stack.enter_context, socket.socketpair())
            with its_calls:
                process = _spawn([its_calls.fileno(), inbox.its_end.fileno()])
            stack.push_async_callback(asyncio.to_thread, process.wait)
            stack.callback(process.kill)
            link = WorkerLink(await Channel.over(calls), self._scheduler, self._answer_own)
            serving = asyncio.create_task(link.serve())
            stack.push_async_callback(_cancel, serving)
            async with asyncio.timeout(_STARTS_WITHIN):
                await link.worker.start(self._settings, self._clients, self._beat)
            yield _Worker(process.pid, link, serving, inbox)


def _spawn(descriptors: list[int]) -> subprocess.Popen[bytes]:
    """Starts a worker in its own process group, so that Ctrl-C reaches only the scheduler."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.worker", *map(str, descriptors)],
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        process_group=0,
    )


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
