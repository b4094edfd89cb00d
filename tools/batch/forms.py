"""The routes that take a form. A line gives its file as `file_url`, as for `vllm run-batch`."""

import json
import mimetypes
from base64 import b64decode
from typing import Any

from aiohttp import FormData

from .errors import BadLine
from .file_types import Medium
from .json_text import well_formed
from .media_parts import Reference, references_in

FORM_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")


def references_in_form(body: dict[str, Any]) -> list[Reference]:
    return [each._replace(need=Medium.SOUND) for each in references_in(body)]


def check_form(body: dict[str, Any]) -> None:
    """Takes a body whose path has been replaced by a data URL."""
    url = str(body.get("file_url"))
    if url.startswith(("http://", "https://")):
        raise BadLine("its file_url is not fetched. Download the sound, and give its path")
    if not url.startswith("data:"):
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
                field = f"{name}[]" if isinstance(value, list) else name
                form.add_field(well_formed(field), well_formed(text))
    return form
