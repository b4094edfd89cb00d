"""Stands in for the `vllm` command: records how it was started, then answers like a server."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/weight_info":
            return self.answer({"weight_version": self.server.version})
        adapters = ({"id": name, "parent": self.server.model} for name in self.server.adapters)
        base = {"id": self.server.model, "owned_by": "vllm"}
        return self.answer({"object": "list", "data": [base, *adapters]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        if "lora_name" in request:
            self.server.adapters ^= {request["lora_name"]}
        if self.path == "/update_weights":
            self.server.weights = request["update_info"]
        if self.path == "/update_weight_version":
            self.server.version = request["new_version"]
        if self.server.crashes_on and self.server.crashes_on in json.dumps(request):
            print("RuntimeError: CUDA out of memory", flush=True)
            os._exit(1)
        if self.server.fails_with:
            return self.send_error(self.server.fails_with)
        if self.path != "/v1/chat/completions":
            return self.answer({})
        if request.get("model") != self.server.model:
            return self.send_error(404)
        message = {"role": "assistant", "content": f"GPU {os.environ['CUDA_VISIBLE_DEVICES']}"}
        if wanted := request.get("response_format"):
            fields = wanted["json_schema"]["schema"]["properties"]
            message["content"] = json.dumps(dict.fromkeys(fields, message["content"]))
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        time.sleep(request.get("seconds", self.server.seconds))  # as if it were writing
        usage = {"prompt_tokens": 10_000 if "image_url" in str(request) else 9}
        reply = {"model": self.server.model, "choices": [choice], "usage": usage}
        self.answer(reply | {"weights": self.server.weights})
        return self.server.shutdown() if request.get("then_linger") else None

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
    parser.add_argument("--served-model-name")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--limit-mm-per-prompt", type=json.loads)
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--crashes-on", help="Exits on a request that holds this text.")
    parser.add_argument("--fails-with", type=int, help="Gives each request this status.")
    parser.add_argument("--hangs", action="store_true")
    parser.add_argument("--broken-gpu", help="Cannot start there.")
    parser.add_argument("--loads-until", help="Starts once this file exists, with -GPU added.")
    options, _ = parser.parse_known_args()
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if options.broken_gpu == gpu:
        sys.exit("RuntimeError: this GPU is broken")
    while options.loads_until and not Path(f"{options.loads_until}-{gpu}").exists():
        time.sleep(0.02)
    worker = subprocess.Popen(["sleep", "120"])  # like vLLM's, it outlives a killed server
    record = {"arguments": sys.argv[1:], "environment": dict(os.environ), "worker": worker.pid}
    Path(os.environ["RECORDS"], f"{os.getpid()}.json").write_text(json.dumps(record))
    server = ThreadingHTTPServer((options.host, options.port), Handler)
    server.model, server.adapters = options.served_model_name or options.model, set()
    server.weights = "checkpoint"
    server.version = "default"
    server.crashes_on = options.crashes_on
    server.seconds = 120 if options.hangs else 0
    server.fails_with = options.fails_with
    server.serve_forever()
    # Like a vLLM whose shutdown waits for a stuck handler.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    server.server_close()
    time.sleep(120)


if __name__ == "__main__":
    main()
