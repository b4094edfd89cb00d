"""A request's way through the router: read, find media, rank, take a slot, relay."""

import time
from collections.abc import Iterator

import aiohttp
from aiohttp import web
from multidict import istr

from . import headers
from .errors import Refusal
from .fleet import Engine, Fleet
from .media.clues import read_clues
from .metrics import Metrics
from .placement.pinned import PinnedToEngine
from .placement.policies import make_policy
from .placement.policy import Choice, Plan
from .response_owners import ResponseOwners
from .settings import MIB, RouterSettings


class Proxy:
    def __init__(
        self,
        settings: RouterSettings,
        fleet: Fleet,
        session: aiohttp.ClientSession,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._session = session
        self._metrics = metrics
        self._policy = make_policy(settings.policy)
        self._owners = ResponseOwners(session)

    async def forward(
        self, request: web.BaseRequest, request_id: str, route: str, response_id: str | None = None
    ) -> web.StreamResponse:
        arrived, status, name = time.monotonic(), 499, ""
        try:
            body = await self._read(request)
            for engine, reason in self._choices(await self._plan(request, body, response_id)):
                with engine.slot():
                    self._metrics.decisions.labels(engine.name, reason).inc()
                    if reply := await self._send(engine, request, request_id, body):
                        name, status = engine.name, reply.status
                        added = {
                            headers.ENGINE: name,
                            headers.REASON: reason,
                            headers.REQUEST_ID: request_id,
                        }
                        return await self._relay(request, engine, reply, added, arrived)
            raise Refusal(503, "no_engine", "No engine is up.", {"Retry-After": "2"})
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            self._metrics.requests.labels(name, route, status).inc()
            self._metrics.duration.labels(name).observe(time.monotonic() - arrived)

    async def _read(self, request: web.BaseRequest) -> bytes:
        limit = self._settings.max_body_mb
        too_large = Refusal(413, "body_too_large", f"The body is over the limit of {limit:g} MiB.")
        if (request.content_length or 0) > limit * MIB:
            raise too_large
        if request.headers.get("expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        async for chunk in request.content.iter_any():
            body += chunk
            if len(body) > limit * MIB:
                raise too_large
        return bytes(body)

    async def _plan(self, request: web.BaseRequest, body: bytes, response_id: str | None) -> Plan:
        given = request.headers
        clues = read_clues(body, given.get("content-type", ""), given.get(headers.SESSION_ID, ""))
        engines = self._fleet.engines
        if (response_id := response_id or clues.previous_response) and (
            owner := await self._owners.find(response_id, engines, headers.for_engine(given))
        ):
            return PinnedToEngine(owner)
        return self._policy(clues, len(engines))

    def _choices(self, plan: Plan) -> Iterator[Choice[Engine]]:
        """An engine that fails is marked down, so each choice is another engine."""
        while (usable := self._fleet.healthy()) and (
            choice := plan.choose(self._fleet.engines, usable)
        ):
            yield choice

    async def _send(
        self, engine: Engine, request: web.BaseRequest, request_id: str, body: bytes
    ) -> aiohttp.ClientResponse | None:
        outgoing = headers.for_engine(request.headers)
        outgoing[headers.REQUEST_ID] = request_id
        try:
            return await self._session.request(
                request.method,
                engine.url(request.rel_url.raw_path_qs),
                data=body or None,
                headers=outgoing,
                allow_redirects=False,
            )
        except aiohttp.ClientError as error:
            self._fleet.mark_down(engine, type(error).__name__)
            return None

    async def _relay(
        self,
        request: web.BaseRequest,
        engine: Engine,
        reply: aiohttp.ClientResponse,
        added: dict[istr, str],
        arrived: float,
    ) -> web.StreamResponse:
        async with reply:
            response = web.StreamResponse(
                status=reply.status, headers=headers.for_client(reply.headers)
            )
            response.headers.update(added)
            chunk = await reply.content.readany()
            waited = time.monotonic() - arrived
            self._metrics.first_byte.labels(engine.name).observe(waited)
            if request.path == "/v1/responses":
                self._owners.learn(chunk, engine)
            await response.prepare(request)
            while chunk:
                await response.write(chunk)
                chunk = await reply.content.readany()
            return response
