"""Finds the media in a parsed request by the shape of its parts, whichever API it is for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .digest import digest_media, digest_text, salted
from .sizes import UNSEEN, Size, size_of_media
from .skeleton import Skeleton

# A field that holds media as a string, as a list of strings, or as an object with a source.
_MEDIA_FIELDS = frozenset(
    {
        *("image_url", "video_url", "audio_url", "input_audio", "file"),  # Chat
        *("image_embeds", "audio_embeds", "video_embeds"),  # vLLM
        *("file_data", "file_url"),  # Responses
        *("image_data", "video_data", "audio_data"),  # SGLang
        "multimodal_data",  # llama.cpp
    }
)
_SOURCES = ("url", "data", "file_data")
_ANTHROPIC_SOURCES = ("base64", "url", "file")
_MEDIA_TYPES = _MEDIA_FIELDS | {"input_image", "input_file", "computer_screenshot", "image"}
_SIGNS_OF_MEDIA = _MEDIA_FIELDS | {"source", "uuid", "file_id"}
_TOP_LEVEL_FIELDS = frozenset({"images", "videos", "audio", "input", "features"})
_CONTAINERS = (list, dict)
# How deeply a payload may be nested in its part. With no bound, the search could be quadratic.
_DEEPEST_PAYLOAD = 4

# Schemas, examples and tool arguments can look like parts, but no engine loads media from them.
NOT_CONTENT = frozenset(
    {"tools", "functions", "tool_calls", "response_format", "metadata", "text"}
    | {"structured_outputs", "guided_json", "output_config", "chat_template_kwargs"}
)


@dataclass(frozen=True, slots=True)
class Media:
    """One image, video, sound or file of a request, known by its key."""

    key: int
    has_uuid: bool = False  # an engine's cache knows it by a name that the request gives
    has_payload: bool = True
    size: Size = UNSEEN


class MediaFinder:
    """Searches one document. It hashes no payload twice, however often it is asked."""

    def __init__(self, skeleton: Skeleton, salt: int | None) -> None:
        self._skeleton = skeleton
        self._salt = salt
        self._by_payload: dict[str, Media] = {}
        self._by_part: dict[int, list[Media]] = {}

    def find_in_request(self, document: dict[str, Any]) -> list[Media]:
        """The media that `find` gives, and those in top-level fields such as `images`."""
        found = self.find(document)
        if _TOP_LEVEL_FIELDS.isdisjoint(document):
            return found
        lists = map(document.get, ("images", "videos", "audio"))  # Cohere's, and /v1/systemone
        holders: list[Any] = [each for each in lists if isinstance(each, list)]
        if isinstance(items := document.get("input"), list):  # SGLang's embeddings
            untyped = (item for item in items if isinstance(item, dict) and "type" not in item)
            holders += (item.get(name) for item in untyped for name in ("image", "video"))
        found += self._media_in(holders)
        match document.get("features"):
            case dict({"mm_hashes": dict(by_modality)}) as features:  # vLLM's token API
                found += (
                    Media(self._key_of_name("uuid", name), True, _is_sent(features, kind, place))
                    for kind, names in by_modality.items()
                    if isinstance(names, list)
                    for place, name in enumerate(names)
                    if isinstance(name, str)
                )
        return found

    def find(self, root: Any) -> list[Media]:
        """The media at or below `root`, in the order of the document."""
        found: list[Media] = []
        pending = [root]
        while pending:
            node = pending.pop()
            if type(node) is list:
                pending += reversed(node)
            elif type(node) is dict and node.get("type") not in ("text", "tool_use"):
                if not _SIGNS_OF_MEDIA.isdisjoint(node) and (media := self.in_part(node)):
                    found += media
                    continue
                for name, value in reversed(node.items()):
                    if type(value) in _CONTAINERS and name not in NOT_CONTENT:
                        pending.append(value)
        return found

    def in_part(self, part: dict[str, Any]) -> list[Media]:
        """The media that this object itself holds, and not those of the objects inside it."""
        if _SIGNS_OF_MEDIA.isdisjoint(part):
            return []
        if id(part) not in self._by_part:  # the document outlives the finder, so an id is safe
            self._by_part[id(part)] = self._read_part(part)
        return self._by_part[id(part)]

    def _read_part(self, part: dict[str, Any]) -> list[Media]:
        holders = [value for name, value in part.items() if name in _MEDIA_FIELDS]
        source = part.get("source")
        if isinstance(source, dict) and _kind(source) in _ANTHROPIC_SOURCES:
            holders.append(source)
        if not holders and _kind(part) not in _MEDIA_TYPES:
            return []
        if isinstance(uuid := part.get("uuid"), str):
            size = next((media.size for media in self._media_in(holders)), UNSEEN)
            return [
                Media(self._key_of_name("uuid", uuid), True, any(map(has_payload, holders)), size)
            ]
        if "file_id" in part:
            holders.append({"file_id": part["file_id"]})
        return list(self._media_in(holders))

    def _key_of_name(self, kind: str, name: str) -> int:
        return salted(digest_text(kind, self._skeleton.text(name)), self._salt)

    def _media_in(self, holders: Iterable[Any], depth: int = 0) -> Iterator[Media]:
        for holder in holders if depth <= _DEEPEST_PAYLOAD else ():
            match holder:
                case str(payload) if payload:
                    if payload not in self._by_payload:
                        text = self._skeleton.text(payload)
                        key = salted(key_of_payload(payload, self._skeleton), self._salt)
                        size = self._skeleton.media_sizes.get(payload) or size_of_media(text)
                        self._by_payload[payload] = Media(key, size=size)
                    yield self._by_payload[payload]
                case list(batch):
                    yield from self._media_in(batch, depth + 1)
                case {"file_id": str(file_id)}:
                    yield Media(self._key_of_name("file", file_id))
                case {"image_embeds": embeddings}:
                    yield from self._media_in([embeddings], depth + 1)
                case dict(fields):
                    yield from self._media_in(map(fields.get, reversed(_SOURCES)), depth + 1)


def key_of_payload(payload: str, skeleton: Skeleton) -> int:
    if payload not in skeleton.media_keys:
        skeleton.media_keys[payload] = digest_media(skeleton.text(payload))
    return skeleton.media_keys[payload]


def has_payload(holder: Any) -> bool:
    """vLLM takes `null`, `{}` and `{"url": null}` alike for a part that leaves its payload out."""
    if isinstance(holder, dict):
        return any(value for name, value in holder.items() if name not in ("detail", "format"))
    return bool(holder)


def _is_sent(features: dict[str, Any], modality: str, place: int) -> bool:
    """Whether a token API item has its tensors or their address. If not, it must be cached."""
    for name in ("kwargs_data", "kwargs_refs", "mm_metadata"):
        items = by_kind.get(modality) if isinstance(by_kind := features.get(name), dict) else None
        if isinstance(items, list) and any(items[place : place + 1]):
            return True
    return False


def _kind(part: dict[str, Any]) -> str | None:
    kind = part.get("type")
    return kind if isinstance(kind, str) else None
