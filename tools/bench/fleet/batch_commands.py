"""The contenders that take a whole job as a file: `limpet batch` and `vllm run-batch`."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ..chat_client import logprobs_of
from ..contenders import BenchError
from .traffic import Traffic
from .vllm_dp import Launch

_ONLY_FOR_SERVE = ("--disable-access-log-for-endpoints", "--middleware=")
_LONGEST_LOG_LINE = 2**24


class Outcome(NamedTuple):
    """How long a job took, and its answers in the order of its lines."""

    seconds: float
    answers: list[str]
    first_logprobs: list[float | None]
    prompt_tokens: int


async def run_limpet_batch(
    router: str, key: str | None, traffic: Traffic, options: Mapping[str, object]
) -> Outcome:
    """Its time is the whole command's, with its start and its planning."""
    command = [sys.executable, "-m", "limpet.cli", "batch", "--router", router]
    variables = {**os.environ, **({"LIMPET_API_KEY": key} if key else {})}
    return await _run("limpet batch", Launch(command, variables, cores=()), traffic, options)


async def run_vllm_batch(
    server: Launch, traffic: Traffic, options: Mapping[str, object]
) -> Outcome:
    """With that server's flags. Its time leaves out the loading of the model, and its exit."""
    at = server.command.index("serve")
    flags = [each for each in server.command[at + 1 :] if not each.startswith(_ONLY_FOR_SERVE)]
    command = [*server.command[:at], "run-batch", "--model", *flags]
    environment = dict(server.environment)
    if environment.get("VLLM_MEDIA_CONNECTOR") == "limpet":  # Only the middleware loads it.
        del environment["VLLM_MEDIA_CONNECTOR"]
    launch = Launch(command, environment, server.cores)
    marks = b"Reading batch from", b"Writing outputs to"
    return await _run("vllm run-batch", launch, traffic, options, marks)


async def _run(
    name: str,
    launch: Launch,
    traffic: Traffic,
    options: Mapping[str, object],
    marks: Sequence[bytes] = (),
) -> Outcome:
    """`marks` are what its log says when the work begins and ends."""
    with TemporaryDirectory() as folder:
        given, written = Path(folder, "requests.jsonl"), Path(folder, "results.jsonl")
        _write_requests(given, traffic, options)
        pinned = ["taskset", "-c", ",".join(map(str, launch.cores))] if launch.cores else []
        began, marked, last = time.monotonic(), [], b""
        process = await asyncio.create_subprocess_exec(
            *("setpriv", "--pdeathsig", "KILL", *pinned, *launch.command),
            *("-i", given, "-o", written),
            env=launch.environment,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            limit=_LONGEST_LOG_LINE,
            start_new_session=True,
        )
        try:
            assert process.stdout is not None
            async for last in process.stdout:
                marked += [time.monotonic() for mark in marks if mark in last]
            if await process.wait() or len(marked) != len(marks):
                raise BenchError(f"{name} failed: {last.decode(errors='replace').strip()[:300]}")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, SIGKILL)
        return _read_results(written, marked[-1] - marked[0] if marks else time.monotonic() - began)


def _write_requests(path: Path, traffic: Traffic, options: Mapping[str, object]) -> None:
    with path.open("w") as file:
        for number, messages in enumerate(traffic.timed_requests):
            body = {"messages": messages, "temperature": 0, **options}
            body["max_tokens"] = traffic.answer_tokens
            line = {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions"}
            print(json.dumps({**line, "body": body}), file=file)


def _read_results(path: Path, seconds: float) -> Outcome:
    with path.open() as file:
        lines = sorted(map(json.loads, file), key=lambda line: int(line["custom_id"]))
    if failure := next((line["error"] for line in lines if line["error"]), None):
        raise BenchError(f"a line of the job failed: {str(failure)[:300]}")
    bodies = [line["response"]["body"] for line in lines]
    answers = [body["choices"][0]["message"]["content"] or "" for body in bodies]
    logprobs = [next(iter(logprobs_of(body["choices"][0])), None) for body in bodies]
    prompt_tokens = sum(body["usage"]["prompt_tokens"] for body in bodies)
    return Outcome(seconds, answers, logprobs, prompt_tokens)
