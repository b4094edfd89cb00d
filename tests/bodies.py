"""Request bodies for tests."""

import base64
import json
import random
import struct


def image(seed, size=300):
    """Bytes that stand for a file. The router never looks inside one."""
    return random.Random(seed).randbytes(size)


def png(tokens, name):
    """The header of an image that is priced at about so many tokens."""
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 28, 28 * tokens) + name.encode()


def b64(content):
    return base64.b64encode(content).decode()


def data_url(content):
    return f"data:image/png;base64,{b64(content)}"


def at(url, kind="image"):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def image_part(content):
    return at(data_url(content))


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def chat(*images, text="What is this?", **fields):
    return {"model": "m", "messages": [user(*map(image_part, images), text)], **fields}


def encode(document):
    return json.dumps(document).encode()
