"""Requests of a given size, in each spelling of base64."""

import json
from base64 import b64encode, encodebytes
from collections.abc import Callable
from random import Random

SPELLINGS: dict[str, Callable[[bytes], bytes]] = {
    "plain": b64encode,
    "escaped /": lambda file: b64encode(file).replace(b"/", rb"\/"),
    "escaped +": lambda file: b64encode(file).replace(b"+", rb"\u002B"),
    "wrapped": lambda file: encodebytes(file).replace(b"\n", rb"\n"),
}


def chat_body(
    seed: int, megabytes: float = 0, images: int = 1, spelling: str = "plain", stream: bool = False
) -> bytes:
    """`megabytes` of base64 in all, shared between the images."""
    rng, images = Random(seed), images if megabytes else 0
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,%b"}}
    text = {"type": "text", "text": f"What is the total on invoice {seed}?"}
    message = {"role": "user", "content": [*[image] * images, text]}
    template = json.dumps({"model": "idle", "messages": [message], "stream": stream}).encode()
    files = (rng.randbytes(int(megabytes * 750_000 / images)) for _ in range(images))
    return template % tuple(map(SPELLINGS[spelling], files))
