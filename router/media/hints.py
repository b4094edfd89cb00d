"""Reduces a request to the few facts that routing needs."""

from dataclasses import dataclass
from typing import Any

from .blocks import Block, chain_of_media, read_blocks
from .conversation import read_opening
from .digest import digest_file, digest_text
from .multipart import MAX_FIELDS, Field, split_form
from .parts import Media, MediaFinder
from .sizes import size_of_file
from .skeleton import Buffer, Skeleton, Span

_LONGEST_NAME = 1024


@dataclass(slots=True, unsafe_hash=True)  # a frozen one takes five times as long to make
class RoutingHints:
    """What a request says about where it belongs. It holds keys, never content."""

    media: tuple[int, ...] = ()
    model: str | None = None
    uuid: int | None = None  # the first of `bare_uuids`
    session: int | None = None
    cache_key: int | None = None
    is_follow_up: bool = False
    opening_text: int | None = None
    opening_media: frozenset[int] = frozenset()  # only in a follow-up
    previous_response: str | None = None
    is_background: bool = False
    uuids: tuple[int, ...] = ()  # the media that an engine's cache knows by a name
    bare_uuids: tuple[int, ...] = ()  # those without a payload, which only a cache can supply
    request_id: str | None = None
    blocks: tuple[Block, ...] = ()  # the prompt, in order
    opening_blocks: range = range(0)  # those after the system prompt and before any answer
    is_streamed: bool = False

    @property
    def tokens(self) -> int:
        """A guess at the prompt's length."""
        return sum(block.tokens for block in self.blocks)


def read_hints(
    body: Buffer | Skeleton, content_type: str = "", session_id: str = ""
) -> RoutingHints:
    """Never fails: a body that cannot be read gives no hints, and an engine judges it."""
    skeleton, body = (body, body.body) if isinstance(body, Skeleton) else (None, body)
    session = digest_text("session", session_id) if session_id else None
    if content_type[:10].lower() == "multipart/":
        return _read_form(list(split_form(body, content_type)), session)
    try:
        skeleton = skeleton or Skeleton(body)
        document = skeleton.parse()
        if isinstance(document, dict):
            return _read_document(document, skeleton, session)
    except ValueError:
        pass
    return RoutingHints(session=session)


def _read_form(fields: list[Field], session: int | None) -> RoutingHints:
    names = {bytes(field.content[:_LONGEST_NAME]) for field in fields if field.name == b"model"}
    # Servers differ in which of several they take, and one may lie past the fields that were read.
    is_certain = len(names) == 1 and len(fields) < MAX_FIELDS
    model = (names.pop().decode(errors="replace") or None) if is_certain else None
    files = [field.content for field in fields if field.is_file]
    media = [Media(digest_file(file), size=size_of_file(len(file))) for file in files]
    return RoutingHints(
        media=tuple(item.key for item in media),
        model=model,
        session=session,
        blocks=chain_of_media(media, model),
    )


def _read_document(
    document: dict[str, Any], skeleton: Skeleton, session: int | None
) -> RoutingHints:
    finder = MediaFinder(skeleton)
    media = finder.find_in_request(document)
    opening = read_opening(document, skeleton)
    blocks, opening_blocks = read_blocks(document, skeleton, finder, media)
    hints = RoutingHints(
        model=_name(document.get("model"), skeleton),
        session=session,
        is_follow_up=opening.is_answered,
        opening_text=opening.text,
        is_background=bool(document.get("background")),
        request_id=_name(document.get("request_id"), skeleton),
        blocks=blocks,
        opening_blocks=opening_blocks,
        is_streamed=bool(document.get("stream")),
    )
    if type(cache_key := document.get("prompt_cache_key")) is str and cache_key:
        hints.cache_key = digest_text("session", skeleton.text(cache_key))
    if type(previous := document.get("previous_response_id")) is str:
        hints.previous_response = previous
    if media:
        hints.media = tuple(dict.fromkeys(item.key for item in media))
        named = [item for item in media if item.has_uuid]
        hints.uuids = tuple(item.key for item in named)
        hints.bare_uuids = tuple(item.key for item in named if not item.has_payload)
        hints.uuid = hints.bare_uuids[0] if hints.bare_uuids else None
        if opening.is_answered:
            hints.opening_media = frozenset(item.key for item in finder.find(opening.turns))
    return hints


def _name(value: Any, skeleton: Skeleton) -> str | None:
    if type(value) is not str:
        return None
    text = skeleton.text(value)
    return (text.decode(_LONGEST_NAME) if isinstance(text, Span) else text) or None
