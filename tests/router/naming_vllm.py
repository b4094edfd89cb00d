"""A stand-in for the way that vLLM's API server treats files and their names."""

import asyncio
import json
from hashlib import sha256

from aiohttp import web

MODALITIES = {"image_url": "image", "video_url": "video", "audio_url": "audio"}


def parts_of(node):
    if isinstance(node, dict) and MODALITIES.keys() & node.keys():
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from parts_of(child)


def url_of(part):
    [source] = (part[field] for field in MODALITIES if field in part)
    return source["url"] if isinstance(source, dict) else source


def seen_as(url):
    return sha256(url.encode()).hexdigest()


def refusal(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class NamingVllm:
    """Gives a `FakeEngine` a processor cache. Its answer says which files the model saw.

    As in vLLM, a name that the cache has wins over the file that comes with it.
    """

    def __init__(self, engine):
        self.engine = engine
        self.cache = {}
        self.decoded = []
        self.takes_audio = False
        self.drops_unknown_names = False
        self.on_miss = None  # a handler, in place of the usual 400
        self.may_decode = asyncio.Event()
        self.may_answer = asyncio.Event()
        self.may_decode.set()
        self.may_answer.set()
        engine.owner = "vllm"
        engine.answer = engine.answer_name_probe = self.answer

    def sent(self):
        """For each request, whether each of its parts had its file."""
        documents = (json.loads(each.body) for each in self.engine.received)
        return [[bool(url_of(part)) for part in parts_of(each)] for each in documents]

    def names(self):
        documents = (json.loads(each.body) for each in self.engine.received)
        return [part.get("uuid") for each in documents for part in parts_of(each)]

    async def answer(self, request):
        is_probe = request.headers.get("X-Request-Id") == "limpet-probe"
        document = json.loads(await request.read() if is_probe else self.engine.received[-1].body)
        seen = []
        for index, part in enumerate(parts_of(document)):
            [modality] = (MODALITIES[field] for field in MODALITIES if field in part)
            name = part.get("uuid") or url_of(part)
            if modality == "audio" and not self.takes_audio:
                return refusal(400, "At most 0 audio(s) may be provided in one prompt.")
            if url := url_of(part):
                await self.may_decode.wait()
                self.decoded.append(url)
                self.cache.setdefault(name, seen_as(url))
            if name in self.cache:
                seen.append(self.cache[name])
            elif self.on_miss and not is_probe:
                return await self.on_miss(request)
            elif not self.drops_unknown_names:
                where = f"{modality} at index {index}"
                return refusal(400, f"Cache miss for {where} but data is not provided.")
        if not document.get("stream"):
            await self.may_answer.wait()
            return web.json_response({"saw": seen})
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        chunk = {"choices": [{"delta": {"content": "a"}}], "saw": seen}
        await reply.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await self.may_answer.wait()
        await reply.write(b"data: [DONE]\n\n")
        return reply
