"""One job by `limpet batch` and by the Batch API: how long it takes, and what it costs others."""

import asyncio
import json
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
from aiohttp import web

from limpet.tools.reporting.statistics import percentile
from limpet.tools.reporting.tables import print_table

from ..contenders import BenchError, running
from ..stand_in import StandInServer
from .bodies import chat_body

_CHAT = "/v1/chat/completions"
_ENGINES = 4
_SEATS = 8
_SECONDS_IN_A_SEAT = 0.4
_SPAN = 15  # The job keeps the fleet full for this many times --seconds.
_IMAGE_MB = 0.05
_QUESTIONS_PER_IMAGE = 4
_ASK_EVERY = 0.1  # seconds between the live requests, and between a script's looks at its batch

Way = Callable[[aiohttp.ClientSession, str, Path], Awaitable[bytes]]


class _SeatedEngine(StandInServer):
    """Runs a few requests at once, and shows its queue in vLLM's gauges."""

    def __init__(self) -> None:
        super().__init__()
        self._seats = asyncio.Semaphore(_SEATS)
        self._open = 0
        self._answered = 0

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "idle"}]})

    def _routes(self) -> list[web.RouteDef]:
        return [*super()._routes(), web.get("/metrics", self._metrics)]

    async def _metrics(self, _: web.Request) -> web.Response:
        gauges = {
            "num_requests_running": min(self._open, _SEATS),
            "num_requests_waiting": max(0, self._open - _SEATS),
            "generation_tokens_total": self._answered,
        }
        return web.Response(text="".join(f"vllm:{name} {n}\n" for name, n in gauges.items()))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        await request.read()
        self._open += 1
        async with self._seats:
            await asyncio.sleep(_SECONDS_IN_A_SEAT)
        self._open -= 1
        self._answered += 1
        choice = {"message": {"role": "assistant", "content": "Yes"}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice]})


async def measure(seconds: float, rounds: int) -> dict[str, dict[str, float]]:
    """For each way, the job's seconds, and the median and p90 seconds of a live request."""
    lines = max(1, round(_SPAN * seconds * _ENGINES * _SEATS / _SECONDS_IN_A_SEAT))
    ways: dict[str, Way] = {"limpet batch": _by_command, "Batch API": _by_api}
    samples = defaultdict[str, list[tuple[float, float, float]]](list)
    for name in [*ways] * rounds:
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(TemporaryDirectory()))
            _write_job(job := folder / "requests.jsonl", lines)
            engines = [await stack.enter_async_context(_SeatedEngine()) for _ in range(_ENGINES)]
            flags = [f"--batch-dir={folder / 'batches'}"]
            router = await stack.enter_async_context(
                running("sticky", [engine.url for engine in engines], flags=flags)
            )
            session = await stack.enter_async_context(
                aiohttp.ClientSession(router.url, raise_for_status=True)
            )
            samples[name].append(await _time_job(ways[name], session, router.url, job, lines))
    names = ("job_seconds", "live_p50_seconds", "live_p90_seconds")
    return {
        way: dict(zip(names, map(median, zip(*runs, strict=True)), strict=True))
        for way, runs in samples.items()
    }


def report(times: dict[str, dict[str, float]]) -> dict[str, object]:
    command, api = times.values()
    print_table(
        f"One job before {_ENGINES} stand-ins, with live requests beside it. The Batch API's "
        "time includes its upload and its download. The target is at most 1.05x.",
        ["way", "job, s", "live request p50, s", "p90, s"],
        [
            *([way, *(f"{value:.2f}" for value in row.values())] for way, row in times.items()),
            ["ratio", *(f"{api[name] / command[name]:.2f}x" for name in api)],
        ],
    )
    return {"batch_api": times}


def _write_job(path: Path, lines: int) -> None:
    images = max(1, lines // _QUESTIONS_PER_IMAGE)
    with path.open("wb") as file:
        for number in range(lines):
            body = chat_body(number % images, _IMAGE_MB)
            file.write(
                b'{"custom_id":"%d","url":"%b","body":%b}\n' % (number, _CHAT.encode(), body)
            )


async def _time_job(
    way: Way, session: aiohttp.ClientSession, router: str, job: Path, lines: int
) -> tuple[float, float, float]:
    async def ask() -> float:
        sent = time.monotonic()
        body = {"model": "idle", "messages": [{"role": "user", "content": str(sent)}]}
        async with session.post(_CHAT, json=body) as reply:
            await reply.read()
        return time.monotonic() - sent

    async def run() -> float:
        began = time.monotonic()
        output = await way(session, router, job)
        elapsed = time.monotonic() - began
        if sum(not json.loads(line)["error"] for line in output.splitlines()) != lines:
            raise BenchError("some lines of the job got no answer")
        return elapsed

    questions = []
    running_job = asyncio.create_task(run())
    while not running_job.done():
        questions.append(asyncio.create_task(ask()))
        await asyncio.wait([running_job], timeout=_ASK_EVERY)
    waits = await asyncio.gather(*questions)
    return running_job.result(), median(waits), percentile(waits, 90)


async def _by_command(_: aiohttp.ClientSession, router: str, job: Path) -> bytes:
    output = job.with_name("results.jsonl")
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "limpet.cli", "batch", "--router", router, "-i", job, "-o", output),
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    complaint = (await process.communicate())[1]
    if process.returncode:
        raise BenchError(f"limpet batch failed: {complaint.decode(errors='replace')[-300:]}")
    return output.read_bytes()


async def _by_api(session: aiohttp.ClientSession, _: str, job: Path) -> bytes:
    with job.open("rb") as file:
        uploaded = await session.post("/v1/files", data={"purpose": "batch", "file": file})
    asked = {"input_file_id": (await uploaded.json())["id"], "endpoint": _CHAT}
    batch = await (await session.post("/v1/batches", json=asked)).json()
    while batch["status"] in ("validating", "in_progress", "finalizing"):
        await asyncio.sleep(_ASK_EVERY)
        batch = await (await session.get(f"/v1/batches/{batch['id']}")).json()
    if not batch["output_file_id"]:
        raise BenchError(f"the batch is {batch['status']}, with no output: {batch['errors']}")
    return await (await session.get(f"/v1/files/{batch['output_file_id']}/content")).read()
