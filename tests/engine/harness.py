"""An engine on a loopback port in the test's own process, and a grip on its model."""

import asyncio
import socket
import threading
from contextlib import asynccontextmanager, contextmanager
from unittest.mock import patch

import aiohttp
import openai
from prometheus_client.parser import text_string_to_metric_families

from limpet.engine.api.app import Api
from limpet.engine.api.listener import Listener
from limpet.engine.engine import Engine
from limpet.engine.generation.jobs import Generation
from limpet.engine.generation.worker import Worker
from tests.waiting import PATIENCE


def gib_for(tokens):
    """The memory for so many tokens' keys and values, in the tiny SmolVLM."""
    return tokens * 256 / 2**30


async def read_metric(http, name, **labels):
    async with http.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = (sample for family in families for sample in family.samples)
    wanted = (f"limpet_engine_{name}", labels)
    return sum(sample.value for sample in samples if (sample.name, sample.labels) == wanted)


class Served:
    def __init__(self, model, name, url, http, sdk):
        self.model, self.name, self.url, self.http, self.sdk = model, name, url, http, sdk

    async def chat(self, *messages, **options):
        options = {"model": self.name, "temperature": 0, "max_tokens": 12} | options
        return await self.sdk.chat.completions.create(messages=messages, **options)

    async def say(self, *messages, **options):
        return (await self.chat(*messages, **options)).choices[0].message.content

    async def together(self, first, *others, return_exceptions=False):
        """The requests' results. The others all join `first` at its second step."""
        with self.decoder() as decoder:
            decoder.gate.clear()
            tasks = [asyncio.create_task(first)]
            await decoder.entered()
            tasks += [await submitted(request) for request in others]
        return await asyncio.gather(*tasks, return_exceptions=return_exceptions)

    async def metric(self, name, **labels):
        return await read_metric(self.http, name, **labels)

    async def until(self, name, value, **labels):
        async with asyncio.timeout(PATIENCE):
            while await self.metric(name, **labels) != value:  # noqa: ASYNC110
                await asyncio.sleep(0.005)

    async def until_unhealthy(self):
        async with asyncio.timeout(PATIENCE):
            while True:
                async with self.http.get("/health") as response:
                    if response.status == 503:
                        return
                await asyncio.sleep(0.005)

    def encoder(self):
        return watching(self.model.network.get_encoder("image"))

    def decoder(self):
        return watching(self.model.network.get_decoder())


@asynccontextmanager
async def serving(model, settings):
    engine = Engine(model, settings)
    listening = socket.create_server(("127.0.0.1", 0), backlog=1024)
    url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    no_tls = openai.DefaultAsyncHttpxClient(verify=False)  # loading certificates takes 30 ms
    try:
        async with (
            Listener(Api(engine).runner(), listening),
            aiohttp.ClientSession(url) as http,
            openai.AsyncOpenAI(
                base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=no_tls
            ) as sdk,
        ):
            yield Served(model, settings.model, url, http, sdk)
    finally:
        await engine.close()


async def submitted(request, kind=Generation):
    """Starts `request`, and returns its task once the model's thread has a new job of `kind`.

    No metric shows this moment: a request counts as waiting while it is still being tokenized.
    """
    queued, running = asyncio.Event(), Worker.running

    @contextmanager
    def announcing(worker, job):
        with running(worker, job):
            if isinstance(job, kind):
                queued.set()
            yield

    with patch.object(Worker, "running", announcing):
        task = asyncio.create_task(request)
        await asyncio.wait_for(queued.wait(), PATIENCE)
    return task


class Watch:
    """Counts a module's calls. A cleared `gate` holds up those from `first_held_call` on."""

    def __init__(self):
        self.calls = 0
        self.fail_call = None
        self.fault = RuntimeError("out of memory")
        self.first_held_call = 1
        self.gate = threading.Event()
        self.gate.set()

    def __call__(self, *_):
        self.calls += 1
        if self.calls >= self.first_held_call:
            self.gate.wait()
        if self.calls == self.fail_call:
            raise self.fault

    async def entered(self):
        async with asyncio.timeout(PATIENCE):
            while self.calls < self.first_held_call:  # noqa: ASYNC110
                await asyncio.sleep(0.005)


@contextmanager
def watching(module):
    watch = Watch()
    with module.register_forward_pre_hook(watch):
        try:
            yield watch
        finally:
            watch.gate.set()
