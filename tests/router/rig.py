"""A router and scriptable engines, all on loopback sockets."""

import asyncio
import io
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import count

import aiohttp
import pytest
from aiohttp import web

from limpet.router.config.settings import RouterSettings
from limpet.router.media.hints import read_hints
from limpet.router.placement.rendezvous import rank
from limpet.router.server import Router
from tests.bodies import chat, encode, image
from tests.ports import free_port
from tests.scraping import total
from tests.waiting import until

CHAT = "/v1/chat/completions"
ADMIN_KEY, METRICS_KEY = "admin-secret", "metrics-secret"

# For a test whose result could differ when the two halves are in different processes.
in_both_modes = pytest.mark.parametrize("rig", [1, 2], indirect=True, ids="workers={}".format)
# For one that patches the data path, which `TEST_WORKERS` would put out of its reach.
in_one_process = pytest.mark.parametrize("rig", [1], indirect=True, ids=["alone"])


@dataclass
class Received:
    method: str
    target: str
    headers: dict
    body: bytes


class FakeEngine:
    """Records what it gets. Set `answer` to a handler to change what it does next."""

    def __init__(self, name):
        self.name = name
        self.weight = 1
        self.port = free_port()  # which stays its own while it is killed
        self.host = "127.0.0.1"
        self.health = self.listing = 200
        self.models = ["m"]
        self.adapters = {}  # each with its base
        self.card = {}  # further fields of each model
        self.owner = "a test"
        self.key = None
        self.metrics = ""
        self.reads = self.records = True
        self.received = []
        self.answer = self.ok
        self.answer_probe = self.ok  # None treats the router's probes like any request
        self.answer_name_probe = self.ok  # By default it shows that names are not safe here.
        self.open_requests = self.probes = self.name_probes = 0
        self._server = None

    async def ok(self, request):
        return web.json_response({"engine": self.name})

    def hold(self):
        """Keeps requests waiting until the returned event is set."""
        release = asyncio.Event()

        async def answer(request):
            await release.wait()
            return await self.ok(request)

        self.answer = answer
        return release

    def fail_with(self, status):
        async def answer(request):
            return web.json_response({"error": {"message": self.name}}, status=status)

        self.answer = answer

    async def start(self, **listening):
        self._server = web.Server(
            self._handle, handler_cancellation=True, auto_decompress=False, max_field_size=2**17
        )
        self._listener = await asyncio.get_running_loop().create_server(
            self._server, self.host, self.port, backlog=4096, **listening
        )
        return self

    def kill(self):
        self._listener.close()
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _handle(self, request):
        if request.path == "/health":
            return web.Response(status=self.health)
        if request.path == "/metrics":
            return web.Response(text=self.metrics)
        if request.path in ("/weight_info", "/is_paused"):  # as vLLM, outside its development mode
            return web.Response(status=404)
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path == "/v1/models":
            cards = [{"id": model, "owned_by": self.owner, **self.card} for model in self.models]
            cards += ({"id": name, "parent": base} for name, base in self.adapters.items())
            return web.json_response({"object": "list", "data": cards}, status=self.listing)
        if request.headers.get("X-Request-Id") == "limpet-probe":
            if b'"uuid"' in await request.read():
                self.name_probes += 1
                return await self.answer_name_probe(request)
            self.probes += 1
            return await (self.answer_probe or self.answer)(request)
        self.open_requests += 1
        try:
            if not self.reads:
                await asyncio.Event().wait()
            self._record(request, await request.content.read())
            return await self.answer(request)
        finally:
            self.open_requests -= 1

    def _record(self, request, body):
        if self.records:
            self.received.append(Received(request.method, request.raw_path, request.headers, body))


class Rig(AsyncExitStack):
    engines = ()
    workers = 1

    async def start(self, engines=3, **settings):
        self.engines = [await self.new_engine(f"e{number}") for number in range(engines)]
        self.router = await self.new_router(**settings)
        return self

    async def new_engine(self, name, tls=None, **attributes):
        engine = FakeEngine(name)
        vars(engine).update(attributes)
        await engine.start(ssl=tls)
        self.callback(engine.kill)
        return engine

    async def new_router(self, healthy=None, **settings):
        addresses = [f"127.0.0.1:{engine.port},name={engine.name}" for engine in self.engines]
        settings = {"engine": addresses, "port": 0, "health_interval": 0.05} | settings
        settings.setdefault("timer_speed", max(1, 2 / settings["health_interval"]))
        settings = {"metrics_key": METRICS_KEY, "workers": self.workers} | settings
        router = await self.enter_async_context(Router(RouterSettings(**settings)))
        await self.use(router.url, len(settings["engine"]) if healthy is None else healthy)
        return router

    async def use(self, url, engines):
        self.client = await self.enter_async_context(
            aiohttp.ClientSession(
                url,
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(total=60),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        )
        await self.until_healthy(engines)

    async def post(self, body, path=CHAT, **options):
        """Returns the reply, read to its end."""
        body = encode(body) if isinstance(body, dict) else body
        data = io.BytesIO(body) if isinstance(body, bytes) else body
        reply = await self.client.post(path, data=data, allow_redirects=False, **options)
        await reply.read()
        return reply

    def post_soon(self, body, **options):
        task = asyncio.create_task(self.post(body, **options))
        self.callback(task.cancel)
        return task

    @property
    def address(self):
        return self.router.url.removeprefix("http://").split(":")

    async def connect(self):
        reader, writer = await asyncio.open_connection(*self.address)
        self.callback(writer.close)
        return reader, writer

    async def send_raw(self, request, patience=60):
        reader, writer = await asyncio.open_connection(*self.address)
        try:
            writer.write(request)
            return await asyncio.wait_for(reader.read(), patience)
        finally:
            writer.transport.abort()

    async def metric(self, name, **labels):
        async with self.client.get("/metrics", headers={"x-api-key": METRICS_KEY}) as reply:
            return total(await reply.text(), name, **labels)

    async def until_metric(self, name, value, **labels):
        async def has_value():
            return await self.metric(name, **labels) == value

        await until(has_value)

    async def until_healthy(self, engines):
        await self.until_metric("limpet_engine_healthy", engines)

    async def admin(self, method, path, **options):
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        async with self.client.request(
            method, f"/admin/{path}", headers=headers, **options
        ) as reply:
            return reply.status, await reply.json()

    @asynccontextmanager
    async def under_load(self, clients=8):
        """Yields how many answers each engine has given so far. Every request must succeed."""
        answers, seeds, is_over = Counter(), count(), False

        async def client():
            while not is_over:
                reply = await self.post(chat(image(next(seeds))))
                assert reply.status == 200, await reply.text()
                answers[(await reply.json())["engine"]] += 1

        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(client())
            yield answers
            is_over = True

    async def show_that_images_repeat(self):
        """Until it has seen that, a router moves new images off an engine that has all the work."""
        for _ in range(2):
            await self.post(chat(image("a repeat")))
        for engine in self.engines:
            engine.received.clear()

    def ranking(self, content):
        return rank(read_hints(encode(chat(content))).media[0], self.engines)

    def images_at_home_on(self, engine, size=300):
        candidates = (image(seed, size) for seed in count())
        return (content for content in candidates if self.ranking(content)[0] is engine)


def placed(reply):
    return reply.headers["x-limpet-engine"], reply.headers["x-limpet-reason"]
