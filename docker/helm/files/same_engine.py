"""`helm test`: asks twice about a new picture, and fails unless one engine answers both times."""

import json
import os
import sys
from urllib.request import Request, urlopen

from limpet.tools.check.pictures import new_picture

router, key = sys.argv[1], os.environ.get("KEY", "none").strip()
headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
with urlopen(Request(f"{router}/v1/models", headers=headers), timeout=30) as reply:
    model = json.load(reply)["data"][0]["id"]

picture = {"type": "image_url", "image_url": {"url": new_picture(224)}}
engines = []
for question in ("What is this?", "Name its brightest colour."):
    message = {"role": "user", "content": [picture, {"type": "text", "text": question}]}
    body = json.dumps({"model": model, "messages": [message], "max_tokens": 4}).encode()
    with urlopen(Request(f"{router}/v1/chat/completions", body, headers), timeout=280) as reply:
        engines.append(reply.headers["x-limpet-engine"])
        print(f"{question} went to {engines[-1]} ({reply.headers['x-limpet-reason']}).")
if engines[0] != engines[1]:
    sys.exit("The second question went to another engine.")
