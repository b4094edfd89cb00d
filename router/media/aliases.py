"""Replaces an alias in a body with the real model's name, and leaves every other byte alone."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from .multipart import is_form, split_form
from .skeleton import Buffer, Skeleton

# JSON may spell any letter of a key as an escape.
_MODEL_KEY = "".join(rf"(?:{letter}|\\u(?i:{ord(letter):04x}))" for letter in "model")
_JSON_FIELD = re.compile(rf'"{_MODEL_KEY}"\s*:\s*"((?:[^"\\]|\\.){{1,4096}}+)"'.encode())

ByteRange = tuple[int, int]


def model_of(skeleton: Skeleton, content_type: str) -> str:
    """The model that the body names, or an empty string if it names none or cannot be read."""
    with suppress(ValueError):
        if is_form(content_type):
            fields = split_form(skeleton.body, content_type).fields
            return b"".join(each.content for each in fields if each.name == b"model").decode()
        if isinstance(model := skeleton.parse().get("model"), str):
            return model
    return ""


def rename_model(body: Buffer, content_type: str, old: str, new: str) -> bytes:
    """Returns the body with its model, `old`, replaced. Raises ValueError if that is not found."""
    in_form = is_form(content_type)
    places = list(_places_of(old, body, in_form))
    if len(places) > 1:
        # The name also stands elsewhere, as in each message of a history. With every place
        # replaced by its number, a single parse tells which of them is the request's own.
        numbered = _replace(body, {place: b"%d" % n for n, place in enumerate(places)})
        number = model_of(Skeleton(numbered), content_type)
        places = [place for n, place in enumerate(places) if str(n) == number]
    if not places:
        raise ValueError("its `model` cannot be replaced. Send it as UTF-8")
    return _replace(body, {places[0]: (new if in_form else json.dumps(new)[1:-1]).encode()})


def _places_of(name: str, body: Buffer, in_form: bool) -> Iterator[ByteRange]:
    plain = name.encode(errors="surrogatepass")
    if in_form:
        fields = re.finditer(rb"\r\n\r\n(%b)\r\n--" % re.escape(plain), body)
        yield from (found.span(1) for found in fields)
        return
    for found in _JSON_FIELD.finditer(body):
        with suppress(ValueError):
            if found[1] == plain or json.loads(b'"%b"' % found[1]) == name:
                yield found.span(1)


def _replace(body: Buffer, texts: dict[ByteRange, bytes]) -> bytes:
    view = memoryview(body)
    pieces: list[bytes | memoryview] = []
    position = 0
    for (start, end), text in texts.items():
        pieces += view[position:start], text
        position = end
    return b"".join((*pieces, view[position:]))
