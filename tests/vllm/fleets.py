"""Real vLLM servers behind the real `limpet` command, and the requests that the tests send."""

import io
import os
import random
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress

import openai
from PIL import Image

from tests.bodies import image_part, user
from tests.cli.process import eventually, free_port, get
from tests.scraping import total

# The defaults are quick on one core. Float32 keeps an answer the same, cached or not.
MODEL = os.environ.get("TEST_VLLM_MODEL", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
FLAGS = shlex.split(
    os.environ.get(
        "TEST_VLLM_FLAGS",
        "--dtype float32 --max-model-len 2048 --enforce-eager --block-size 32 "
        "--mm-processor-kwargs '{\"do_image_splitting\": false}'",
    )
)
# Only a CPU build reads this. Without it, the ranks of one server each claim most of the memory.
VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": os.environ.get("VLLM_CPU_KVCACHE_SPACE", "1")}
VARIABLES["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
VARIABLES["VLLM_SERVER_DEV_MODE"] = "1"  # for /sleep

SEATS = 4
ENGINES = ("engine-0", "engine-1")
QUESTION = "What colour is this?"


def picture(seed, colour=None):
    colour = colour or tuple(random.Random(seed).randbytes(3))
    Image.new("RGB", (96, 96), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def client(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def ask(url, *parts, tokens=4, key="none", **options):
    """A raw reply, which has the headers. `.parse()` gives exactly `tokens` tokens."""
    return client(url, key).chat.completions.with_raw_response.create(
        model=MODEL,
        messages=[user(*(image_part(p) if isinstance(p, bytes) else p for p in parts))],
        max_tokens=tokens,
        temperature=0,
        extra_body={"ignore_eos": True},
        **options,
    )


def embed(url, part):
    body = {"model": "thin", "messages": [user(part, QUESTION)], "encoding_format": "float"}
    return client(url).post("/embeddings", cast_to=object, body=body)["data"][0]["embedding"]


def engine_of(reply):
    return reply.headers["x-limpet-engine"]


def metric(url, name, key=None, **labels):
    status, text = get(f"{url}/metrics", key)
    assert status == 200
    return total(text, name, **labels)


@contextmanager
def vllm_serve(model, *flags, port=None):
    """Yields the URL of one `vllm serve`, once it is healthy."""
    port = port or free_port()
    command = ["vllm", "serve", model, *flags, "--host", "127.0.0.1", "--port", str(port)]
    url = f"http://127.0.0.1:{port}"
    process = subprocess.Popen(command, env=os.environ | VARIABLES, start_new_session=True)

    def is_healthy():
        assert process.poll() is None, "vLLM could not start"
        return get(f"{url}/health")[0] == 200

    try:
        eventually(is_healthy, timeout=800)
        yield url
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
