"""Ways for a `TimedEngine` to fail while its health check passes."""

import asyncio
from functools import partial

from aiohttp import web

from tests.router.faults import EVENTS
from tests.router.timed import DONE

ERROR = b'data: {"error": {"message": "no", "code": 500}}\n\n'


async def hang(*_):
    await asyncio.Event().wait()


async def send_only_comments(request, _):
    response = web.StreamResponse(headers=EVENTS)
    await response.prepare(request)
    while True:
        await response.write(b": keep-alive\n\n")
        await asyncio.sleep(2)


def refusal(status, message="no", after=0):
    async def refuse(*_):
        await asyncio.sleep(after)
        return web.json_response({"error": {"message": message}}, status=status)

    return refuse


def after_tokens(tokens, then):
    return lambda engine: partial(engine.generate, tokens=tokens, then=then)


def cut_streams(engine):
    async def work(request, fields):
        async def cut(_):
            await asyncio.sleep(0.01)
            request.transport.abort()

        return await engine.generate(request, fields, 1, cut)

    return work


def hang_on_images(engine):
    return lambda request, fields: (hang if "seconds" in fields else engine.generate)(
        request, fields
    )


SICKNESSES = {
    "an error after a token": after_tokens(1, lambda response: response.write(ERROR + DONE)),
    "a freeze after five tokens": after_tokens(5, hang),
    "a cut": cut_streams,
    "only comments": lambda _: send_only_comments,
    "a hang": lambda _: hang,
    "a hang that spares probes": hang_on_images,
    "404": lambda _: refusal(404),
    "500": lambda _: refusal(500),
}


def stop_answering_health_checks(engine):
    handle = engine._server.request_handler

    async def ignore_checks(request):
        return await (hang if request.path == "/health" else handle)(request)

    engine._server.request_handler = ignore_checks
    for connection in engine._server.connections:
        connection._request_handler = ignore_checks


def ejections(rig):
    return [engine.ejections for engine in rig.seen]
