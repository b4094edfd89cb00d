"""The processes of a run. None outlives the benchmark, even if that is killed."""

import asyncio
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp

from ..contenders import BenchError
from .arrivals import Arrivals
from .client import Target
from .connection import KEY
from .engine import Condition

ADMIN_KEY = "admin"
_TIMEOUT = aiohttp.ClientTimeout(total=10)


def children_of(pid: int) -> list[int]:
    with suppress(OSError):
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return []


def peer_ports_of(pid: int) -> set[int]:
    """The port at the other end of each TCP connection that a process has."""
    files = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            files.add(os.readlink(link))
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return {int(row[2].partition(":")[2], 16) for row in rows if f"socket:[{row[9]}]" in files}


class Child:
    """A process on a port that stays reserved while it is dead, so that no stranger gets it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port: int = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._process: asyncio.subprocess.Process | None = None

    @property
    def process(self) -> asyncio.subprocess.Process:
        assert self._process, "it was never started"
        return self._process

    def signal(self, number: signal.Signals) -> None:
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                self._process.send_signal(number)

    async def kill(self) -> None:
        self.signal(signal.SIGKILL)  # which also ends one that is stopped
        if self._process:
            await self._process.wait()

    async def close(self) -> None:
        await self.kill()
        self._reservation.close()

    async def _spawn(self, command: Sequence[str], **streams: Any) -> None:
        self._process = await asyncio.create_subprocess_exec(
            *("setpriv", "--pdeathsig", "KILL", *command),
            env={
                key: value
                for key, value in os.environ.items()
                if not key.startswith(("LIMPET_", "OTEL_"))
            },
            start_new_session=True,
            **streams,
        )


class EngineProcess(Child):
    """A stand-in engine, which can be started again on the same port."""

    async def start(self, arrivals: Arrivals) -> None:
        command = [
            sys.executable,
            "-m",
            f"{__package__}.engine",
            str(self.port),
            str(arrivals.path),
        ]
        await self._spawn(command, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE)
        if not (self.process.stdout and await self.process.stdout.readline()):
            raise BenchError(f"{self.name} did not start")

    def become(self, condition: Condition) -> None:
        if self.process.returncode is not None or not self.process.stdin:
            raise BenchError(f"the stand-in {self.name} has died")
        self.process.stdin.write(f"{condition}\n".encode())


class RouterProcess(Child):
    """A real router, with a pipe for its log that can be left unread."""

    def __init__(self, name: str, folder: Path, session: aiohttp.ClientSession) -> None:
        super().__init__(name)
        self.target = Target(name, self.port)
        self.log = bytearray()
        self.files_at_start = self.memory_at_start = 0
        self._session = session
        self._pipe = folder / f"{name}.log"
        os.mkfifo(self._pipe)
        self._reading_end = os.open(self._pipe, os.O_RDWR | os.O_NONBLOCK)  # never at its end
        asyncio.get_running_loop().add_reader(self._reading_end, self._read_log)

    async def start(self, command: Sequence[str]) -> None:
        with self._pipe.open("wb") as log:
            await self._spawn([*command, f"--port={self.port}"], stdout=log, stderr=log)

    async def close(self) -> None:
        await super().close()
        self._read_log()
        asyncio.get_running_loop().remove_reader(self._reading_end)
        os.close(self._reading_end)

    @contextmanager
    def log_unread(self) -> Iterator[None]:
        """Fills the pipe too, as hours of logging would."""
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._reading_end)
        for size in (4096, 1):
            with suppress(BlockingIOError):
                while True:
                    os.write(self._reading_end, b"\0" * size)
        try:
            yield
        finally:
            loop.add_reader(self._reading_end, self._read_log)

    @property
    def workers(self) -> list[int]:
        return children_of(self.process.pid)

    def memory(self) -> int:
        """Resident bytes of all its processes, or 0 once it has exited."""
        total = 0
        for pid in (self.process.pid, *self.workers):
            with suppress(OSError):
                found = re.search(r"VmRSS:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
                total += 1024 * int(found[1]) if found else 0
        return total

    def open_files(self) -> int:
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in (self.process.pid, *self.workers))

    async def call(self, method: str, path: str, document: object = None) -> str:
        """Raises ClientError unless it succeeds, or TimeoutError."""
        headers = {"Authorization": f"Bearer {ADMIN_KEY if path.startswith('/admin') else KEY}"}
        async with self._session.request(
            method, self.url + path, json=document, headers=headers, timeout=_TIMEOUT
        ) as reply:
            reply.raise_for_status()
            return await reply.text()

    def _read_log(self) -> None:
        with suppress(BlockingIOError):
            self.log += os.read(self._reading_end, 2**20).replace(b"\0", b"")
