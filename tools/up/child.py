"""One engine process, kept alive."""

import asyncio
import logging
import os
import signal
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from limpet.router.fleet.supervisor import supervise
from limpet.tools.errors import CommandError

from . import launcher
from .devices import Share
from .ports import LOOPBACK, Reservation
from .root_cause import root_cause, without_colours

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_STABLE_AFTER = 60.0
_STOP_GRACE = 20.0  # the router has drained by then, so this is only for letting go of the device
_LINES_KEPT = 2000  # several times the tracebacks of one failure


class Exited(CommandError):
    """An engine's process has ended, and will not be started again."""

    def __init__(self, name: str, ending: str, last_words: str) -> None:
        super().__init__(f"{name} {ending} while starting: {last_words}")
        self.after_start = f"{name} {ending} soon after it started: {last_words}"


@dataclass
class Child:
    """An engine's process. It is restarted when it exits, and never outlives this one."""

    name: str
    port: int
    command: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)  # it may hold keys
    share: Share
    reservation: Reservation | None = None  # of `port`
    key: str | None = field(default=None, repr=False)  # that the router is to send it
    _last_words: str = field(default="", compare=False)

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    async def keep_running(self, has_started: Callable[[], bool]) -> None:
        """Restarts it with back-off until cancelled. Raises Exited unless it `has_started`."""
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            printed: deque[str] = deque(maxlen=_LINES_KEPT)
            try:
                ending = _describe(await self._run_once(printed))
                self._last_words = root_cause(printed)
            except OSError as error:  # such as no memory for a fork
                ending, self._last_words = (
                    f"failed ({error.strerror})",
                    f"cannot run {self.command[0]}",
                )
            if not has_started():
                raise Exited(self.name, ending, self._last_words)
            if time.monotonic() - began > _STABLE_AFTER:
                pause = _FIRST_PAUSE
            log.warning("%s %s; restarting it in %g s", self.name, ending, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _run_once(self, printed: deque[str]) -> int:
        async with _pipe() as (reader, write_end):
            output = supervise(f"output of {self.name}", partial(self._echo, reader, printed))
            try:
                with self.reservation.lent() if self.reservation else nullcontext():
                    with write_end:
                        process = await self._start(write_end)
                    try:
                        return await process.wait()
                    finally:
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

    async def _echo(self, reader: asyncio.StreamReader, printed: deque[str]) -> None:
        while not reader.at_eof():
            with suppress(ValueError):  # a line past the reader's limit is dropped
                # A progress bar redraws itself after each \r, so only its last state is shown.
                if line := (await reader.readline()).rstrip().rpartition(b"\r")[2]:
                    printed.append(text := line.decode(errors="replace"))
                    with suppress(OSError):  # if the reading stopped, the engine would block
                        _show(f"[{self.name}] {text}")


@asynccontextmanager
async def _pipe() -> AsyncIterator[tuple[asyncio.StreamReader, BinaryIO]]:
    """A pipe for a child's output.

    With asyncio's own, `wait()` does not return while an orphaned worker holds the pipe open.
    """
    reader = asyncio.StreamReader(limit=2**20)
    read_end, write_end = os.pipe()
    with os.fdopen(write_end, "wb") as writer:
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(read_end, "rb")
        )
        with closing(transport):
            yield reader, writer


class Places:
    """Gives each engine a name, and a port that stays its own until `close`."""

    def __init__(self) -> None:
        self._reservations: dict[str, Reservation] = {}

    def deal(
        self, shares: Sequence[Share], *, hand_over: bool
    ) -> Iterator[tuple[str, Reservation, Share]]:
        for number, share in enumerate(shares):
            if (name := f"engine-{number}") not in self._reservations:
                self._reservations[name] = Reservation(hand_over=hand_over)
            yield name, self._reservations[name], share

    def close(self) -> None:
        for reservation in self._reservations.values():
            reservation.close()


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
            os.killpg(process.pid, signal.SIGKILL)  # its workers too, or they keep the GPU
    await process.wait()


def _describe(exit_code: int) -> str:
    if exit_code < 0:
        return f"was killed by signal {-exit_code}"
    return f"exited with status {exit_code}"
