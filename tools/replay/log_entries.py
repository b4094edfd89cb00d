"""Turns a line of the access log back into what the router knew. Stored logs must always open."""

import sys
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from limpet.router.http.headers import Priority
from limpet.router.http.routes import NO_MODEL_PATHS
from limpet.router.media.blocks import Block
from limpet.router.media.hints import RoutingHints
from limpet.router.media.sizes import Kind
from limpet.router.messages import CLIENT_LEFT
from limpet.router.placement.policy import Reason
from limpet.router.telemetry.access_log import FORMAT

from .records import BadLine, Request, Stay, Uncomputed

_Digest = Annotated[str, Field(pattern="^[0-9a-fA-F]{16}$")]
_Block = Annotated[str, Field(pattern="^[0-9a-f]{16}:[0-3]:[0-9]{1,9}(:[0-9a-f]{16})?$")]
_Name = Annotated[str, AfterValidator(sys.intern)]
_Seconds = Annotated[float, Field(ge=0)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]

CHECK_ID = "limpet-check"  # of each line that `limpet check --times-file` writes


class _Keys(BaseModel):
    """The digests of a logged request's routing keys, other than its media."""

    uuid: _Digest | None = None
    session: _Digest | None = None
    cache_key: _Digest | None = None
    opening_text: _Digest | None = None
    start: _Digest | None = None


class _Attempt(BaseModel):
    """One try of a logged request on an engine."""

    sent_seconds: _Seconds = 0
    kv_tokens: _Count | None = None


class _Entry(BaseModel):
    """The fields of an access log line that replay needs. Others are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    time: float = Field(lt=1e11)  # a larger value is in milliseconds, not Unix seconds
    seconds: _Seconds
    queued_seconds: _Seconds = 0
    model: _Name | None = None
    engine: _Name | None
    media: list[_Digest]
    keys: _Keys = Field(default_factory=_Keys)
    opening_media: list[_Digest] | None = None
    route: str | None = None
    reason: str | None = None
    status: int = 200
    headers_seconds: _Seconds | None = None
    first_byte_seconds: _Seconds | None = None
    blocks: list[_Block] = Field(default_factory=list)
    opening_blocks: tuple[int, int] = (0, 0)
    stream: bool = False
    prompt_tokens: _Count | None = None
    cached_tokens: _Count | None = None
    output_tokens: _Count | None = None
    files_not_sent: _Count = 0
    attempts: list[_Attempt] = Field(default_factory=list)
    id: str = ""
    priority: str | None = None


def read_entry(document: dict[str, Any], file: int) -> Request | None:
    """None for a request that no engine took, since it touched no cache."""
    entry = _validate(document)
    if entry.engine is None:
        return None
    hints = RoutingHints(
        media=tuple(dict.fromkeys(int(digest, 16) for digest in entry.media)),
        model=entry.model,
        uuid=_key(entry.keys.uuid),
        session=_key(entry.keys.session),
        cache_key=_key(entry.keys.cache_key),
        start=_key(entry.keys.start),
        is_follow_up=entry.opening_media is not None,
        opening_text=_key(entry.keys.opening_text),
        opening_media=frozenset(int(digest, 16) for digest in entry.opening_media or ()),
        blocks=tuple(map(_read_block, entry.blocks)),
        opening_blocks=range(*entry.opening_blocks),
        is_streamed=entry.stream,
    )
    headers = entry.headers_seconds if entry.stream else None
    first_byte = entry.first_byte_seconds if entry.stream else None
    # A client's upload, and any wait in the router, are no part of the engine's time.
    sent = max(entry.queued_seconds, entry.attempts[0].sent_seconds if entry.attempts else 0)
    stay = Stay(
        engine=entry.engine,
        start=entry.time + sent,
        end=entry.time + entry.seconds,
        file=file,
        headers=headers and entry.time + headers,
        first_token=first_byte and entry.time + first_byte,
        queued=sent,
        output_tokens=entry.output_tokens,
        cached_tokens=entry.cached_tokens or 0,
        files_not_sent=entry.files_not_sent,
        kv_tokens=entry.attempts[-1].kv_tokens if entry.attempts else None,
        is_whole=len(entry.attempts) <= 1 and entry.status != CLIENT_LEFT,
        is_low_priority=entry.priority == Priority.LOW,
        is_from_check=entry.id == CHECK_ID,
    )
    return Request(hints, stay, prompt_tokens=entry.prompt_tokens, uncomputed=_uncomputed(entry))


def _uncomputed(entry: _Entry) -> Uncomputed | None:
    has_prompt = entry.blocks or entry.media or entry.model
    if entry.route in NO_MODEL_PATHS or (entry.reason == Reason.STORED_RESPONSE and not has_prompt):
        return Uncomputed.NO_MODEL
    return Uncomputed.FAILED if entry.status >= 400 and entry.status != CLIENT_LEFT else None


@lru_cache(maxsize=2**14)  # so that requests with one prefix share its memory
def _read_block(text: str) -> Block:
    key, kind, tokens, *media = text.split(":")
    return Block(int(key, 16), Kind(int(kind)), int(tokens), int(media[0], 16) if media else None)


def _validate(document: dict[str, Any]) -> _Entry:
    version = document["limpet_log"]
    if not isinstance(version, int | float) or not version >= 1:
        raise BadLine("limpet_log is not a format's number")
    if version > FORMAT:
        raise BadLine(f"a later access log format than {FORMAT}: upgrade Limpet to read it")
    try:
        return _Entry.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadLine(f"the access log's {first['loc'][0]}: {first['msg']}") from None


def _key(digest: str | None) -> int | None:
    return None if digest is None else int(digest, 16)
