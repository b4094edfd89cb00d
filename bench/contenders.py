"""Runs a router, Limpet's or a peer's, as a process on loopback."""

import asyncio
import os
import shutil
import signal
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryFile

import aiohttp

from limpet.router.placement.policies import POLICY_NAMES

_START_TIMEOUT = 60


class BenchError(Exception):
    """A benchmark cannot run, or its result would mean nothing."""


@dataclass(frozen=True)
class RunningRouter:
    url: str
    pid: int


def is_installed(contender: str) -> bool:
    return contender in POLICY_NAMES or shutil.which(contender) is not None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as bound:
        port: int = bound.getsockname()[1]
        return port


def _command(contender: str, port: int, engines: Sequence[str]) -> list[str]:
    if contender in POLICY_NAMES:
        # Named, so that homes do not change with the ports from one run to the next.
        named = [f"--engine={url},name=engine-{number}" for number, url in enumerate(engines)]
        limpet = [sys.executable, "-m", "limpet.cli", "route"]
        return [*limpet, f"--port={port}", f"--policy={contender}", *named]
    program = (
        ["smg", "launch", "--disable-tokenizer-autoload"] if contender == "smg" else [contender]
    )
    return [
        *program,
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
        *("--worker-urls", *engines),
    ]


@asynccontextmanager
async def running(contender: str, engines: Sequence[str]) -> AsyncIterator[RunningRouter]:
    if not is_installed(contender):
        raise BenchError(f"{contender} is not on the PATH")
    port = free_port()
    with TemporaryFile("w+") as log:
        process = await asyncio.create_subprocess_exec(
            *_command(contender, port, engines),
            env={name: value for name, value in os.environ.items() if "LIMPET_" not in name},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            router = RunningRouter(f"http://127.0.0.1:{port}", process.pid)
            if not await _comes_up(router, process):
                log.seek(0)
                raise BenchError(f"{contender} did not start: {log.read()[-500:].strip()}")
            yield router
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


async def _comes_up(router: RunningRouter, process: asyncio.subprocess.Process) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(_START_TIMEOUT), aiohttp.ClientSession() as session:
            while process.returncode is None:
                with suppress(aiohttp.ClientError):
                    async with session.get(f"{router.url}/v1/models") as reply:
                        if reply.status == 200:
                            await asyncio.sleep(1)  # one engine is up; let it find the rest
                            return True
                await asyncio.sleep(0.1)
    return False
