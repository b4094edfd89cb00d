"""Runs what is left of a job, and writes each result as it comes."""

import asyncio
import resource
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches

import aiohttp

from limpet.router.http.headers import PRIORITY, Priority
from limpet.router.http.routes import INFERENCE_PATHS, route_for
from limpet.router.telemetry.status_schema import decode_status

from .errors import BatchError
from .job import Job
from .lanes import Lane, Lanes
from .order import ALONE
from .results import SUCCESSES, Result, Results
from .sender import Sender
from .verdict import JSON_CUT_OFF
from .window import Window

_WHILE_GROWING, _OTHERWISE = 0.1, 0.5  # seconds between looks at the router's status
_OTHER_FILES = 64
_TELLING_FAILURES = 8
_TIMEOUT = aiohttp.ClientTimeout(total=10)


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
    suspects: int = 0  # lines that wait to be sent alone
    obstacle: str = ""  # why it waits, if it does

    @property
    def ended(self) -> int:
        return self.succeeded + self.errors.total()


async def run_job(
    job: Job,
    numbers: Sequence[int],
    results: Results,
    router: str,
    credentials: Mapping[str, str],
    show: Callable[[Tally], None],
    *,
    checks_tls: bool = True,
) -> Tally:
    """Sends these requests, in this order. Raises BatchError, or OSError for the output."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=checks_tls),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=30),  # a request may wait for hours, in a pause
        headers={PRIORITY: Priority.LOW.value, **credentials},
    ) as http:
        await _check_routes(http, router, job)
        run = _Run(job, numbers, results, http, router)
        await run.read_status()
        _check_llama_routes(job, run.engine_kinds)
        try:
            async with asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(run.watch(show))
                await run.send_all(tasks)
                watcher.cancel()
        except* (BatchError, OSError) as errors:
            raise errors.exceptions[0] from None
        finally:
            job.files.close()
        return run.tally


async def _check_routes(http: aiohttp.ClientSession, router: str, job: Job) -> None:
    """A route that Limpet does not know is a slip, unless this router has it as an extra path."""
    for route in job.routes:
        if route_for(route) in INFERENCE_PATHS:
            continue
        with suppress(aiohttp.ClientError, TimeoutError):
            async with http.post(router + route, json={}, timeout=_TIMEOUT) as reply:
                if reply.status == 404 and b"unknown_path" in await reply.read():
                    where = f"{job.source.name}, line {job.routes[route]}"
                    [nearest] = get_close_matches(route, INFERENCE_PATHS, n=1, cutoff=0)
                    remedy = f"Write one that it does, such as {nearest}"
                    raise BatchError(f"{where}: the router does not forward {route}. {remedy}")


def _check_llama_routes(job: Job, engine_kinds: set[str | None]) -> None:
    """Azure means OpenAI's routes by these. But llama.cpp has its own there, with other replies."""
    if engine_kinds and engine_kinds.isdisjoint({"llama.cpp", None}):
        for route in job.routes.keys() & {"/completions", "/embeddings"}:
            where = f"{job.source.name}, line {job.routes[route]}"
            raise BatchError(f"{where}: only llama.cpp serves {route}. Write /v1{route}")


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
        self.engine_kinds: set[str | None] = set()
        self._job, self._numbers, self._results = job, numbers, results
        self._http, self._router = http, router
        self._sender = Sender(http, router, job, self._on_quota)
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = max(1, files - _OTHER_FILES) if files > 0 else 2**20
        self._window = Window(most, time.monotonic())
        self._lanes = Lanes(numbers, job.order.groups)
        self._is_unsent = bytearray(len(job))
        for number in numbers:
            self._is_unsent[number] = True
        self._open: dict[int, asyncio.Task[None]] = {}
        self._has_room = asyncio.Event()
        # Until a request succeeds, failures that are all alike may be the whole job's fault, such
        # as a wrong model. They are kept out of the output, so that the next run sends them again.
        self._doubtful: list[tuple[int, Result]] | None = []
        # A line that crashes its engine fails its neighbours too. So all of them are set aside
        # until nothing else is open, and only a line that then fails alone gets an error.
        self._suspects: deque[int] = deque()

    async def send_all(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            while len(self._open) >= self._window.size:
                self._has_room.clear()
                await self._has_room.wait()
            if self._looks_doomed():
                await self._try_a_sample(tasks)
            if (taken := self._lanes.take()) is None:
                break
            self._start(tasks, *taken)
        await self._until_all_have_ended()
        while self._suspects:
            await self._send_a_suspect(tasks)
        self._write_doubtful()

    def _start(self, tasks: asyncio.TaskGroup, number: int, lane: Lane) -> None:
        """Starts first whichever requests bring the payloads that it lacks, and it awaits them."""
        wanted, found = [number], []
        while wanted:
            if self._is_unsent[each := wanted.pop()]:
                self._is_unsent[each] = False
                found.append(each)
                wanted += self._job.providers_of(each)
        for each in reversed(found):
            providers = [self._open[n] for n in self._job.providers_of(each) if n in self._open]
            self._open[each] = tasks.create_task(self._send(each, lane, after=providers))
            lane.opened += 1

    async def _send_a_suspect(self, tasks: asyncio.TaskGroup) -> None:
        """Sends the next one and waits for its result. No other request may be open."""
        number = self._suspects.popleft()
        lane = Lane("", 1, opened=1)
        self._open[number] = tasks.create_task(self._send(number, lane, is_alone=True))
        await self._until_all_have_ended()
        self.tally.suspects -= 1

    def _looks_doomed(self) -> bool:
        if self._doubtful is None:
            return False
        return len(self._doubtful) + len(self._suspects) >= _TELLING_FAILURES

    async def _try_a_sample(self, tasks: asyncio.TaskGroup) -> None:
        """The first lines may all have one bad image, so it takes others to tell."""
        await self._until_all_have_ended()  # since a refusal comes sooner than an answer
        rest = array("I", filter(self._is_unsent.__getitem__, self._numbers))
        if self._looks_doomed():
            for number in rest[:: -max(1, len(rest) // _TELLING_FAILURES)]:
                self._start(tasks, number, Lane("", 1))
            await self._until_all_have_ended()
        # The suspects of the sample go first, since they are the least like each other.
        self._suspects.reverse()
        for _ in range(min(len(self._suspects), _TELLING_FAILURES)):
            if self._doubtful is not None:
                await self._send_a_suspect(tasks)
        if self._doubtful and any(self._is_unsent):
            response = self._doubtful[0][1].response
            is_about_access = response and response["status_code"] in (401, 403, 404)
            # Or else all that is left of a job that ran well before is its bad lines.
            if is_about_access or not any(each in self._results.states for each in SUCCESSES):
                count, [message] = len(self._doubtful), self.tally.messages.values()
                raise BatchError(f"stopped, as the first {count} requests all failed: {message!r}")
        self._write_doubtful()

    async def watch(self, show: Callable[[Tally], None]) -> None:
        synced, has_grown = time.monotonic(), True
        while True:
            await asyncio.sleep(_WHILE_GROWING if has_grown else _OTHERWISE)
            has_grown = await self.read_status()
            self._has_room.set()
            show(self.tally)
            if time.monotonic() - synced >= 1:
                await asyncio.to_thread(self._results.sync)
                synced = time.monotonic()

    async def read_status(self) -> bool:
        """Returns whether the window grew."""
        self.tally.obstacle = self._sender.obstacle if self._sender.retrying else ""
        opened = len(self._open)
        try:
            async with self._http.get(f"{self._router}/status.json", timeout=_TIMEOUT) as reply:
                reply.raise_for_status()
                status = decode_status(await reply.read())
        except (aiohttp.ClientError, TimeoutError):
            return False
        except ValueError as error:  # The router has been replaced since the job began.
            self.tally.obstacle = f"the server {error}"
            return False
        if status.verdict not in ("serving", "degraded"):
            self.tally.obstacle = f"the router is {status.verdict}"
        self.engine_kinds = {engine.kind for engine in status.engines}
        serving = [engine for engine in status.engines if engine.limit != 0]
        models = {status.aliases.get(model or "", model) for model in self._job.models}
        ours = [each for each in serving if not models.isdisjoint(each.models)] or serving
        self._lanes.set_engines({each.name: each.weight for each in ours}, status.cache_salt)
        waiting = sum(row.requests for row in status.waiting if row.priority == Priority.LOW)
        waiting = min(opened, waiting + self._sender.retrying)
        has_limits = all(engine.limit for engine in ours)
        return self._window.on_status(opened, waiting, len(ours), has_limits=has_limits)

    async def _send(
        self,
        number: int,
        lane: Lane,
        after: Sequence[asyncio.Task[None]] = (),
        *,
        is_alone: bool = False,
    ) -> None:
        try:
            if after:
                await asyncio.wait(after)
            began = time.monotonic()
            session = None if self._job.order.groups[number] == ALONE else lane.session
            result, usage, is_suspect = await self._sender.send(number, session, is_alone=is_alone)
            if is_suspect:
                self._suspects.append(number)
                self.tally.suspects += 1
                return
            self._window.on_answer(time.monotonic() - began, time.monotonic())
            self._record(number, result)
            if usage:
                self.tally.prompt_tokens += usage.prompt
                self.tally.cached_tokens += usage.cached
                self.tally.output_tokens += usage.output
        finally:
            del self._open[number]
            lane.opened -= 1
            self._has_room.set()

    def _record(self, number: int, result: Result) -> None:
        tally = self.tally
        if result.error:
            tally.errors[result.error["code"]] += 1
            tally.messages.setdefault(result.error["code"], result.error["message"])
        else:
            tally.succeeded += 1
        # JSON that was cut off shows as well as a success does that the model answers.
        has_answer = tally.succeeded or JSON_CUT_OFF in tally.errors
        if self._doubtful is not None and not has_answer and len(tally.errors) == 1:
            self._doubtful.append((number, result))
        else:
            self._write_doubtful()
            self._results.write(number, result)

    def _write_doubtful(self) -> None:
        doubtful, self._doubtful = self._doubtful, None
        for number, result in doubtful or ():
            self._results.write(number, result)

    def _on_quota(self) -> None:
        self._window.on_quota(accepted=len(self._open) - self._sender.retrying - 1)

    async def _until_all_have_ended(self) -> None:
        if self._open:
            await asyncio.wait(self._open.values())
