"""Engines that take their time, for tests that run minutes of it on a virtual clock."""

import asyncio
import inspect
import json
import time
from dataclasses import dataclass
from functools import wraps
from itertools import count
from random import Random

import aiohttp
from aiohttp import web

from limpet.tools.simulator.virtual_time import run_on_virtual_clock
from tests.bodies import chat, image
from tests.router.faults import EVENTS
from tests.router.rig import CHAT, FakeEngine, Rig

TOKEN, DONE = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n', b"data: [DONE]\n\n"
TOKENS = 8  # in an answer, however long it takes


def on_virtual_clock(test):
    """Gives the test a `TimedRig`, on a loop where a sleep takes no real time."""

    @wraps(test)
    def run(**arguments):
        async def main():
            async with TimedRig() as rig:
                await test(rig, **arguments)

        run_on_virtual_clock(main())

    _, *parameters = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature(parameters)
    return run


class TimedEngine(FakeEngine):
    """Holds one of its seats for the `seconds` that a request names, and reports as vLLM does.

    Set `work` to something else to make it sick. The router's probes meet that too.
    """

    def __init__(self, name, seats=128, slowness=1):
        super().__init__(name)
        self.answer, self.answer_probe = self._take_a_seat, None
        self.work, self.slowness = self.generate, slowness
        self.awake = asyncio.Event()
        self.awake.set()
        self.running = self.waiting = self.tokens = 0
        self._seats = asyncio.Semaphore(seats)

    def report(self):
        return (
            f"vllm:num_requests_running {self.running}\n"
            f"vllm:num_requests_waiting {self.waiting}\n"
            f"vllm:generation_tokens_total {self.tokens}\n"
            f'vllm:engine_sleep_state{{sleep_state="awake"}} {self.awake.is_set():d}\n'
            f'vllm:engine_sleep_state{{sleep_state="discard_all"}} {not self.awake.is_set():d}\n'
        )

    metrics = property(lambda self: self.report(), lambda *_: None)

    async def generate(self, request, fields, tokens=TOKENS, then=None):
        """`then` takes a stream's response after that many tokens, in place of its end."""
        response = web.StreamResponse(headers=EVENTS) if fields.get("stream") else None
        if response is not None:
            await response.prepare(request)
        for _ in range(tokens):
            await asyncio.sleep(self.slowness * fields.get("seconds", 0.1) / TOKENS)
            self.tokens += 1
            if response is not None:
                await response.write(TOKEN)
        if response is None:
            return await self.ok(request)
        await (then(response) if then else response.write(DONE))
        return response

    async def _take_a_seat(self, request):
        is_probe = request.headers.get("X-Request-Id") == "limpet-probe"
        fields = await request.json() if is_probe else json.loads(self.received[-1].body or "{}")
        if request.path != CHAT:
            return await self.ok(request)
        self.waiting += 1
        try:
            await self.awake.wait()
            await self._seats.acquire()
        finally:
            self.waiting -= 1
        self.running += 1
        try:
            return await self.work(request, fields)
        finally:
            self.running -= 1
            self._seats.release()


@dataclass
class Result:
    sent: float
    seconds: float
    status: int | None  # None if its client gave up, or its reply broke off
    is_whole: bool
    engine: str | None


class TimedRig(Rig):
    """A router with default settings. Times are from when it was ready."""

    async def start(self, engines, seats=128, **settings):
        if isinstance(engines, int):
            engines = [TimedEngine(f"e{number}", seats) for number in range(engines)]
        self.engines, self._seeds = engines, count()
        for engine in engines:
            self.callback((await engine.start()).kill)
        self.router = await self.new_router(**{"health_interval": 2, "timer_speed": 1} | settings)
        self.seen = self.router.fleet.engines
        await asyncio.sleep(1)
        self._began = time.monotonic()
        return self

    @property
    def now(self):
        return time.monotonic() - self._began

    async def ask(self, content=None, headers=None, patience=600, **fields):
        """About a new image, unless it is given one."""
        body, sent = chat(content or image(next(self._seeds)), **fields), self.now
        status, is_whole, engine = None, False, None
        timeout = aiohttp.ClientTimeout(total=patience)
        try:
            async with self.client.post(CHAT, json=body, headers=headers, timeout=timeout) as reply:
                engine, text = reply.headers.get("x-limpet-engine"), await reply.read()
                status, is_whole = reply.status, reply.status == 200 and b"error" not in text
        except (TimeoutError, aiohttp.ClientError):
            pass
        return Result(sent, self.now - sent, status, is_whole, engine)

    def ask_soon(self, *arguments, **fields):
        task = asyncio.create_task(self.ask(*arguments, **fields))
        self.callback(task.cancel)
        return task

    async def arrivals(self, rate, duration, **fields):
        """Requests at random times. Returns their results once all have ended."""
        rng, tasks, end = Random(0), [], self.now + duration
        while self.now < end:
            tasks.append(self.ask_soon(**fields))
            await asyncio.sleep(rng.expovariate(rate))
        return await asyncio.gather(*tasks)

    def backlog(self, sockets, **fields):
        """Returns a list of results that grows: each socket asks again as soon as it can."""
        results = []

        async def keep_asking():
            while True:
                results.append(await self.ask(**fields))

        for _ in range(sockets):
            self.callback(asyncio.create_task(keep_asking()).cancel)
        return results
