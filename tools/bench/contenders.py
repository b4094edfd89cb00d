"""Runs a server, Limpet's or a peer's, as a process on loopback."""

import asyncio
import os
import resource
import shutil
import signal
import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from string import Template
from tempfile import NamedTemporaryFile, TemporaryDirectory, TemporaryFile

import aiohttp

from limpet.router.config.settings import RouterSettings
from limpet.router.placement.sticky import POLICY_NAMES

from .ports import reserved_port

_START_TIMEOUT = 60
_POLL_INTERVAL = 0.1
_LOG_TAIL = 500
# The kernel then stops a server when the benchmark ends, even by a signal that it cannot catch.
_ENDS_WITH_PARENT = ("setpriv", "--pdeathsig", "TERM") if sys.platform == "linux" else ()
# For a fair comparison, nginx holds each body in memory for a retry, as the other routers do.
_NGINX = Template("""
daemon off; master_process off; pid nginx.pid;
events { worker_connections 4096; }
http {
    access_log off; client_max_body_size 0; client_body_buffer_size 16m; keepalive_requests 1000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .;
    upstream engines { $servers keepalive 64; keepalive_requests 1000000; }
    server {
        listen 127.0.0.1:$port backlog=4096;
        location / {
            proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off;
        }
    }
}
""")


class BenchError(Exception):
    """A benchmark cannot run, or its result would mean nothing."""


@dataclass(frozen=True)
class RunningRouter:
    """A router's process while it serves: where to reach it, and what it has cost."""

    url: str
    pid: int
    headers: Mapping[str, str]  # with its key, if it asks for one

    def cpu_seconds(self) -> float:
        return sum(self.cpu_by_process().values())

    def cpu_by_process(self) -> dict[int, float]:
        """User and system time, over every thread, for each process in its session."""
        seconds = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.getsid(pid := int(folder.name)) == self.pid:
                    threads = (file.read_text() for file in folder.glob("task/*/schedstat"))
                    seconds[pid] = sum(int(each.split()[0]) for each in threads) / 1e9
        return seconds


def set_a_core_aside() -> int:
    """Returns one for the router to be measured on, and keeps this process off it."""
    if sys.platform != "linux" or len(cores := os.sched_getaffinity(0)) < 2:
        raise BenchError("this benchmark needs Linux and two cores")
    routers_core = cores.pop()
    os.sched_setaffinity(0, cores)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # for a large fleet's sockets
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return routers_core


def limpet_route(contender: str, port: int, engines: Sequence[str]) -> list[str]:
    """For a policy of this Limpet, or the path of another's command."""
    # Named, so that homes do not change with the ports from one run to the next.
    named = [f"--engine={url},name=engine-{number}" for number, url in enumerate(engines)]
    if contender not in POLICY_NAMES:
        return [contender, "route", f"--port={port}", *named]
    limpet = [sys.executable, "-m", "limpet.cli", "route", "--workers=1"]  # a later flag wins
    return [*limpet, f"--port={port}", f"--policy={contender}", *named]


def _is_limpet(contender: str) -> bool:
    return contender in POLICY_NAMES or os.sep in contender


def is_installed(contender: str) -> bool:
    return contender in POLICY_NAMES or shutil.which(contender) is not None


def _command(
    contender: str, port: int, metrics_port: int, engines: Sequence[str], folder: Path
) -> list[str]:
    if _is_limpet(contender):
        return limpet_route(contender, port, engines)
    if contender == "nginx":
        servers = " ".join(f"server {url.removeprefix('http://')};" for url in engines)
        (folder / "nginx.conf").write_text(_NGINX.substitute(port=port, servers=servers))
        return ["nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
    launch = ["launch", "--disable-tokenizer-autoload"] if contender == "smg" else []
    return [
        *(contender, *launch, "--log-level", "error"),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)),
        *("--worker-urls", *engines),
    ]


@asynccontextmanager
async def running(
    contender: str,
    engines: Sequence[str],
    *,
    core: int | None = None,
    round_robin: bool = False,
    flags: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[RunningRouter]:
    """A peer uses its default policy, or with `round_robin` its cheapest.

    If the flags make the router ask for a key, `headers` must hold one.
    """
    if not is_installed(contender):
        raise BenchError(f"{contender} is not on the PATH")
    with TemporaryDirectory() as folder, reserved_port() as port, reserved_port() as metrics_port:
        url = f"http://127.0.0.1:{port}"
        command = [*_command(contender, port, metrics_port, engines, Path(folder)), *flags]
        command += ["--policy", "round_robin"] if round_robin else []
        ready = "/ready" if _is_limpet(contender) else "/v1/models"
        cores = () if core is None else [core]
        async with server_process(contender, command, url + ready, cores=cores) as pid:
            if contender != "nginx":  # which has no health checks, and uses every engine at once
                await _until_engines_are_up(contender, url, len(engines), headers)
            yield RunningRouter(url, pid, headers or {})


@asynccontextmanager
async def running_several(
    count: int,
    contender: str,
    engines: Sequence[str],
    flags: Sequence[str],
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[list[str]]:
    """Yields the URLs of routers that stand before the same engines."""
    async with AsyncExitStack() as stack:
        routers = (running(contender, engines, flags=flags, headers=headers) for _ in range(count))
        yield [(await stack.enter_async_context(router)).url for router in routers]


async def _until_engines_are_up(
    contender: str, url: str, engines: int, headers: Mapping[str, str] | None
) -> None:
    """A router is ready with one engine, but a measurement needs all of them."""
    try:
        async with (
            asyncio.timeout(_START_TIMEOUT),
            aiohttp.ClientSession(url, headers=headers) as session,
        ):
            while await _engines_up(contender, session) < engines:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_INTERVAL)
    except TimeoutError:
        raise BenchError(f"{contender} did not find all {engines} engines") from None
    except aiohttp.ClientError as error:
        raise BenchError(f"{contender} did not list its engines: {error}") from None


async def _engines_up(contender: str, session: aiohttp.ClientSession) -> int:
    is_limpet = _is_limpet(contender)
    path = "/status.json" if is_limpet else "/workers"
    async with session.get(path, raise_for_status=True) as reply:
        status = await reply.json()
    if is_limpet:  # It may be another release, whose status does not fit this one's schema.
        return sum(engine["state"] == "up" for engine in status["engines"])
    return sum(worker["is_healthy"] for worker in status["workers"])


@asynccontextmanager
async def server_process(
    name: str,
    command: Sequence[str],
    ready_url: str | None,
    *,
    cores: Collection[int] = (),
    variables: Mapping[str, str] | None = None,
    inherit: bool = True,
    start_timeout: float = _START_TIMEOUT,
    stop_grace: float = 0,
) -> AsyncIterator[int]:
    """Yields the process's id once `ready_url` answers. Its children end with it."""
    inherited = {key: value for key, value in os.environ.items() if "LIMPET_" not in key}
    with TemporaryFile("w+", errors="replace") as log:
        process = await asyncio.create_subprocess_exec(
            *_ENDS_WITH_PARENT,
            *(("taskset", "--cpu-list", ",".join(map(str, cores))) if cores else ()),
            *command,
            env={**(inherited if inherit else {}), **(variables or {})},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            if ready_url and not await _comes_up(ready_url, process, start_timeout):
                log.seek(0)
                raise BenchError(f"{name} did not start: {_end_of(log.read())}")
            yield process.pid
        finally:
            with suppress(ProcessLookupError, TimeoutError):
                process.terminate()  # before the kill, so that `limpet up` can stop its engines
                await asyncio.wait_for(process.wait(), stop_grace)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


def _end_of(log: str) -> str:
    """A long log is kept, since the cause may be far above its end."""
    if len(log) <= _LOG_TAIL:
        return log.strip()
    with NamedTemporaryFile("w", prefix="limpet-bench-", suffix=".log", delete=False) as kept:
        kept.write(log)
    return f"{log[-_LOG_TAIL:].strip()}\nIts whole log is in {kept.name}"


async def _comes_up(url: str, process: asyncio.subprocess.Process, timeout: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout), aiohttp.ClientSession() as session:
            while process.returncode is None:
                with suppress(aiohttp.ClientError):
                    async with session.get(url) as reply:
                        if reply.status == 200:
                            return True
                await asyncio.sleep(_POLL_INTERVAL)
    return False


def sped_up(speed: float) -> list[str]:
    """The flags that make Limpet keep pace with a clock that runs this many times as fast."""
    return [
        f"--timer-speed={speed}",
        f"--health-interval={RouterSettings().health_interval / speed}",
    ]
