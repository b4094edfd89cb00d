"""Runs each unfinished batch in a process of its own, and decides whose turn it is.

The processes that run share the fleet through the router's queue, as their clients. So this only
bounds how many there are. A job can be stopped at any moment, since it resumes from its results.
"""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from ..clients.registry import ClientRegistry
from ..http.routes import route_for
from .records import Batch, Finished, Instructions, Problem, Progress, Report, Stalled, now
from .store import BatchStore

log = logging.getLogger(__name__)

MOST_RUNNING = 8
MOST_RUNNING_FOR_ONE_CLIENT = 4
_PROGRAM = "limpet.tools.batch.served"
_LONGEST_REPORT = 2**20
_MOST_CRASHES = 5  # in a row, with no new result between them
# These are in the router's unit of time, which is a second outside tests and benchmarks.
_TURN = 600  # how long a job runs before it gives way to a client that has none running
_LONGEST_PAUSE = 60
_SAVE_EVERY = 10
_TIDY_EVERY = 60


@dataclass(eq=False)
class _Job:
    """The runner's own notes on one unfinished batch. They are safe to lose."""

    batch: Batch
    process: asyncio.Task[Finished | Stalled | None] | None = None  # It gives None on a crash.
    sends: bool = True  # whether that process was told to send requests
    since: float = field(default_factory=time.monotonic)  # when it began to run, or to wait
    not_before: float = 0
    setbacks: int = 0
    crashes: int = 0


class Runner:
    """One task, `run`, starts and stops every job, and ends every batch."""

    def __init__(
        self,
        store: BatchStore,
        clients: ClientRegistry,
        router: str,
        is_ready: Callable[[], bool],
        unit: float,
    ) -> None:
        self._store = store
        self._clients = clients
        self._router = router
        self._is_ready = is_ready
        self._unit = unit
        self._jobs: dict[str, _Job] = {}
        self._woken = asyncio.Event()
        self._is_stopping = False
        self._next_tidy = 0.0

    def wake(self) -> None:
        """Has it look at once, since a batch was made or cancelled, or the clients changed."""
        self._woken.set()

    def stop(self) -> None:
        """Makes `run` return. The batches go on when a router next owns the folder."""
        self._is_stopping = True
        self.wake()

    async def run(self) -> None:
        store = self._store
        try:
            while not self._is_stopping:
                self._woken.clear()
                # The first upload makes the folder, so a router that has none leaves nothing.
                is_there = store.is_open or await asyncio.to_thread(os.path.exists, store.path)
                if is_there and await store.open():
                    await self._look()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._unit):
                        await self._woken.wait()
        finally:
            if processes := [job.process for job in self._jobs.values() if job.process]:
                for process in processes:
                    _interrupt(process)
                await asyncio.wait(processes)

    async def _look(self) -> None:
        for job in list(self._jobs.values()):
            if job.process and job.process.done():
                await self._settle(job, job.process)
        if time.monotonic() >= self._next_tidy:
            self._next_tidy = time.monotonic() + _TIDY_EVERY * self._unit
            with suppress(OSError):  # The next time will do.
                await self._store.tidy()

        batches = self._store.unfinished.values()
        self._jobs = {batch.id: self._jobs.get(batch.id) or _Job(batch) for batch in batches}
        waiting = []
        for job in self._jobs.values():
            must_end = self._early_ending(job) is not None
            if job.process:
                if must_end and job.sends:
                    _interrupt(job.process)
            elif must_end and job.sends:  # It need not wait out a pause that its sending earned.
                self._start(job, sends=False)
            elif time.monotonic() >= job.not_before:
                self._start(job, sends=False) if must_end else waiting.append(job)
        self._give_turns(waiting)

    def _give_turns(self, waiting: list[_Job]) -> None:
        """The client with the fewest jobs running goes first, and may take another's place."""
        is_ready = self._is_ready()
        for job in waiting:
            if not job.setbacks:
                cause = "other batches are running" if is_ready else "no engine can serve"
                job.batch.obstacle = cause
        running = [job for job in self._jobs.values() if job.process and job.sends]
        counts = Counter(job.batch.client for job in running)
        while waiting and is_ready:
            first = min(waiting, key=lambda job: (counts[job.batch.client], job.since))
            if (count := counts[first.batch.client]) >= MOST_RUNNING_FOR_ONE_CLIENT:
                return
            if len(running) >= MOST_RUNNING:
                last = max(running, key=lambda job: (counts[job.batch.client], -job.since))
                lead = counts[last.batch.client] - count
                has_had_its_turn = time.monotonic() - last.since >= _TURN * self._unit
                if last.process and (lead > 1 or (lead == 1 and has_had_its_turn)):
                    _interrupt(last.process)
                return
            self._start(first, sends=True)
            waiting.remove(first)
            running.append(first)
            counts[first.batch.client] += 1

    def _early_ending(self, job: _Job) -> dict[str, Any] | None:
        """If the batch must send no more, returns the changes to its record that will say why."""
        batch = job.batch
        if batch.cancelling_at:
            return {"cancelled_at": now()}
        if not self._clients.has_client(batch.client):
            return _failure(Problem("client_removed", "Its client was removed from the router."))
        if job.crashes >= _MOST_CRASHES:
            message = "Its process kept dying, perhaps for lack of memory. Try a smaller file."
            return _failure(Problem("job_crashed", message))
        if now() >= batch.expires_at:
            return {"expired_at": now()}
        return None

    def _start(self, job: _Job, *, sends: bool) -> None:
        job.sends = sends
        job.since = time.monotonic()
        job.batch.obstacle = ""
        job.process = asyncio.create_task(self._run_process(job))
        job.process.add_done_callback(lambda _: self.wake())

    async def _settle(self, job: _Job, process: asyncio.Task[Finished | Stalled | None]) -> None:
        """Ends the batch if its process has finished, or else has it wait for another."""
        job.process = None
        job.since = time.monotonic()
        if process.cancelled():
            return
        try:
            match process.result():
                case Finished() as finished:
                    await self._finish(job, finished)
                case Stalled(cause):
                    self._set_back(job, cause)
                case None:
                    job.crashes += 1
                    self._set_back(job, "its process died")
        except OSError as error:
            self._set_back(job, error.strerror or "the disk failed")

    async def _finish(self, job: _Job, finished: Finished) -> None:
        batch = job.batch
        if finished.problems:
            ending = _failure(*finished.problems)
        elif early := self._early_ending(job):
            ending = early
        elif job.sends:
            ending = {"completed_at": now()}
        else:  # Its client has been put back in the meantime, so it goes on.
            return
        counts = replace(batch.request_counts, completed=finished.completed, failed=finished.failed)
        await self._store.finish(
            batch, request_counts=counts, usage=finished.usage, obstacle="", **ending
        )
        self._next_tidy = 0
        log.info("%s of %s is %s", batch.id, batch.client, batch.status)

    def _set_back(self, job: _Job, cause: str) -> None:
        if not job.setbacks:
            log.warning("%s has stopped, and will be tried again: %s", job.batch.id, cause)
        job.batch.obstacle = cause
        job.not_before = time.monotonic() + min(2**job.setbacks, _LONGEST_PAUSE) * self._unit
        job.setbacks += 1

    async def _run_process(self, job: _Job) -> Finished | Stalled | None:
        batch = job.batch
        folder = self._store.folder
        paths = folder.paths_of(batch)
        if not (job.sends or await asyncio.to_thread(os.path.exists, paths.results)):
            return Finished()
        credential = self._clients.job_credential(batch.client, route_for(batch.endpoint))
        instructions = Instructions(paths, batch.endpoint, self._router, credential, job.sends)
        async with AsyncExitStack() as stack:
            our_end, its_end = map(stack.enter_context, socket.socketpair())
            with its_end:
                process = _spawn(its_end, folder.lock.fileno())
            stack.push_async_callback(asyncio.to_thread, process.wait)
            stack.callback(process.kill)
            reader, writer = await asyncio.open_unix_connection(sock=our_end, limit=_LONGEST_REPORT)
            stack.callback(writer.transport.abort)
            writer.write(msgspec.json.encode(instructions) + b"\n")
            next_save = 0.0
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    report: Report = msgspec.json.decode(await reader.readuntil(), type=Report)
                    if not isinstance(report, Progress):
                        return report
                    _note(job, report)
                    if time.monotonic() >= next_save:
                        next_save = time.monotonic() + _SAVE_EVERY * self._unit
                        await asyncio.shield(self._save_progress(batch))
        return None

    async def _save_progress(self, batch: Batch) -> None:
        """This only keeps the counts from reading 0 just after a restart, so it may fail."""
        with suppress(OSError):
            await self._store.save(batch)


def _note(job: _Job, progress: Progress) -> None:
    batch = job.batch
    if progress.counts != batch.request_counts:
        job.setbacks = 0
        job.crashes = 0
    batch.request_counts = progress.counts
    batch.model = progress.model
    batch.obstacle = progress.obstacle
    batch.in_progress_at = batch.in_progress_at or now()
    if progress.is_finalizing:
        batch.finalizing_at = batch.finalizing_at or now()


def _failure(*problems: Problem) -> dict[str, Any]:
    return {"failed_at": now(), "errors": list(problems)}


def _interrupt(process: asyncio.Task[Any]) -> None:
    """A second cancellation would cut short its wait for the process to be gone."""
    if not process.cancelling():
        process.cancel()


def _spawn(connection: socket.socket, lock: int) -> subprocess.Popen[bytes]:
    """The job has its own process group, so that Ctrl-C reaches only the router."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", _PROGRAM],
        stdin=connection.fileno(),
        stdout=connection.fileno(),
        pass_fds=[lock],
        process_group=0,
    )
