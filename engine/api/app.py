"""The engine's routes, and whether it still takes work."""

import asyncio
import time

from aiohttp import web

from ..engine import Engine
from ..errors import RequestError
from .admission import Admission
from .bodies import FIRST_PIECE, PATIENCE
from .browsers import browser_check
from .chat import complete_chat
from .cors import answer_preflights, permissions
from .defaults import sampling_defaults
from .failures import errors_as_json, http_logger
from .keys import key_check
from .replies import model_list


class Api:
    """The HTTP face of one engine. It counts the chats in flight, so that a drain can wait."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._defaults = sampling_defaults(engine.generation_config)
        self._admission = Admission()
        self._started = int(time.time())
        self._is_draining = False
        self._in_flight = 0
        self._idle = asyncio.Event()
        self._idle.set()

    def runner(self) -> web.AppRunner:
        keys, origins = self._engine.settings.api_key, self._engine.settings.allowed_origins
        guards = [answer_preflights, key_check(keys)]
        if not keys:
            guards.insert(0, browser_check(origins))
        app = web.Application(middlewares=[errors_as_json, *guards])
        if origins:
            app.on_response_prepare.append(permissions(origins))
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/reset_prefix_cache", self._reset_prefix_cache)
        app.router.add_post("/reset_encoder_cache", self._reset_encoder_cache)
        # vLLM has a route for each of its two media caches. Here one cache does both jobs.
        app.router.add_post("/reset_mm_cache", self._reset_encoder_cache)
        return web.AppRunner(
            app,
            access_log=None,
            logger=http_logger,
            handler_cancellation=True,  # This is how a client that hangs up stops its work.
            read_bufsize=FIRST_PIECE,
            max_field_size=2**16 + 2**10,  # A router passes on cookies and tokens of up to 64 KiB.
            # The time to discard a refused body: most clients read no reply until it is sent.
            lingering_time=PATIENCE,
        )

    async def drain(self) -> None:
        """Fail `/health`, refuse new work, and return once the accepted work is done."""
        self._is_draining = True
        await self._idle.wait()

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        self._require_service()
        self._in_flight += 1
        self._idle.clear()
        try:
            return await complete_chat(self._engine, request, self._defaults, self._admission)
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    async def _models(self, _: web.Request) -> web.Response:
        engine = self._engine
        return web.json_response(
            model_list(engine.settings.served_names, engine.context_length, self._started)
        )

    async def _health(self, _: web.Request) -> web.Response:
        self._require_service()
        return web.json_response({"status": "ok"})

    async def _metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._engine.metrics.render(), headers=headers)

    async def _reset_prefix_cache(self, _: web.Request) -> web.Response:
        return web.json_response({"success": await self._engine.reset_prefix_cache()})

    async def _reset_encoder_cache(self, _: web.Request) -> web.Response:
        self._engine.reset_encoder_cache()
        return web.json_response({"success": True})

    def _require_service(self) -> None:
        if self._is_draining:
            raise RequestError("the engine is shutting down", code="shutting_down", status=503)
        if not self._engine.is_alive:
            raise RequestError("the engine's model thread has stopped", status=503)
