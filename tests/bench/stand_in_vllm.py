"""Stands in for `vllm serve`, with or without data-parallel ranks, and records what it is sent."""

import argparse
import fcntl
import json
import os
import sys
from hashlib import sha256
from itertools import cycle
from pathlib import Path

from aiohttp import web

PROMPT_TOKENS, IMAGE_TOKENS = 100, 80


def read(body):
    """Returns a digest of the last message's files, and its question."""
    *files, question = body["messages"][-1]["content"]
    urls = "".join(file[file["type"]]["url"] for file in files)
    return sha256(urls.encode()).hexdigest(), question["text"]


def logprobs(page, error=0):
    return {"content": [{"logprob": -int(page[:4], 16) + error}]}


def whole_answer(text, page):
    choice = {"message": {"content": text}, "logprobs": logprobs(page)}
    return {"choices": [choice], "usage": {"prompt_tokens": PROMPT_TOKENS}}


def run_batch():
    if os.environ.get("VLLM_MEDIA_CONNECTOR") == "limpet" or "--middleware" in str(sys.argv):
        sys.exit("run-batch takes no middleware, and so has no such connector")
    given, written = (sys.argv[sys.argv.index(flag) + 1] for flag in ("-i", "-o"))
    print(f"Reading batch from {given}...", flush=True)
    with open(given) as requests, open(written, "w") as results:
        for line in map(json.loads, requests):
            page, question = read(line["body"])
            line |= {"response": {"body": whole_answer(page[:8] + question, page)}, "error": None}
            print(json.dumps(line), file=results)
    print(f"Writing outputs to local file {written}")


class Server:
    def __init__(self, ranks, log):
        self.log, self.turns = log, cycle(range(ranks))
        self.images = [set() for _ in range(ranks)]
        self.answered, self.cached = [0] * ranks, [0] * ranks

    async def chat(self, request):
        body = await request.json()
        if '"uuid"' in json.dumps(body) and "base64" not in json.dumps(body["messages"][-1]):
            return web.json_response({"error": {"message": "No file was sent."}}, status=400)
        page, question = read(body)
        asked = request.headers.get("X-data-parallel-rank")
        rank = int(asked or next(self.turns))
        self.answered[rank] += 1
        self.cached[rank] += IMAGE_TOKENS * (page in self.images[rank])
        self.images[rank].add(page)
        print(json.dumps([asked, page, question]), file=self.log, flush=True)

        is_odd = len(self.images) > 1 and "week 3:" in question
        text = "odd" if is_odd else page[:8] + question
        if not body.get("stream"):
            return web.json_response(whole_answer(text, page))
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": body["max_tokens"]}
        error = 0.02 if is_odd else 0.001 * rank
        choice = {"delta": {"content": text}, "logprobs": logprobs(page, error)}
        events = [{"choices": [choice]}, {"choices": [], "usage": usage}]
        stream = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, events), "[DONE]"])
        return web.Response(text=stream, content_type="text/event-stream")

    async def metrics(self, _):
        counters = {"request_success": self.answered, "prompt_tokens_cached": self.cached}
        lines = (
            f'vllm:{name}_total{{engine="{rank}"}} {value}\n'
            for name, values in counters.items()
            for rank, value in enumerate(values)
        )
        size = 'vllm:cache_config_info{engine="0",kv_cache_size_tokens="100"} 1\n'
        return web.Response(text="".join(lines) + size)

    async def reset(self, _):
        for images in self.images:
            images.clear()
        return web.json_response({"success": True})

    async def models(self, _):
        model = {"id": "eye", "object": "model", "owned_by": os.environ.get("OWNER", "stand-in")}
        return web.json_response({"object": "list", "data": [model]})


def main():
    parser = argparse.ArgumentParser(prog="vllm")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--data-parallel-size", type=int, default=1)
    options, _ = parser.parse_known_args()
    ranks, records = options.data_parallel_size, Path(os.environ["RECORDS"])
    if ranks > 1 and os.environ.get("DP_FAILS"):
        sys.exit("no memory for the ranks")

    with (records / "gpus").open("w") as gpus, (records / f"{options.port}.log").open("w") as log:
        # Fails if a server of the other fleet is still running.
        fcntl.flock(gpus, (fcntl.LOCK_EX if ranks > 1 else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        start = {"arguments": sys.argv[1:], "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}
        print(json.dumps(start), file=log, flush=True)
        server, app = Server(ranks, log), web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", server.chat)
        app.router.add_get("/metrics", server.metrics)
        app.router.add_get("/health", server.models)
        app.router.add_get("/v1/models", server.models)
        if os.environ.get("VLLM_SERVER_DEV_MODE") == "1" and "NO_RESET" not in os.environ:
            app.router.add_post("/reset_{cache}", server.reset)
        web.run_app(app, host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    run_batch() if sys.argv[1] == "run-batch" else main()
