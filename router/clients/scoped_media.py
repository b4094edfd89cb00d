"""Gives each piece of media in a request a name that is its client's own.

vLLM's processor and encoder caches ignore the salt. They go by a part's `uuid`, or by a digest of
the file if it has none. So every part must carry a uuid that no other group can come up with.
"""

from collections.abc import Iterator
from secrets import token_hex
from typing import Any

from ..media.digest import is_inline
from ..media.parts import NOT_CONTENT, has_payload
from ..media.skeleton import Skeleton, chunks_of
from .scope import Scope

_BY_URL = frozenset({"image_url", "video_url", "audio_url"})
_SOURCES = _BY_URL | {"input_audio", "image_pil", "image_embeds", "audio_embeds", "video_embeds"}
_TYPES = _SOURCES | {"input_image"}
_HOLD_PARTS = ("content", "output")  # the fields of a message and of a tool result
_VIDEO_WITH_SOUND = {"video_embeds", "audio_embeds"}


class MediaScoper:
    """Sets the uuids in one parsed request, in place, and notes what kinds of media it found."""

    def __init__(self, scope: Scope, skeleton: Skeleton, salt: object) -> None:
        self.has_media = False
        self.has_one_time_names = False
        self._scope = scope
        self._skeleton = skeleton
        self._salt = salt

    def scope(self, document: dict[str, Any]) -> None:
        """Raises ValueError for a part that engines would read in different ways."""
        for part in _parts(document):
            self._scope_part(part)
        match document.get("features"):
            case {"mm_hashes": dict(by_modality)}:  # the token API's names for rendered media
                for modality, hashes in by_modality.items():
                    if type(hashes) is list:
                        by_modality[modality] = list(map(self._own_name, hashes))

    def _scope_part(self, part: dict[str, Any]) -> None:
        if part.get("uuid") is not None:
            self.has_media = True
            part["uuid"] = self._own_name(part["uuid"])
            return
        sources = {name: part[name] for name in sorted(_SOURCES & part.keys())}
        kind = _kind(part)
        if kind in _BY_URL and "url" in part:  # The token API puts the URL in the part itself.
            sources[f"{kind} of a flat part"] = part["url"]
        payloads = {name: source for name, source in sources.items() if has_payload(source)}
        if not payloads or not (kind is None or kind in _TYPES):
            return
        self.has_media = True
        if not self._scope.needs_isolation:
            return
        # Once a part has a uuid, vLLM ignores its type and takes the first source that it finds.
        if len(payloads) > 1 and payloads.keys() != _VIDEO_WITH_SOUND:
            raise ValueError("one of its parts holds several kinds of media")
        for name in sources.keys() - payloads.keys():
            part.pop(name, None)
        part["uuid"] = self._name_of_payloads(payloads)

    def _name_of_payloads(self, payloads: dict[str, Any]) -> str:
        for name, source in payloads.items():
            if name.partition(" ")[0] in _BY_URL:
                url = source.get("url") if type(source) is dict else source
                payloads[name] = url
                if not (type(url) is str and is_inline(self._skeleton.text(url))):
                    # What a URL holds may change, so a lasting name could give a wrong answer.
                    self.has_one_time_names = True
                    return token_hex(32)
        return self._scope.name("file", self._skeleton.dump([self._salt, payloads]))

    def _own_name(self, given: object) -> str:
        return self._scope.name("uuid", chunks_of(self._skeleton.text(str(given))))


def _parts(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields every object from which an engine may load media, whatever type its parent claims.

    Tool calls and schemas are skipped, since a `uuid` there is the client's own text.
    """
    pending = [value for name, value in document.items() if name not in NOT_CONTENT]
    while pending:
        node = pending.pop()
        if type(node) is dict:
            pending += (held for name in _HOLD_PARTS if type(held := node.get(name)) is list)
        elif type(node) is list:
            for item in node:
                if type(item) is dict and (_kind(item) in _TYPES or _SOURCES & item.keys()):
                    yield item
            pending += node


def _kind(part: dict[str, Any]) -> str | None:
    kind = part.get("type")
    return kind if kind is None else str(kind)
