"""The `messages` of a chat request: what is accepted, and what it means."""

from typing import Any

from pydantic import BaseModel, field_validator

from ..errors import RequestError
from ..records import Kind, MediaRef, Message

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class MediaUrl(BaseModel):
    """Where a part's file is: an http(s) URL or a data URL."""

    url: str | None = None


class ContentPart(BaseModel):
    """One part of a message as it was sent. `to_part` gives text or media, or refuses it."""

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
            return MediaRef(kind, source.url, param)
        problem = f"the part needs `{kind}_url.url`"
        if self.uuid is not None:
            problem += "; a `uuid` is not enough, because media is cached by its bytes alone"
        raise RequestError(f"{param}: {problem}", param=param)


class ChatMessage(BaseModel):
    """One message as it was sent. `to_message` refuses roles and tool calls that it cannot take."""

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
        if not self.content and self.role == "assistant":
            return Message("assistant", ("",))  # Some templates fail on an empty list of parts.
        if not self.content:
            raise RequestError(f"{param}: the message has no content", param=param)
        parts = (part.to_part(f"{param}.content[{i}]") for i, part in enumerate(self.content))
        return Message(_ROLES[self.role], tuple(parts))
