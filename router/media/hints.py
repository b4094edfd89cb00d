"""Reduces a request to the few facts that routing and quotas need: its keys and its size."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from .blocks import Block, chain_of_media, read_blocks, read_opening
from .digest import digest_file, digest_salt, digest_text, salted
from .multipart import Form, is_form, split_form
from .parts import Media, MediaFinder
from .sizes import BYTES_PER_TEXT_TOKEN, size_of_file
from .skeleton import Buffer, Skeleton, Span

SMALLEST_PART = 4  # answers. A list of prompts is never split into parts with fewer.

_LONGEST_NAME = 1024
_OFF = ("false", "f", "no", "n", "off", "0")
_ANSWER_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_OTHER_LIMITS = ("max_new_tokens", "n_predict")  # SGLang's and llama.cpp's own
_LARGEST_COUNT = 10**7
_ENCODED_FILE = re.compile(rb"data:|[\w+/\\-]{256}", re.IGNORECASE)
# Half of a body may be JSON punctuation, so this gives a low estimate of its tokens. The estimate
# matters only when the prompt is in a field that the router does not know.
_BYTES_PER_TOKEN = 2 * BYTES_PER_TEXT_TOKEN


@dataclass(slots=True, unsafe_hash=True)  # a frozen dataclass is five times as slow to build
class RoutingHints:
    """What a request says about where it belongs. It holds keys, never content."""

    media: tuple[int, ...] = ()  # the key of each distinct file, in order
    model: str | None = None
    uuid: int | None = None  # the first of `bare_uuids`
    session: int | None = None  # the key of its session id
    cache_key: int | None = None  # the key of its `prompt_cache_key`
    is_follow_up: bool = False  # the prompt includes an earlier answer
    opening_text: int | None = None  # the key of the user's text before the first answer
    opening_media: frozenset[int] = frozenset()  # in a follow-up, the media before the first answer
    previous_response: str | None = None
    is_background: bool = False
    uuids: tuple[int, ...] = ()  # the media that an engine's cache knows by a name
    bare_uuids: tuple[int, ...] = ()  # the uuids with no payload, which only a cache can supply
    request_id: str | None = None
    blocks: tuple[Block, ...] = ()  # the prompt, in order
    opening_blocks: range = range(0)  # the blocks after the system prompt, before any answer
    start: int | None = None  # the key of its first words, even if those are a system prompt
    is_streamed: bool = False
    has_priority: bool = False  # the body has a `priority` for the engine's scheduler
    is_unread: bool = False  # the body could not be parsed, so it may name any model
    may_split: bool = False  # it may hold a list of prompts that is long enough to split

    @property
    def tokens(self) -> int:
        """A guess at the prompt's length."""
        return sum(block.tokens for block in self.blocks)


def read_hints(
    body: Buffer | Skeleton, content_type: str = "", session_id: str | None = ""
) -> RoutingHints:
    """Reads a body's hints. It never raises: an unreadable body gives hints with `is_unread` set.

    `session_id` is the session header's value. Pass None to ignore sessions, even one in the body.
    """
    skeleton = body if isinstance(body, Skeleton) else Skeleton(body)
    with suppress(ValueError, RecursionError):
        if is_form(content_type):
            return hints_of_form(split_form(skeleton.body, content_type), session_id)
        return hints_of_document(skeleton.parse(), skeleton, session_id)
    return RoutingHints(session=session_key(session_id, None), is_unread=bool(skeleton.body))


def hints_of_form(
    form: Form, session_id: str | None, cache_salt: str | None = None
) -> RoutingHints:
    """Raises ValueError if the form names several models, since servers differ over that."""
    names = {bytes(each.content[:_LONGEST_NAME]) for each in form.fields if each.name == b"model"}
    if len(names) > 1:
        raise ValueError("it names several models")
    model = b"".join(names).decode(errors="replace") or None
    salt = digest_salt(cache_salt) if cache_salt else None
    files = [field.content for field in form.fields if field.is_file]
    media = [Media(salted(digest_file(file), salt), size=size_of_file(len(file))) for file in files]
    return RoutingHints(
        media=tuple(item.key for item in media),
        model=model,
        session=session_key(session_id, salt),
        blocks=chain_of_media(media, model),
    )


def hints_of_document(
    document: dict[str, Any], skeleton: Skeleton, session_id: str | None
) -> RoutingHints:
    """Raises ValueError for a long string with a bad escape, or a `model` that is no text."""
    if not isinstance(document.get("model"), str | None):
        raise ValueError("its model is not a string")
    salt = None
    if type(cache_salt := document.get("cache_salt")) is str and cache_salt:
        salt = digest_salt(skeleton.text(cache_salt))
    if session_id is not None:  # As in vLLM: the body's field, the header, then `vllm_xargs`.
        session_id = _name(document.get("session_id"), skeleton) or session_id
        if not session_id and isinstance(extras := document.get("vllm_xargs"), dict):
            session_id = _name(extras.get("session_id"), skeleton)
    finder = MediaFinder(skeleton, salt)
    media = finder.find_in_request(document)
    opening = read_opening(document, skeleton)
    blocks, opening_blocks, start = read_blocks(document, skeleton, finder, media)
    hints = RoutingHints(
        model=_name(document.get("model"), skeleton),
        session=session_key(session_id, salt),
        is_follow_up=opening.is_answered,
        opening_text=opening.text and salted(opening.text, salt),
        previous_response=_name(document.get("previous_response_id"), skeleton),
        is_background=_is_on(document.get("background")),
        request_id=_name(document.get("request_id"), skeleton),
        blocks=blocks,
        opening_blocks=opening_blocks,
        start=start,
        is_streamed=_is_on(document.get("stream")),
        has_priority=document.get("priority") is not None,
        may_split=_may_split(document, skeleton),
    )
    if type(cache_key := document.get("prompt_cache_key")) is str and cache_key:
        hints.cache_key = salted(digest_text("session", skeleton.text(cache_key)), salt)
    if media:
        hints.media = tuple(dict.fromkeys(item.key for item in media))
        named = [item for item in media if item.has_uuid]
        hints.uuids = tuple(item.key for item in named)
        hints.bare_uuids = tuple(item.key for item in named if not item.has_payload)
        hints.uuid = hints.bare_uuids[0] if hints.bare_uuids else None
        if opening.is_answered:
            hints.opening_media = frozenset(item.key for item in finder.find(opening.turns))
    return hints


class Demand(NamedTuple):
    """An estimate of a request's tokens, which a quota charges if no engine counts them."""

    prompt: int
    answers: int = 1
    longest_answer: int | None = None


def read_demand(document: dict[str, Any], skeleton: Skeleton, hints: RoutingHints) -> Demand:
    texts = (span for span in skeleton.strings if not _ENCODED_FILE.match(span.body, span.start))
    size = skeleton.size + sum(span.end - span.start for span in texts)
    nested = document.get("sampling_params")  # SGLang's own API, and vLLM's token API
    options = document | nested if type(nested) is dict else document
    limits = (_count(options.get(name)) for name in (*_ANSWER_LIMITS, *_OTHER_LIMITS))
    return Demand(
        prompt=max(hints.tokens, size // _BYTES_PER_TOKEN),
        answers=(_count(options.get("n")) or 1) * _prompts(document),
        longest_answer=max(filter(None, limits), default=None),
    )


def session_key(session_id: str | None, salt: int | None) -> int | None:
    return salted(digest_text("session", session_id), salt) if session_id else None


def _is_on(flag: Any) -> bool:
    """Reads a boolean as pydantic does, since vLLM and SGLang parse requests with it."""
    return flag.lower() not in _OFF if type(flag) is str else bool(flag)


def _name(value: Any, skeleton: Skeleton) -> str | None:
    if type(value) is not str:
        return None
    text = skeleton.text(value)
    return (text.decode(_LONGEST_NAME) if isinstance(text, Span) else text[:_LONGEST_NAME]) or None


def _may_split(document: dict[str, Any], skeleton: Skeleton) -> bool:
    """A quick test, which spares nearly every request a closer look."""
    prompts = document.get("prompt") or document.get("input") or document.get("messages")
    if type(prompts) is not list:
        return skeleton.is_bulky  # A very long list is left unparsed.
    if (
        len(prompts) < 2
        or type(first := prompts[0]) is int
        or (type(first) is dict and "role" in first)
    ):
        return False
    return len(prompts) * (_count(document.get("n")) or 1) >= 2 * SMALLEST_PART


def _prompts(document: dict[str, Any]) -> int:
    """How many prompts a request has. A batch lists texts, token id lists or conversations."""
    for name in ("prompt", "text", "input_ids", "messages"):
        match document.get(name):
            case [str() | list(), *others]:
                return 1 + len(others)
    return 1


def _count(value: object) -> int | None:
    """Reads a positive count, or returns None. Like the engines, it takes 64.0 and "64" for 64."""
    try:
        count = float(value) if isinstance(value, int | float | str) else 0
        return min(int(count), _LARGEST_COUNT) if count >= 1 else None
    except (ValueError, OverflowError):
        return None
