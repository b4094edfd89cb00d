"""Splits a `multipart/form-data` body in place. Its boundary is new each time, its file is not."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .skeleton import Buffer

MAX_FIELDS = 256
_MAX_FIELD_HEADERS = 8192
_BOUNDARY = re.compile(r'boundary=(?:"([^"]+)"|([^;\s]+))', re.IGNORECASE)
_NAME = re.compile(rb'[;\s]name="?([^";\r\n]*)', re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Field:
    """One field of a form. Its content is a view of the body, not a copy."""

    name: bytes
    is_file: bool
    content: memoryview


def split_form(body: Buffer, content_type: str) -> Iterator[Field]:
    boundary = _BOUNDARY.search(content_type)
    if boundary is None:
        return
    delimiter = b"\r\n--" + (boundary[1] or boundary[2]).encode(errors="surrogateescape")
    position = body.find(delimiter[2:], 0)
    for _ in range(MAX_FIELDS if position >= 0 else 0):
        blank_line = body.find(b"\r\n\r\n", position, position + _MAX_FIELD_HEADERS)
        if blank_line < 0 or (end := body.find(delimiter, blank_line)) < 0:
            return
        headers = bytes(body[position:blank_line])
        if name := _NAME.search(headers):
            yield Field(name[1], b"filename" in headers, memoryview(body)[blank_line + 4 : end])
        position = end + 2
