"""Ways for a fake engine to misbehave, and checks that hold after any of them."""

from aiohttp import web

EVENTS = {"Content-Type": "text/event-stream"}


def die_on_request(engine):
    async def answer(request):
        engine.kill()
        return web.Response()

    engine.answer = answer


def hang_up_on_request(engine):
    async def answer(request):
        request.transport.abort()
        return web.Response()

    engine.answer = answer


def stream(engine, *steps):
    """Each step is bytes to send, or a function of the request to await."""

    async def answer(request):
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        for step in steps:
            await (response.write(step) if isinstance(step, bytes) else step(request))
        return response

    engine.answer = answer


def head(length, *lines, version="1.1"):
    framing = [] if length is None else [f"Content-Length: {length}"]
    start = [f"POST /v1/chat/completions HTTP/{version}", "Host: limpet", "Connection: close"]
    return "\r\n".join([*start, *framing, *lines, "", ""]).encode()


async def until_nothing_is_held(rig):
    for name in ("in_flight_requests", "buffered_bytes", "queued_requests"):
        await rig.until_metric(f"limpet_{name}", 0)
