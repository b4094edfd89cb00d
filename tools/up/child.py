"""Runs one engine's process, shows its output, and restarts it when it exits."""

import asyncio
import logging
import os
import signal
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from limpet.router.config.address import EngineAddress
from limpet.router.fleet.supervisor import supervise
from limpet.tools.errors import CommandError

from . import launcher
from .devices import Share
from .ports import LOOPBACK, Reservation, is_refused
from .root_cause import root_cause, without_colours

log = logging.getLogger(__name__)

_FIRST_BACKOFF = 1.0
_MAX_BACKOFF = 30.0
_STABLE_AFTER = 60.0  # seconds of uptime after which the back-off starts afresh
_STOP_GRACE = 20.0  # The router has drained by then, so an engine only has to free its device.
_PORT_CHECK_INTERVAL = 1.0
_LINES_KEPT = 2000  # This is several times what the tracebacks of one failure take.


class Exited(CommandError):
    """An engine's process has ended, and will not be started again."""

    def __init__(self, name: str, ending: str, cause: str) -> None:
        super().__init__(f"{name} {ending} while starting: {cause}")
        self.after_start = f"{name} {ending} soon after it started: {cause}"


@dataclass
class Child:
    """An engine's process. It is restarted when it exits, and never outlives this one."""

    name: str
    port: int
    command: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)  # it may hold keys
    share: Share
    reservation: Reservation | None = None  # holds `port` between runs
    key: str | None = field(default=None, repr=False)  # the API key that the router must send

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def address(self) -> EngineAddress:
        fields = {"url": self.url, "name": self.name, "api_key": self.key}
        return EngineAddress.model_validate(fields)

    async def keep_running(self, has_started: Callable[[], bool], time_unit: float = 1) -> None:
        """Runs the process, and restarts it with back-off, until this call is cancelled.

        If the process exits while `has_started` returns False, this raises Exited instead.
        """
        backoff = _FIRST_BACKOFF
        while True:
            began = time.monotonic()
            printed: deque[str] = deque(maxlen=_LINES_KEPT)
            try:
                ending = _describe(await self._run_once(printed, time_unit))
                cause = root_cause(printed)
            except OSError as error:  # such as no memory for a fork
                ending = f"failed ({error.strerror})"
                cause = f"cannot run {self.command[0]}"
            if not has_started():
                raise Exited(self.name, ending, cause)
            if time.monotonic() - began > _STABLE_AFTER:
                backoff = _FIRST_BACKOFF
            log.warning("%s %s; restarting it in %g s", self.name, ending, backoff)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF)

    async def _run_once(self, printed: deque[str], time_unit: float) -> int:
        async with _pipe() as (reader, write_end):
            output = supervise(f"output of {self.name}", partial(self._echo, reader, printed))
            try:
                with self.reservation.lent() if self.reservation else nullcontext():
                    with write_end:
                        process = await self._start(write_end)
                    watch = partial(self._kill_if_lingering, process, time_unit)
                    watching = supervise(f"port of {self.name}", watch)
                    try:
                        return await process.wait()
                    finally:
                        watching.cancel()
                        await _stop(process)
            finally:
                await asyncio.wait([output], timeout=1)
                output.cancel()

    async def _start(self, output: BinaryIO) -> asyncio.subprocess.Process:
        cores = " ".join(map(str, self.share.cores))
        process = await asyncio.create_subprocess_exec(
            # The flags keep the engine's PYTHONPATH and packages from acting on the launcher.
            *(sys.executable, "-I", "-S", launcher.__file__, str(os.getpid()), cores),
            *self.command,
            env={**self.environment, **self.share.environment()},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=self.reservation.descriptors if self.reservation else (),
            start_new_session=True,  # Ctrl-C must reach the router first, so that it drains
        )
        log.info("Started %s (pid %d) on %s, at %s", self.name, process.pid, self.share, self.url)
        return process

    async def _kill_if_lingering(
        self, process: asyncio.subprocess.Process, time_unit: float
    ) -> None:
        """Kills a process that has closed its port and then does not exit.

        An engine closes its port only after its last answer, and never opens it again. But vLLM
        may then wait for ever on a handler that is stuck, which would leave its GPU idle.
        """
        interval = _PORT_CHECK_INTERVAL * time_unit
        while await is_refused(self.port):  # noqa: ASYNC110 (it is still starting)
            await asyncio.sleep(interval)
        while not await is_refused(self.port):  # noqa: ASYNC110 (a port has no event for this)
            await asyncio.sleep(interval)
        await asyncio.sleep(_STOP_GRACE * time_unit)
        log.warning("%s closed its port but did not exit, so it is being killed", self.name)
        with suppress(ProcessLookupError):
            process.kill()

    async def _echo(self, reader: asyncio.StreamReader, printed: deque[str]) -> None:
        while not reader.at_eof():
            with suppress(ValueError):  # a line past the reader's limit is dropped
                # A progress bar redraws itself after each \r, so only its last state is shown.
                line = (await reader.readline()).rstrip().rpartition(b"\r")[2]
                if line:
                    text = line.decode(errors="replace")
                    printed.append(text)
                    # Reading must go on even if stderr fails, or the engine would block.
                    with suppress(OSError):
                        _show(f"[{self.name}] {text}")


@asynccontextmanager
async def _pipe() -> AsyncIterator[tuple[asyncio.StreamReader, BinaryIO]]:
    """Opens a pipe for a child's output.

    With asyncio's own pipes, `wait()` does not return while an orphaned worker holds one open.
    """
    reader = asyncio.StreamReader(limit=2**20)
    read_end, write_end = os.pipe()
    with os.fdopen(write_end, "wb") as writer:
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(read_end, "rb")
        )
        with closing(transport):
            yield reader, writer


def _show(line: str) -> None:
    """Writes a line to standard error, with its colours only if that is a terminal."""
    if sys.stderr:
        sys.stderr.write(f"{line if sys.stderr.isatty() else without_colours(line)}\n")


async def _stop(process: asyncio.subprocess.Process) -> None:
    try:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), _STOP_GRACE)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # Workers left alive would keep the GPU.
    await process.wait()


def _describe(exit_code: int) -> str:
    if exit_code < 0:
        return f"was killed by signal {-exit_code}"
    return f"exited with status {exit_code}"
