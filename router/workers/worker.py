"""A worker's process. It runs a data path for as long as the scheduler's process lives."""

import asyncio
import logging
import os
import signal
import socket
import sys
from functools import partial
from logging.handlers import QueueHandler
from typing import Any

import uvloop

from ..clients.registry import ClientRegistry
from ..config.settings import MIB, RouterSettings, engine_tls_context
from ..datapath.handler import DataPath
from ..fleet.supervisor import supervise
from ..upstream.pool import ConnectionPool
from .channel import Channel
from .process import release_free_memory, tune_process
from .remote import Heartbeat, Lease, RemoteScheduling, WorkerCalls, WorkerLink

_MOST_KEPT = 64 * MIB


class _Inbox(socket.socket):
    """Takes the place of a listening socket: the scheduler's process sends clients through it."""

    taken = 0

    def accept(self) -> tuple[socket.socket, Any]:
        note, descriptors, _, _ = socket.recv_fds(self, 1, 1)
        if not note:  # The other end has closed, and this process is about to end.
            raise BlockingIOError
        self.taken += 1
        if not descriptors:
            raise ConnectionAbortedError("no file was free for it")
        return socket.socket(fileno=descriptors[0]), None


class _Worker(WorkerCalls):
    """Takes the scheduler's calls, and reports to it."""

    def __init__(self, channel: Channel, inbox: _Inbox) -> None:
        self._channel = channel
        self._link = channel.proxy(WorkerLink)
        self._inbox = inbox
        self._loop = asyncio.get_running_loop()

    async def start(self, settings: RouterSettings, clients: ClientRegistry, beat: float) -> None:
        lease = Lease(int(settings.max_buffered_mb * MIB))
        scheduler = RemoteScheduling(self._channel, lease)
        self._path = DataPath(
            settings,
            [self._inbox],
            lambda: 0,  # A worker keeps no socket for health checks or scrapes.
            scheduler=scheduler,
            answer_own=self._link.answer_own,
            clients=clients,
            connections=ConnectionPool(engine_tls_context(settings)),
        )
        await self._path.__aenter__()
        self._beating = supervise("heartbeat", partial(self._keep_beating, scheduler, lease, beat))

    def set_clients(self, clients: ClientRegistry) -> None:
        self._path.set_clients(clients)

    async def finish_requests(self) -> None:
        await self._path.finish_requests()

    async def wind_down(self) -> None:
        await self._path.wind_down()

    async def give_up(self) -> int:
        return await self._path.give_up()

    def put_nowait(self, record: logging.LogRecord) -> None:
        """Makes this a queue for the log's handler, which any thread may call."""
        self._loop.call_soon_threadsafe(self._link.log, record)

    async def _keep_beating(self, scheduler: RemoteScheduling, lease: Lease, beat: float) -> None:
        most_wanted = 0
        while True:
            path = self._path
            *_, wanted = renewal = lease.renew()
            heartbeat = Heartbeat(
                scheduler.progress(), path.connections, self._inbox.taken, path.is_held_up, renewal
            )
            self._inbox.taken = 0
            lease.size, scheduler.may_have_vllm = await self._link.on_heartbeat(heartbeat)
            # malloc keeps freed pages. After a flood they must go back to the system, or floods on
            # one worker after another would leave each with a whole budget's worth.
            most_wanted = max(most_wanted, wanted)
            if most_wanted - wanted > _MOST_KEPT:
                release_free_memory()
                most_wanted = wanted
            await asyncio.sleep(beat)


async def _work(calls: socket.socket, inbox: _Inbox) -> None:
    channel = await Channel.over(calls)
    worker = _Worker(channel, inbox)
    logging.getLogger().addHandler(QueueHandler(worker))  # type: ignore[arg-type]
    await channel.serve(worker)
    os._exit(0)  # With no scheduler, nothing here can be finished.


if __name__ == "__main__":
    # systemd signals every process of a service, but it is the scheduler's that leads a drain.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    tune_process()
    uvloop.run(_work(socket.socket(fileno=int(sys.argv[1])), _Inbox(fileno=int(sys.argv[2]))))
