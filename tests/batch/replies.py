"""Replies as vLLM words them on each API, and engines that give them."""

import json

from aiohttp import web

from tests.router.rig import Rig
from tests.router.timed import TimedEngine


def choice(text="Yes", reason="stop", **message):
    return {"message": {"role": "assistant", "content": text, **message}, "finish_reason": reason}


def completion(text="Yes", reason="stop", **message):
    return {"choices": [choice(text, reason, **message)]}


def text_completion(text, reason):
    return {"choices": [{"text": text, "finish_reason": reason}]}


def response(text, status, **fields):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Well"}]}
    said = {"type": "message", "content": [{"type": "output_text", "text": text}]}
    return {"object": "response", "status": status, "output": [thought, said], **fields}


def message(text, **fields):
    content = [{"type": "thinking", "thinking": "Well"}, {"type": "text", "text": text}]
    return {"type": "message", "content": content, "usage": {"output_tokens": 2}, **fields}


def names_sent(*engines):
    return [json.loads(got.body).get("name") for engine in engines for got in engine.received]


class ChatRig(Rig):
    """Its engines answer with a chat completion, since a batch takes nothing less."""

    async def new_engine(self, name, **attributes):
        async def ok(request):
            return web.json_response(completion())

        return await super().new_engine(name, **{"ok": ok, "answer": ok} | attributes)


class ChatEngine(TimedEngine):
    """The same, on a virtual clock."""

    async def ok(self, request):
        return web.json_response(completion())
