"""The routes that take a form. A line gives its file as `file_url`, as for `vllm run-batch`."""

import json
import mimetypes
from base64 import b64decode
from typing import Any

from aiohttp import FormData

from .errors import BadLine

FORM_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")


def check_form(body: dict[str, Any]) -> None:
    if not str(body.get("file_url")).startswith("data:"):
        raise BadLine("this route needs a file_url that is a path or a data URL")


def as_form(body: dict[str, Any]) -> FormData:
    form = FormData()
    for name, value in body.items():
        if name == "file_url":
            header, _, data = value.partition(",")
            kind = header.removeprefix("data:").partition(";")[0] or "application/octet-stream"
            filename = f"audio{mimetypes.guess_extension(kind) or ''}"
            try:
                form.add_field("file", b64decode(data), content_type=kind, filename=filename)
            except ValueError:
                raise BadLine("its file_url is not valid base64") from None
        elif value is not None:
            for item in value if isinstance(value, list) else [value]:
                text = item if isinstance(item, str) else json.dumps(item)
                form.add_field(f"{name}[]" if isinstance(value, list) else name, text)
    return form
