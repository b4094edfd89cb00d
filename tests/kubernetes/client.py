"""Runs in a pod, and prints what it saw of the router's Service as JSON.

client.py load          streams until its input ends, or for 15 minutes
client.py homes MODEL   asks about the same pictures each time, one by one
"""

import asyncio
import base64
import json
import os
import sys
import time
from itertools import count

import aiohttp

URL = "http://limpet:8000/v1/chat/completions"


def request(seed, **fields):
    url = "data:image/png;base64," + base64.b64encode(f"{seed:>300}".encode()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": content}], **fields}


async def load(session):
    seeds, failures, deadline = count(), [], time.monotonic() + 900
    ended = asyncio.create_task(asyncio.to_thread(sys.stdin.read))

    async def keep_asking():
        while not ended.done() and time.monotonic() < deadline:
            # Some outlast the pause before a pod's SIGTERM.
            tokens = 150 if (seed := next(seeds)) % 20 == 0 else 5
            body = request(seed % 50, model="m", stream=True, max_tokens=tokens)
            try:
                async with session.post(URL, json=body) as reply:
                    text = await reply.text()
                if text.count("word") != tokens or not text.endswith("[DONE]\n\n"):
                    failures.append(f"{reply.status}: {text[-200:]}")
            except (aiohttp.ClientError, TimeoutError) as error:
                failures.append(repr(error))

    print("started", flush=True)
    await asyncio.gather(*(keep_asking() for _ in range(16)))
    return {"requests": next(seeds), "failures": failures[:10]}


async def homes(session, model):
    seen = []
    for seed in range(1000, 1040):
        async with session.post(URL, json=request(seed, model=model)) as reply:
            seen.append(reply.headers.get("x-limpet-engine", reply.status))
    return seen


async def main():
    async with aiohttp.ClientSession(headers={"x-api-key": os.environ["KEY"]}) as session:
        print(json.dumps(await globals()[sys.argv[1]](session, *sys.argv[2:])))


asyncio.run(main())
