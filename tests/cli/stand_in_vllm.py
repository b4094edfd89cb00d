"""Stands in for the `vllm` command: records how it was started, then answers like a server."""

import argparse
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        adapters = ({"id": name, "parent": self.server.model} for name in self.server.adapters)
        self.answer({"object": "list", "data": [{"id": self.server.model}, *adapters]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        if "lora_name" in request:
            self.server.adapters ^= {request["lora_name"]}
        if self.path != "/v1/chat/completions":
            return self.answer({})
        if request.get("model") != self.server.model:
            return self.send_error(404)
        message = {"role": "assistant", "content": f"GPU {os.environ['CUDA_VISIBLE_DEVICES']}"}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        time.sleep(request.get("seconds", 0))  # as if it were writing
        usage = {"prompt_tokens": 10_000 if "image_url" in str(request) else 9}
        return self.answer({"model": self.server.model, "choices": [choice], "usage": usage})

    def answer(self, reply):
        key = os.environ.get("VLLM_API_KEY")
        is_guarded = key and self.path.startswith("/v1")
        is_refused = is_guarded and self.headers["Authorization"] != f"Bearer {key}"
        body = json.dumps({"error": "Unauthorized"} if is_refused else reply).encode()
        self.send_response(401 if is_refused else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser(prog="vllm")
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--limit-mm-per-prompt", type=json.loads)
    parser.add_argument("--max-model-len", type=int)
    options, _ = parser.parse_known_args()
    worker = subprocess.Popen(["sleep", "120"])  # like vLLM's, it outlives a killed server
    record = {"arguments": sys.argv[1:], "environment": dict(os.environ), "worker": worker.pid}
    Path(os.environ["RECORDS"], f"{os.getpid()}.json").write_text(json.dumps(record))
    server = ThreadingHTTPServer((options.host, options.port), Handler)
    server.model, server.adapters = options.model, set()
    server.serve_forever()


if __name__ == "__main__":
    main()
