"""Gives each file in a request the name by which vLLM's caches will know it.

Those caches go by a part's `uuid`, or by a digest of the file if it has none. A name serves two
ends: the file can later be left out, and no other cache group can hit it, since those caches ignore
the salt. So a name is a cryptographic digest of the cache group, the file, and whatever changes how
an engine reads it.

Names are no secret. A client's own `uuid` is digested too, for another purpose, and so no client
can put another file under a name, or ask about a file by its name alone.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from secrets import token_hex
from typing import Any, NamedTuple
from urllib.parse import unquote

from xxhash import xxh3_64_intdigest

from ..http.headers import Priority
from ..media.digest import is_inline
from ..media.hints import RoutingHints, hints_of_document, read_hints
from ..media.multipart import is_form
from ..media.parts import NOT_CONTENT, has_payload, key_of_payload
from ..media.skeleton import Buffer, Skeleton, chunks_of, slot_mark
from ..media.template import File, Fragment, Slot, Template, size_of
from .client import ANONYMOUS
from .scope import UNSCOPED, Scope

# On these routes vLLM reads a part's uuid, and takes a part that has nothing else.
NAMING_ROUTES = ("/v1/chat/completions", "/v1/embeddings", "/v1/responses")

_BY_URL = frozenset({"image_url", "video_url", "audio_url"})
_FILES = _BY_URL | {"input_audio"}
_SOURCES = _FILES | {"image_pil", "image_embeds", "audio_embeds", "video_embeds"}
_TYPES = _SOURCES | {"input_image"}
_HOLD_PARTS = ("content", "output")  # the fields of a message and of a tool result
_VIDEO_WITH_SOUND = {"video_embeds", "audio_embeds"}
_READING_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs")
_NO_OPTIONS = [None, None, None]  # neither a cache salt nor either of those
_EVERYONE = Scope(ANONYMOUS.name, UNSCOPED, Priority.NORMAL, is_alone=True)
# The fields that hold a client's own names, or an escaped letter, which could spell one.
_MAY_HOLD_NAMES = re.compile(rb'"uuid"|"mm_hashes"|\\u00[5-7]')
_LEAVES_ITS_FOLDER = re.compile(r"(^|[/\\])\.\.([/\\;?#]|$)")


class MediaNamer:
    """Edits one parsed request in place, and then writes it out as a template.

    `immutable_urls` are the starts of URLs whose content never changes.
    """

    def __init__(
        self, scope: Scope, skeleton: Skeleton, route: str, immutable_urls: Sequence[str]
    ) -> None:
        self.files: list[File] = []  # those that may be left out
        self.has_media = False
        self.has_own_names = False
        self.has_one_time_names = False
        self._scope = scope
        self._skeleton = skeleton
        self._route = route
        self._immutable_urls = tuple(immutable_urls)
        self._slots: list[Slot] = []
        self._options: list[object] = []
        self._may_leave_out = False

    def name(self, document: dict[str, Any], salt: object) -> None:
        """Raises ValueError for a part that engines would read in different ways."""
        self._options = [salt, *map(document.get, _READING_OPTIONS)]
        # vLLM replays a stored response's input later, when its cache may have lost the file.
        is_stored = self._route == "/v1/responses" and document.get("store") is not False
        self._may_leave_out = self._route in NAMING_ROUTES and not is_stored
        for part in _parts(document):
            self._name_part(part)
        match document.get("features"):
            case {"mm_hashes": dict(by_modality)}:  # the token API's names for rendered media
                self.has_own_names = True
                for modality, hashes in by_modality.items():
                    if type(hashes) is list:
                        by_modality[modality] = list(map(self._own_name, hashes))

    def template_of(self, document: dict[str, Any], *, is_needed: bool) -> Template:
        pieces = self._skeleton.dump(document, self._slots)
        return Template(self._skeleton.body, pieces, is_needed, self.has_own_names, self._slots)

    def _name_part(self, part: dict[str, Any]) -> None:
        kind = _kind(part)
        sources = {name: part[name] for name in sorted(_SOURCES & part.keys())}
        if kind in _BY_URL and "url" in part:  # The token API puts the URL in the part itself.
            sources["url"] = part["url"]
        payloads = [name for name, source in sources.items() if has_payload(source)]
        # Once a part has a uuid, vLLM ignores its type and takes the first source that it finds.
        # So only a part whose type names its one source reads the same with a name as without.
        field = "image_url" if kind == "input_image" else kind or next(iter(sources))
        is_plain = field in _FILES and payloads == [field] == list(sources)

        if part.get("uuid") is not None:
            self.has_media = self.has_own_names = True
            part["uuid"] = self._own_name(part["uuid"])
            if is_plain:
                self._add_slot(part, field, own_name=part.pop("uuid"))
        elif payloads and (kind is None or kind in _TYPES):
            self.has_media = True
            if self._scope.needs_isolation:
                self._isolate(part, sources, payloads, field if is_plain else None)
            elif is_plain and self._route in NAMING_ROUTES and self._is_lasting(part[field], field):
                self._add_slot(part, field)

    def _isolate(
        self, part: dict[str, Any], sources: dict[str, Any], payloads: list[str], field: str | None
    ) -> None:
        """Gives the part a name on any engine and any route, however odd its shape."""
        if len(payloads) > 1 and set(payloads) != _VIDEO_WITH_SOUND:
            raise ValueError("one of its parts holds several kinds of media")
        for name in sources.keys() - payloads:
            del part[name]
        if all(self._is_lasting(part[name], name) for name in payloads):
            self._add_slot(part, payloads[0], is_plain=field is not None)
        else:
            # What a URL holds may change, so a lasting name could give a wrong answer.
            self.has_one_time_names = True
            part["uuid"] = token_hex(32)

    def _add_slot(
        self, part: dict[str, Any], field: str, own_name: str | None = None, is_plain: bool = True
    ) -> None:
        skeleton = self._skeleton
        part.pop("uuid", None)  # It may be there as a null.
        source = part[field]
        value: list[Fragment] = skeleton.dump(source)
        # The name does not depend on the API's wrapping, so one file has one name on every route.
        inner = "data" if field == "input_audio" else "url"
        payload = source.get(inner) if type(source) is dict and inner in source else source
        others = {name: part[name] for name in part if name not in (field, "type")}
        if payload is not source and len(source) > 1:
            others |= {f".{name}": source[name] for name in source if name != inner}
        context = self._context_of(field, others)
        preamble = self._scope.preamble("file")

        key = None
        if self._may_leave_out and is_plain and type(payload) is str:
            # A long string among the options adds only its length, so it may cause a miss.
            short = [each if type(each) is bytes else b"%d" % size_of([each]) for each in context]
            seed = 0 if own_name else key_of_payload(payload, skeleton)
            key = xxh3_64_intdigest(b"".join((preamble, (own_name or "").encode(), *short)), seed)
            is_url = field in _BY_URL and not is_inline(skeleton.text(payload))
            self.files.append(File(key, field, size_of(value), is_url))
        is_always_named = bool(own_name) or self._scope.needs_isolation
        named_after = preamble, [*context, *skeleton.dump(payload)]
        part[field] = slot_mark(len(self._slots))
        self._slots.append(Slot(field, value, key, is_always_named, own_name, named_after))

    def _context_of(self, field: str, others: dict[str, Any]) -> list[Fragment]:
        """The JSON of all that changes how an engine reads a file, such as its part's `detail`."""
        if (
            not others and self._options == _NO_OPTIONS
        ):  # Most files have none, so skip the encoder.
            return [b'["%b",[],[null,null,null]]' % field.encode()]
        given = sorted(each for each in others.items() if each[1] != "auto")
        return self._skeleton.dump([field, given, self._options])

    def _is_lasting(self, source: object, field: str) -> bool:
        """Whether the same source will always be the same file."""
        if field not in (*_BY_URL, "url"):
            return True
        url = source.get("url") if type(source) is dict else source
        if type(url) is not str:
            return False
        text = self._skeleton.text(url)
        if is_inline(text):
            return True
        if not (isinstance(text, str) and text.startswith(self._immutable_urls)):
            return False
        return not _LEAVES_ITS_FOLDER.search(unquote(text))

    def _own_name(self, given: object) -> str:
        return self._scope.name("uuid", chunks_of(self._skeleton.text(str(given))))


class Unscoped(NamedTuple):
    """A request on a router with no named clients. With no template, its bytes never change."""

    hints: RoutingHints
    template: Template | None = None
    files: Sequence[File] = ()
    hides_names: bool = False  # It may hold a client's own names that the router cannot replace.


def read_unscoped(
    skeleton: Skeleton,
    content_type: str,
    session_id: str | None,
    route: str,
    may_have_vllm: bool,
    immutable_urls: Sequence[str],
) -> Unscoped:
    """Reads the hints and, if the body has files or names, makes its template. It never raises.

    Files alone get no template while the fleet has no vLLM. If one gets the request after all, the
    files go whole and with no name. A client's own names always get one, so they are replaced.
    """
    if is_form(content_type):
        hints = read_hints(skeleton, content_type, session_id)
        return Unscoped(hints, hides_names=hints.is_unread and may_hold_names(skeleton.body))
    try:
        document = skeleton.parse()
        hints = hints_of_document(document, skeleton, session_id)
    except (ValueError, RecursionError):
        hints = read_hints(skeleton, content_type, session_id)
        return Unscoped(hints, hides_names=may_hold_names(skeleton.body))

    has_files = may_have_vllm and bool(hints.media) and route in NAMING_ROUTES
    if not (has_files or may_hold_names(skeleton.structure)):
        return Unscoped(hints)
    if skeleton.is_whole:
        namer = MediaNamer(_EVERYONE, skeleton, route, immutable_urls)
        with suppress(ValueError, RecursionError):
            namer.name(document, document.get("cache_salt"))
            return Unscoped(hints, namer.template_of(document, is_needed=False), namer.files)
    return Unscoped(hints, hides_names=may_hold_names(skeleton.structure))


def may_hold_names(body: Buffer) -> bool:
    """Whether any parser might find a client's own name in it. Python's also reads UTF-16."""
    return b"\0" in body[:4] or bool(_MAY_HOLD_NAMES.search(body))


def _parts(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Finds every object from which an engine may load media, whatever type its parent claims.

    Tool calls and schemas are skipped, since a `uuid` there is the client's own text.
    """
    parts = []
    pending = [value for name, value in document.items() if name not in NOT_CONTENT]
    while pending:
        node = pending.pop()
        if type(node) is dict:
            for name in _HOLD_PARTS:
                if name in node and type(node[name]) is list:
                    pending.append(node[name])
        elif type(node) is list:
            for item in node:
                if type(item) is dict and (not _SOURCES.isdisjoint(item) or _kind(item) in _TYPES):
                    parts.append(item)
            pending += node
    return parts


def _kind(part: dict[str, Any]) -> str | None:
    kind = part.get("type")
    return kind if kind is None else str(kind)
