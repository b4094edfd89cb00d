"""Finds where a request names a file, in any API's shape, and puts the file or its pages there."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from limpet.router.media.parts import NOT_CONTENT, has_payload

from .errors import BadLine
from .file_types import Medium

FILE_URL = re.compile(r"\s*file:", re.IGNORECASE)
# The base64 of "%PDF-" begins with these letters.
INLINE_PDF = re.compile(r"(data:[^,]{0,200};base64,)?(?=JVBERi[0-3])")

_URL = re.compile(r"\s*(data:|(?!file:)[a-z][a-z0-9+.-]+://)", re.IGNORECASE)
_REMOTE_PDF = re.compile(r"https?://[^?#]*/[^?#]*\.pdf(#.*)?\Z", re.IGNORECASE)
_LONGEST_PATH = 1024  # a longer text is bare base64, which llama.cpp takes
# The fields that may hold a path, each with what it needs. None stands for any file.
_NEEDS = {
    "image_url": Medium.PICTURE,
    "video_url": Medium.VIDEO,
    "audio_url": Medium.SOUND,
    "file_url": None,
}
_SIGNS_OF_A_FILE = frozenset({*_NEEDS, "source", "file", "file_data", "file_id"})
# The part that holds a document in each API, and the one that holds a picture there.
_PICTURE_PARTS = {"file": "image_url", "input_file": "input_image", "document": "image"}
# An engine may open a path in any of these.
_MEDIA_FIELDS = frozenset(
    {*_NEEDS, "input_audio", "file", "file_data", "image", "video", "audio", "images", "videos"}
    | {"image_data", "video_data", "audio_data"}
)
_SOURCE_FIELDS = ("url", "data", "file_data")
_CONTAINERS = (list, dict)


class Reference(NamedTuple):
    """A path, a file URL or an inline PDF, and where it stands in a body."""

    value: str
    need: Medium | None
    part: dict[str, Any]
    field: str  # of the part
    subfield: str | None  # of that field, if it holds an object

    def put(self, url: str) -> None:
        self._put_in(self.part, url)

    def put_pages(self, urls: Sequence[str], body: dict[str, Any]) -> None:
        """Makes its part the first page's picture, and adds a part for each other page."""
        first, *others = map(self._page, urls)
        if others:
            if "uuid" in self.part:
                raise BadLine("a uuid names one picture. Remove it, or name one page with #page=1")
            parts, place = _place_of(self.part, body)
            parts[place + 1 : place + 1] = others
        self.part.clear()
        self.part.update(first)

    def _page(self, url: str) -> dict[str, Any]:
        kind = _PICTURE_PARTS.get(str(self.part.get("type")))
        if kind == "image_url":
            return {"type": kind, "image_url": {"url": url}}
        if kind == "input_image":
            return {"type": kind, "image_url": url, "detail": "auto"}
        if kind == "image":
            return {"type": kind, "source": _anthropic_source(url)}
        page = dict(self.part)
        self._put_in(page, url)
        return page

    def _put_in(self, part: dict[str, Any], url: str) -> None:
        if self.subfield is None:
            part[self.field] = url
        elif self.field == "source" and ";base64," in url:
            part["source"] = _anthropic_source(url)
        else:
            part[self.field] = {**part[self.field], self.subfield: url}


def stand_in_url(key: int) -> str:
    """Takes a file's place. It goes into the ids of stored results, so it must never change."""
    return f"data:,{key:x}"


def references_in(body: dict[str, Any]) -> list[Reference]:
    """Raises BadLine for a file that is named in a way that no engine takes."""
    found = []
    for part in objects_in(body):
        if _SIGNS_OF_A_FILE.isdisjoint(part):
            continue
        for field, holder in part.items():
            subfield: str | None = None
            if field in _NEEDS:
                need = _NEEDS[field]
                subfield = "url" if type(holder) is dict else None
            elif field == "source" and type(holder) is dict:  # Anthropic's
                need = Medium.PICTURE if part.get("type") == "image" else None
                subfield = "data" if holder.get("type") == "base64" else "url"
            elif field == "file" and type(holder) is dict:
                need = None
                subfield = "file_data"
            elif field == "file_data" and part.get("type") == "input_file":
                need = None
            else:
                if field == "file_id" and holder and part is not body:
                    raise BadLine("no engine can look up a file_id. Give a path or a data URL")
                continue
            if need is None and str(part.get("type")) in _PICTURE_PARTS:
                need = Medium.PICTURE  # since engines take a document only as its pages
            value = holder.get(subfield) if subfield else holder
            if type(value) is str and _is_ours(value, need, may_be_path=subfield != "data"):
                found.append(Reference(value, need, part, field, subfield))
    return found


def _is_ours(value: str, need: Medium | None, *, may_be_path: bool) -> bool:
    """Whether the job must read it, as opposed to leaving it for the engine."""
    if _URL.match(value):
        if need is Medium.PICTURE and _REMOTE_PDF.match(value):
            raise BadLine("no engine takes a PDF by its URL. Download it, and give its path")
    elif may_be_path and 0 < len(value) <= _LONGEST_PATH:
        return need is not None or not INLINE_PDF.match(value)
    return need is not None and INLINE_PDF.match(value) is not None


def objects_in(body: dict[str, Any]) -> list[dict[str, Any]]:
    """Leaves out schemas and tool calls, which can look like media parts and are not."""
    objects = []
    nodes: list[Any] = [body]
    for node in nodes:
        if type(node) is list:
            nodes += node
        elif type(node) is dict and node.get("type") not in ("text", "tool_use"):
            objects.append(node)
            for name, value in node.items():
                if type(value) in _CONTAINERS and name not in NOT_CONTENT:
                    nodes.append(value)
    return objects


def copy_payloads(provider: dict[str, Any], body: dict[str, Any]) -> None:
    """Gives each part of the body that has only a uuid the provider's payload for it."""

    def is_whole(part: dict[str, Any]) -> bool:
        return any(has_payload(part[name]) for name in part.keys() - {"type", "uuid", "detail"})

    named = (part for part in objects_in(provider) if type(part.get("uuid")) is str)
    payloads = {part["uuid"]: part for part in named if is_whole(part)}
    for part in objects_in(body):
        if type(uuid := part.get("uuid")) is str and not is_whole(part):
            part.update(payloads.get(uuid, {}))


def local_file_in(body: dict[str, Any]) -> str | None:
    """A path or a file URL that it has, even in a field that only an engine would open."""
    pending: list[Any] = []
    for part in objects_in(body):
        pending += map(part.get, _MEDIA_FIELDS.intersection(part))
        if type(source := part.get("source")) is dict and source.get("type") != "text":
            pending.append(source)
    while pending:
        match pending.pop():
            case list(items):
                pending += items
            case dict(fields):
                pending += map(fields.get, _SOURCE_FIELDS)
            case str(value) if not _URL.match(value):
                # The base64 of a JPEG also begins with a slash, but it is long and has no dot.
                is_short_path = "/" in value and len(value) <= _LONGEST_PATH
                if is_short_path or "." in value or FILE_URL.match(value):
                    return value
    return None


def _anthropic_source(url: str) -> dict[str, str]:
    kind, _, data = url.removeprefix("data:").partition(";base64,")
    if not data:
        return {"type": "url", "url": url}
    return {"type": "base64", "media_type": kind, "data": data}


def _place_of(part: dict[str, Any], body: dict[str, Any]) -> tuple[list[Any], int]:
    lists = [value for each in objects_in(body) for value in each.values() if type(value) is list]
    for items in lists:
        for place, item in enumerate(items):
            if item is part:
                return items, place
            if type(item) is list:
                lists.append(item)
    raise BadLine("its PDF stands where only one picture fits. Name one page, as with #page=1")
