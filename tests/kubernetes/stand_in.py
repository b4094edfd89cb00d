"""Runs in a pod, in the place of an engine. It streams slowly, and finishes that on SIGTERM."""

import asyncio
import json
import os
import socket
import sys

from aiohttp import web

MODEL = next(each for each in sys.argv if each.startswith("--model=")).partition("=")[2]


async def health(_):
    return web.Response()


async def models(_):
    return web.json_response({"data": [{"id": MODEL}]})


async def chat(request):
    if request.headers.get("Authorization") != f"Bearer {os.environ['LIMPET_API_KEY']}":
        raise web.HTTPUnauthorized
    body = await request.json()
    if not body.get("stream"):
        return web.json_response({"choices": [], "pod": socket.gethostname()})
    reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await reply.prepare(request)
    for _ in range(body["max_tokens"]):
        await asyncio.sleep(0.1)
        event = json.dumps({"choices": [{"delta": {"content": "word"}}]})
        await reply.write(f"data: {event}\n\n".encode())
    await reply.write_eof(b"data: [DONE]\n\n")
    return reply


app = web.Application()
app.router.add_get("/health", health)
app.router.add_get("/v1/models", models)
app.router.add_post("/v1/chat/completions", chat)
web.run_app(app, port=8000)
