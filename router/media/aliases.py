"""Puts a model's real name in place of its alias, and leaves every other byte of a body alone."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

from .multipart import is_form, split_form
from .skeleton import Buffer, Skeleton

_JSON_FIELD = re.compile(rb'"model"\s*:\s*"((?:[^"\\]|\\.){1,4096}+)"')
_MOST_TRIED = 8  # places, since each try parses the body again


def resolve_alias(
    skeleton: Skeleton, content_type: str, aliases: Mapping[str, str]
) -> bytes | None:
    """The new body, or None if it names no alias. Raises ValueError if that cannot be replaced.

    The name may stand in several places, such as `metadata`. The right one is that which changes
    the model that a parser finds.
    """
    if (alias := _model_of(skeleton, content_type)) not in aliases:
        return None
    body, model, in_form = memoryview(skeleton.body), aliases[alias], is_form(content_type)
    written = (model if in_form else json.dumps(model)[1:-1]).encode()
    for start, end in islice(_places_of(alias, skeleton.body, in_form), _MOST_TRIED):
        renamed = b"".join((body[:start], written, body[end:]))
        if _model_of(Skeleton(renamed), content_type) == model:
            return renamed
    raise ValueError("its `model` cannot be told from its other fields")


def _places_of(alias: str, body: Buffer, in_form: bool) -> Iterator[tuple[int, int]]:
    if in_form:
        fields = re.finditer(rb"\r\n\r\n(%b)\r\n--" % re.escape(alias.encode()), body)
        yield from (found.span(1) for found in fields)
        return
    for found in _JSON_FIELD.finditer(body):
        with suppress(ValueError):
            if json.loads(b'"%b"' % found[1]) == alias:
                yield found.span(1)


def _model_of(skeleton: Skeleton, content_type: str) -> str:
    """Empty if it names none, or cannot be read."""
    with suppress(ValueError):
        if is_form(content_type):
            fields = split_form(skeleton.body, content_type).fields
            return b"".join(each.content for each in fields if each.name == b"model").decode()
        if isinstance(model := skeleton.parse().get("model"), str):
            return model
    return ""
