"""Splits a `multipart/form-data` body into its fields, without copying them.

Servers disagree on how to read a form that is at all unusual, so such a form counts as unreadable.
"""

import re
from dataclasses import dataclass

from .skeleton import Buffer

MAX_FIELDS = 256
_MAX_FIELD_HEADERS = 8192
_BOUNDARY = re.compile(r'boundary=(?:"([^"\\]+)"|([^;\s"]+))', re.IGNORECASE)
_DISPOSITION = re.compile(rb"\r\ncontent-disposition:([^\r\n]*)(?:\r\n[^ \t]|$)", re.IGNORECASE)
_ANY_NAME = re.compile(rb"\bname\b", re.IGNORECASE)
_NAME = re.compile(rb'; ?name=("?)([^"\\;\s]*)\1(?:;|$)', re.IGNORECASE)
_PLAIN_FILENAME = re.compile(rb'; ?filename="[^"\\;]*"', re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Field:
    """One field of a form. Its content is a view of the body, not a copy."""

    name: bytes
    is_file: bool
    content: memoryview


@dataclass(frozen=True, slots=True)
class Form:
    """A form's fields, and the line that comes before each."""

    delimiter: bytes
    fields: list[Field]


def is_form(content_type: str) -> bool:
    return content_type[:10].lower() == "multipart/"


def split_form(body: Buffer, content_type: str) -> Form:
    """Raises ValueError unless every server would find the same fields."""
    if len(boundaries := _BOUNDARY.findall(content_type)) != 1:
        raise ValueError("its Content-Type must give one boundary")
    form = Form(b"--" + "".join(boundaries[0]).encode(errors="surrogateescape"), [])
    position = 2 if body.startswith(b"\r\n") else 0
    if not body.startswith(form.delimiter, position):
        raise ValueError("it does not begin with its boundary")
    position += len(form.delimiter)
    while not body.startswith(b"--", position):
        blank_line = body.find(b"\r\n\r\n", position, position + _MAX_FIELD_HEADERS)
        end = body.find(b"\r\n" + form.delimiter, position)
        if not (0 < blank_line < end and body.startswith(b"\r\n", position)):
            raise ValueError("a field is cut short")
        if len(form.fields) == MAX_FIELDS:
            raise ValueError(f"it has over {MAX_FIELDS} fields")
        content = memoryview(body)[blank_line + 4 : end]
        form.fields.append(_read_field(bytes(body[position:blank_line]), content))
        position = end + 2 + len(form.delimiter)
    if body.find(form.delimiter, position) >= 0:
        raise ValueError("it goes on after its last boundary")
    return form


def _read_field(headers: bytes, content: memoryview) -> Field:
    found = _DISPOSITION.search(headers)
    if found and headers.lower().count(b"content-disposition") == 1:
        disposition = _PLAIN_FILENAME.sub(b"", found[1])
        if (name := _NAME.search(disposition)) and len(_ANY_NAME.findall(disposition)) == 1:
            return Field(name[2], b"filename" in found[1], content)
    raise ValueError("a field does not have one plain name")
