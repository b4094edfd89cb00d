"""The `messages` of a chat request: what is accepted, and what it means.

A field is honoured, or is known to have no bearing on the answer, or is refused by name. The
other fields of a media part are options for the model's processor, which judges them later.
"""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

from ..errors import RequestError, unsupported
from ..records import Kind, MediaRef, Message, PartOption

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

# Labels, and hints for other servers' caches.
_IGNORED = {"annotations", "cache_control", "id", "metadata", "name", "prompt_cache_breakpoint"}
_IGNORED_IN_PARTS = _IGNORED | {
    *("citations", "content_hash", "filename", "index"),
    *("format", "media_type", "mime_type"),  # A file is known by its bytes.
}
# Clients send earlier replies back whole. Chat templates leave out an earlier turn's reasoning.
_IGNORED_IN_MESSAGES = _IGNORED | {
    *("parsed", "phase", "provider_specific_fields", "timestamp", "tool_call_id"),
    *("reasoning", "reasoning_content", "reasoning_details"),
}
# Typed clients write these for a field that was never set.
_EMPTY: tuple[object, ...] = (None, "", [], {})


class MediaUrl(BaseModel):
    """Where a part's file is, an http(s) URL or a data URL, and any options for it."""

    model_config = ConfigDict(extra="allow")

    url: str | None = None


class ContentPart(BaseModel):
    """One part of a message as it was sent. `to_part` gives text or media, or refuses it."""

    model_config = ConfigDict(extra="allow")

    type: str | None = None
    text: str | None = None
    image_url: MediaUrl | None = None
    video_url: MediaUrl | None = None
    # vLLM uses this as a cache key. Here it is never one, since a client could then store its own
    # image under another client's uuid.
    uuid: Any = None

    @field_validator("image_url", "video_url", mode="before")
    @classmethod
    def _accept_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value

    def to_part(self, param: str) -> str | MediaRef:
        match self.type or self._implied_type():
            case "text" if self.text is not None:
                self._refuse_content_beside("text", param)
                _refuse_any(_other_fields(self, _IGNORED_IN_PARTS), param)
                return self.text
            case "text":
                problem = "a text part needs `text`"
            case "image_url":
                return self._to_media("image", self.image_url, param)
            case "video_url":
                return self._to_media("video", self.video_url, param)
            case other:
                problem = (
                    f"parts of type {other[:40]!r} are not supported, "
                    "only text, image_url and video_url"
                )
        raise RequestError(f"{param}: {problem}", param=param)

    def _implied_type(self) -> str:
        if self.video_url:
            return "video_url"
        return "image_url" if self.image_url or (self.uuid and self.text is None) else "text"

    def _to_media(self, kind: Kind, source: MediaUrl | None, param: str) -> MediaRef:
        if source and source.url:
            self._refuse_content_beside(f"{kind}_url", param)
            # qwen-vl-utils puts options beside the URL's object, and OpenAI and SGLang inside it.
            options = (*_options_in(self, param), *_options_in(source, f"{param}.{kind}_url"))
            return MediaRef(kind, source.url, param, options)
        problem = f"the part needs `{kind}_url.url`"
        if self.uuid is not None:
            problem += "; a `uuid` is not enough, because media is cached by its bytes alone"
        raise RequestError(f"{param}: {problem}", param=param)

    def _refuse_content_beside(self, own: str, param: str) -> None:
        contents = {
            "text": self.text,
            "image_url": self.image_url and self.image_url.url,
            "video_url": self.video_url and self.video_url.url,
        }
        for name, content in contents.items():
            if content and name != own:
                raise unsupported(f"{param}.{name}", f"send it and `{own}` as separate parts")


class ChatMessage(BaseModel):
    """One message as it was sent. `to_message` refuses what the engine cannot take."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: list[ContentPart] | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None

    @field_validator("content", mode="before")
    @classmethod
    def _accept_bare_text(cls, content: object) -> object:
        parts = [content] if isinstance(content, str) else content
        if not isinstance(parts, list):
            return parts
        return [{"text": part} if isinstance(part, str) else part for part in parts]

    def to_message(self, param: str) -> Message:
        if self.tool_calls or self.function_call or self.role in ("tool", "function"):
            raise RequestError(
                f"{param}: this engine does not support tool calls; "
                "for those, serve the model with vLLM behind Limpet's router",
                param=param,
            )
        if self.role not in _ROLES:
            raise RequestError(f"{param}: the role must be one of {', '.join(_ROLES)}", param=param)
        _refuse_any(_other_fields(self, _IGNORED_IN_MESSAGES), param)
        if not self.content and self.role == "assistant":
            return Message("assistant", ("",))  # Some templates fail on an empty list of parts.
        if not self.content:
            raise RequestError(f"{param}: the message has no content", param=param)
        parts = (part.to_part(f"{param}.content[{i}]") for i, part in enumerate(self.content))
        return Message(_ROLES[self.role], tuple(parts))


def _other_fields(sent: BaseModel, ignored: Collection[str]) -> dict[str, object]:
    fields = (sent.model_extra or {}).items()
    return {name: value for name, value in fields if name not in ignored and value not in _EMPTY}


def _options_in(sent: BaseModel, param: str) -> list[PartOption]:
    fields = _other_fields(sent, _IGNORED_IN_PARTS | {"uuid"})
    if fields.get("modalities") in ("image", "multi-images"):  # SGLang's word for "not a video"
        del fields["modalities"]
    return [PartOption(name, value, f"{param}.{name[:80]}") for name, value in fields.items()]


def _refuse_any(fields: Mapping[str, object], param: str) -> None:
    for name, value in fields.items():
        if value is not False:  # A feature that is turned off, such as `prefix`, asks for nothing.
            raise unsupported(f"{param}.{name[:80]}", "this engine does not support the field")
