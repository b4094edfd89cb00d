"""Runs what is left of a job, and writes each result as it comes."""

import asyncio
import resource
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp

from limpet.router.http.headers import PRIORITY
from limpet.router.http.routes import INFERENCE_PATHS
from limpet.router.placement.priority import Priority

from .errors import BatchError
from .job import Job
from .results import Result, Results, State
from .sender import Sender
from .window import Window

_WHILE_GROWING, _OTHERWISE = 0.1, 0.5  # seconds between looks at the router's status
_OTHER_FILES = 64
_TELLING_FAILURES = 8
_PATIENCE = aiohttp.ClientTimeout(total=10)


@dataclass
class Tally:
    """What this run has done so far."""

    to_do: int
    succeeded: int = 0
    errors: Counter[str] = field(default_factory=Counter)  # by code
    messages: dict[str, str] = field(default_factory=dict)  # the first for each code
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    obstacle: str = ""  # why it waits, if it does

    @property
    def ended(self) -> int:
        return self.succeeded + self.errors.total()


async def run_job(
    job: Job,
    numbers: Sequence[int],
    results: Results,
    router: str,
    key: str | None,
    show: Callable[[Tally], None],
) -> Tally:
    """Sends these requests, in this order. Raises BatchError, or OSError for the output."""
    headers = {PRIORITY: Priority.LOW.value} | ({"Authorization": f"Bearer {key}"} if key else {})
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=30),  # a request may wait for hours, in a pause
        headers=headers,
    ) as http:
        await _check_routes(http, router, job)
        run = _Run(job, numbers, results, http, router)
        try:
            async with asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(run.watch(show))
                await run.send_all(tasks)
                watcher.cancel()
        except* (BatchError, OSError) as errors:
            raise errors.exceptions[0] from None
        return run.tally


async def _check_routes(http: aiohttp.ClientSession, router: str, job: Job) -> None:
    """A route that Limpet does not know is a slip, unless this router has it as an extra path."""
    for route in job.routes.keys() - INFERENCE_PATHS:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with http.post(router + route, json={}, timeout=_PATIENCE) as reply:
                if reply.status == 404 and b"unknown_path" in await reply.read():
                    where = f"{job.source.name}, line {job.routes[route]}"
                    raise BatchError(f"{where}: the router does not forward {route}")


class _Run:
    """Keeps a window of requests open."""

    def __init__(
        self,
        job: Job,
        numbers: Sequence[int],
        results: Results,
        http: aiohttp.ClientSession,
        router: str,
    ) -> None:
        self.tally = Tally(to_do=len(numbers))
        self._job, self._numbers, self._results = job, numbers, results
        self._http, self._router = http, router
        self._sender = Sender(http, router, job, self._on_quota)
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = max(1, files - _OTHER_FILES) if files > 0 else 2**20
        self._window = Window(1, most, time.monotonic())
        self._open: dict[int, asyncio.Task[None]] = {}
        self._has_room = asyncio.Event()
        # Until a request succeeds, failures that are all alike may be the whole job's fault, such
        # as a wrong model. They are kept out of the output, so that the next run sends them again.
        self._doubtful: list[tuple[int, Result]] | None = []

    async def send_all(self, tasks: asyncio.TaskGroup) -> None:
        numbers, sampled = self._numbers, set[int]()

        def start(number: int) -> None:
            providers = [self._open[n] for n in self._job.providers_of(number) if n in self._open]
            self._open[number] = tasks.create_task(self._send(number, after=providers))

        for place, number in enumerate(numbers):
            while len(self._open) >= self._window.size:
                self._has_room.clear()
                await self._has_room.wait()
            if self._doubtful and len(self._doubtful) >= _TELLING_FAILURES:
                await self._until_all_have_ended()  # since a refusal comes sooner than an answer
            if self._doubtful and len(self._doubtful) >= _TELLING_FAILURES:
                # The first lines may all have one bad image, so try some from across the job.
                rest = numbers[place:]
                sampled.update(rest[:: -max(1, len(rest) // _TELLING_FAILURES)])
                for each in sampled:
                    start(each)
                await self._until_all_have_ended()
                self._stop_if_all_failed(has_more=len(sampled) < len(rest))
            if number not in sampled:
                start(number)
        await self._until_all_have_ended()
        self._write_doubtful()

    async def watch(self, show: Callable[[Tally], None]) -> None:
        synced = time.monotonic()
        while True:
            has_grown = False
            self.tally.obstacle = self._sender.obstacle if self._sender.retrying else ""
            with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
                has_grown = await self._read_status()
            self._has_room.set()
            show(self.tally)
            if time.monotonic() - synced >= 1:
                await asyncio.to_thread(self._results.sync)
                synced = time.monotonic()
            await asyncio.sleep(_WHILE_GROWING if has_grown else _OTHERWISE)

    async def _read_status(self) -> bool:
        opened = len(self._open)
        async with self._http.get(f"{self._router}/status.json", timeout=_PATIENCE) as reply:
            status = await reply.json()
        if status["verdict"] not in ("serving", "degraded"):
            self.tally.obstacle = f"the router is {status['verdict']}"
        limits = [engine["limit"] for engine in status["engines"] if engine["limit"] != 0]
        waiting = sum(row["requests"] for row in status["waiting"] if row["priority"] == "low")
        waiting = min(opened, waiting + self._sender.retrying)
        return self._window.on_status(opened, waiting, len(limits), has_limits=None not in limits)

    async def _send(self, number: int, after: Sequence[asyncio.Task[None]]) -> None:
        try:
            if after:
                await asyncio.wait(after)
            began = time.monotonic()
            result, usage = await self._sender.send(number)
            self._window.on_answer(time.monotonic() - began, time.monotonic())
            self._record(number, result)
            if usage:
                self.tally.prompt_tokens += usage.prompt
                self.tally.cached_tokens += usage.cached
                self.tally.output_tokens += usage.output
        finally:
            del self._open[number]
            self._has_room.set()

    def _record(self, number: int, result: Result) -> None:
        tally = self.tally
        if result.error:
            tally.errors[result.error["code"]] += 1
            tally.messages.setdefault(result.error["code"], result.error["message"])
        else:
            tally.succeeded += 1
        if self._doubtful is not None and not tally.succeeded and len(tally.errors) == 1:
            self._doubtful.append((number, result))
        else:
            self._write_doubtful()
            self._results.write(number, result)

    def _stop_if_all_failed(self, *, has_more: bool) -> None:
        if self._doubtful and has_more:
            response = self._doubtful[0][1].response
            is_about_access = response and response["status_code"] in (401, 403, 404)
            # Or else all that is left of a job that ran well before is its bad lines.
            if is_about_access or State.SUCCEEDED not in self._results.states:
                [message] = self.tally.messages.values()
                count = len(self._doubtful)
                raise BatchError(
                    f"stopped, since the first {count} requests all failed: {message!r}"
                )
        self._write_doubtful()

    def _write_doubtful(self) -> None:
        doubtful, self._doubtful = self._doubtful, None
        for number, result in doubtful or ():
            self._results.write(number, result)

    def _on_quota(self) -> None:
        self._window.on_quota(accepted=len(self._open) - self._sender.retrying - 1)

    async def _until_all_have_ended(self) -> None:
        if self._open:
            await asyncio.wait(self._open.values())
